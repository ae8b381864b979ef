"""Finds out what a store holds, and how much of it a prompt could reach, from the entries' headers.

A *node* stands for the entries of the same tokens: their main entry, their window groups' and their
recurrent states'. An entry names its own key but not its parent's. So a node is matched with each
reachable node that ends where it starts, until the hash chain of docs/formats.md agrees.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import json
import struct
from collections.abc import Iterator

from .. import _native
from ._prefix_keys import MAIN_KEY, group_key, next_digest
from ._ranks import Listed, RankingStore

_LONGEST_HEADER = _native.constants()["kMaxHeaderBytes"]
_USUAL_HEADER = 4096
_MOST_TOKENS = _native.constants()["kMaxTokens"]


@dataclasses.dataclass
class Totals:
    entries: int = 0
    bytes: int = 0
    tokens: int = 0
    """Those in entries of prefixes. `bytes` has their windows' and states' entries too."""
    reachable_bytes: int = 0
    reachable_tokens: int = 0
    prefixes: int = 0
    """The reachable ones that no other continues."""


@dataclasses.dataclass
class Survey:
    limit: int | None
    models: dict[str, Totals]
    other_entries: int
    """Hand-offs, the lengths of runs, damaged entries and whatever else was put there."""
    other_bytes: int


@dataclasses.dataclass(eq=False)
class _Node:
    model_id: str
    start: int
    stop: int
    digest: bytes  # in a run, that of its last node
    tokens: bytes
    late_window: int | None  # in the chain of keys, if the model told its window late
    ends_in_span: bool
    reaches: dict[int, tuple[int, int]]  # by layer that frees pages: its window and its chunk
    needs_states: bool  # its model has recurrent states
    has_states: bool = False
    size: int = 0
    has_entry: bool = False  # other than its window groups'
    window_layers: set[int] = dataclasses.field(default_factory=set)  # those that are stored
    parent: _Node | None = None
    stored_since: dict[int, int] = dataclasses.field(default_factory=dict)  # by window layer


def survey(store: RankingStore) -> Survey:
    result = Survey(store.limit(), collections.defaultdict(Totals), 0, 0)
    nodes: dict[str, _Node] = {}
    for listed in store.listing():
        try:
            totals = result.models[_note(store, listed, nodes).model_id]
        except (ValueError, LookupError, TypeError, struct.error, RecursionError):
            result.other_entries += 1
            result.other_bytes += listed.size
        else:
            totals.entries += 1
            totals.bytes += listed.size
    whole = [node for node in nodes.values() if node.has_entry]
    reachable: set[_Node] = set()
    for end in _hits(whole):
        step: _Node | None = end
        while step and step not in reachable:
            reachable.add(step)
            step = step.parent
    parents = {node.parent for node in reachable}
    for node in whole:
        totals = result.models[node.model_id]
        totals.tokens += node.stop - node.start
        if node in reachable:
            totals.reachable_tokens += node.stop - node.start
            totals.reachable_bytes += node.size
            totals.prefixes += node not in parents
    result.models = dict(sorted(result.models.items()))
    return result


def _note(store: RankingStore, listed: Listed, nodes: dict[str, _Node]) -> _Node:
    """Adds the entry to its node. Raises if it is not one of a prefix, or is cut or misplaced."""
    head = listed.read(_USUAL_HEADER)
    end = 8 + int.from_bytes(head[:8], "little")
    if end > min(listed.size, _LONGEST_HEADER):
        raise ValueError("no container")
    header = dict(json.loads((head if end <= len(head) else listed.read(end))[8:end]))
    fields = dict(header.pop("__metadata__"))
    key, start = fields["salt"], int(fields["start"])
    size = end + max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
    if not (match := MAIN_KEY.fullmatch(key)) or size != listed.size:
        raise ValueError("no whole entry")
    starts = json.loads(fields.get("layer_starts", "[]"))
    present = {layer for layer, first in enumerate(starts) if first == start}
    windows = json.loads(fields["layer_windows"])
    is_own = listed.name == store.name_of(key)
    has_states = "state_lengths" in fields
    first_layer = None if has_states else min(present, default=0)
    if not is_own and listed.name != store.name_of(group_key(key, first_layer)):
        raise ValueError("under another key")
    stop = start + int(fields["length"])
    reaches = {}
    for layer in set(range(len(starts))) - present if is_own else ():
        block = str(fields.get(f"layer.{layer}.chunk", "none"))
        reaches[layer] = (0, int(block)) if block.isdigit() else (int(windows[layer]), 0)
    sizes = start, stop, *map(int, windows), *itertools.chain(*reaches.values())
    if stop <= start or not all(0 <= size <= _MOST_TOKENS for size in sizes):
        raise ValueError("sizes that no cache has")
    found = _Node(
        model_id=str(fields["model_id"]),
        start=start,
        stop=stop,
        digest=bytes.fromhex(match[1]),
        tokens=struct.pack(f"<{stop - start}q", *json.loads(fields["tokens"])),
        late_window=max(map(int, windows), default=None),
        ends_in_span=max(json.loads(fields.get("bidirectional", "[]")), default=0) > stop,
        reaches=reaches,
        needs_states="states" in fields,
    )
    node = nodes.setdefault(key, found)
    node.size += listed.size
    node.has_states |= has_states
    if is_own:
        node.has_entry, node.reaches = True, reaches
    else:  # an entry with all the layers does not list them
        node.window_layers |= present if starts else set(range(int(fields["num_layers"])))
    return node


def _hits(nodes: list[_Node]) -> Iterator[_Node]:
    """Joins the nodes that follow from a head, and yields those at which a hit can end."""
    runs: dict[bytes, list[_Node]] = collections.defaultdict(list)  # most have one node
    for node in sorted(nodes, key=lambda node: node.start):
        runs[node.digest].append(node)
    ends: dict[tuple[str, int], list[_Node]] = collections.defaultdict(list)
    for run in runs.values():  # in the order of their starts
        first, last = run[0], run[-1]
        if last.ends_in_span or last.stop != first.start + len(run) * (last.stop - last.start):
            continue
        candidates = ends[first.model_id, first.start]
        parent = next((node for node in candidates if _follows(run, node.digest)), None)
        if parent is None and first.start > 0:
            continue
        for node in run:
            node.parent, earlier = parent, parent.stored_since if parent else {}
            for layer in node.window_layers:
                node.stored_since[layer] = earlier.get(layer, node.start)
            parent = node
        stop = last.stop
        ends[last.model_id, stop].append(last)
        layers = [(*reach, last.stored_since.get(i, stop)) for i, reach in last.reaches.items()]
        states_end = (stop if last.has_states else 0) if last.needs_states else None
        if _native.can_resume(stop, stop - last.start, list(itertools.chain(*layers)), states_end):
            yield last


def _follows(run: list[_Node], parent: bytes) -> bool:
    """Whether the run's key follows from the parent's, with a late window from any node on."""
    for first_late in range(len(run), len(run) - 1 if run[-1].late_window is None else -1, -1):
        digest = parent
        for place, node in enumerate(run):
            late = node.late_window if place >= first_late else None
            digest = next_digest(digest, node.tokens, late)
        if digest == run[-1].digest:
            return True
    return False
