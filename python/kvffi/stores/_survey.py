"""Finds out what a store holds, and how much of it a prompt could reach, from the entries' headers.

An entry names its own key but not its parent's. So a chunk is matched with each reachable chunk
that ends where it starts, until the hash chain of docs/formats.md agrees.
"""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import json
import re
import struct
from collections.abc import Iterator

from ._chain import CHUNK_TOKENS
from ._ranks import Listed, RankingStore

_KEY = re.compile(r"prefix:([0-9a-f]{64})(/\d+)?")
_LONGEST_HEADER = 32 << 20
_USUAL_HEADER = 4096


@dataclasses.dataclass
class Holdings:
    entries: int = 0
    bytes: int = 0
    tokens: int = 0
    """Those in chunks of prefixes. `bytes` has their window groups' entries too."""
    reachable_bytes: int = 0
    reachable_tokens: int = 0
    prefixes: int = 0
    """The reachable ones that no other continues."""


@dataclasses.dataclass
class Survey:
    limit: int | None
    models: dict[str, Holdings]
    other_entries: int
    """Hand-offs, the lengths of runs, damaged entries and whatever else was put there."""
    other_bytes: int


@dataclasses.dataclass(eq=False)
class _Chunk:
    model_id: str
    start: int
    digest: bytes  # in a run, that of its last chunk
    tokens: bytes
    late_window: bytes  # what the chain appends to the tokens, if the model told its window late
    ends_in_span: bool
    first_needed: dict[int, int]  # by window layer: the first token that a hit ending here needs
    size: int = 0
    has_entry: bool = False  # other than its window groups'
    window_layers: set[int] = dataclasses.field(default_factory=set)  # those that are stored
    parent: _Chunk | None = None
    stored_since: dict[int, int] = dataclasses.field(default_factory=dict)  # by window layer


def survey(store: RankingStore) -> Survey:
    result = Survey(store.limit(), collections.defaultdict(Holdings), 0, 0)
    chunks: dict[str, _Chunk] = {}
    for listed in store.listing():
        try:
            holdings = result.models[_note(store, listed, chunks).model_id]
        except (ValueError, LookupError, TypeError, struct.error, RecursionError):
            result.other_entries += 1
            result.other_bytes += listed.size
        else:
            holdings.entries += 1
            holdings.bytes += listed.size
    whole = [chunk for chunk in chunks.values() if chunk.has_entry]
    reachable: set[_Chunk] = set()
    for end in _hits(whole):
        link: _Chunk | None = end
        while link and link not in reachable:
            reachable.add(link)
            link = link.parent
    parents = {chunk.parent for chunk in reachable}
    for chunk in whole:
        holdings = result.models[chunk.model_id]
        holdings.tokens += CHUNK_TOKENS
        if chunk in reachable:
            holdings.reachable_tokens += CHUNK_TOKENS
            holdings.reachable_bytes += chunk.size
            holdings.prefixes += chunk not in parents
    result.models = dict(sorted(result.models.items()))
    return result


def _note(store: RankingStore, listed: Listed, chunks: dict[str, _Chunk]) -> _Chunk:
    """Adds the entry to its chunk. Raises if it is not one of a prefix, or is cut or misplaced."""
    head = listed.read(_USUAL_HEADER)
    end = 8 + int.from_bytes(head[:8], "little")
    if end > min(listed.size, _LONGEST_HEADER):
        raise ValueError("no container")
    header = dict(json.loads((head if end <= len(head) else listed.read(end))[8:end]))
    fields = dict(header.pop("__metadata__"))
    key, start = fields["salt"], int(fields["start"])
    size = end + max((tensor["data_offsets"][1] for tensor in header.values()), default=0)
    if not (match := _KEY.fullmatch(key)) or size != listed.size:
        raise ValueError("no whole chunk")
    starts = json.loads(fields.get("layer_starts", "[]"))
    present = {layer for layer, first in enumerate(starts) if first == start}
    windows = json.loads(fields["layer_windows"])
    is_own = listed.name == store.name_of(key)
    if not is_own and listed.name != store.name_of(f"{key}/layer/{min(present, default=0)}"):
        raise ValueError("under another key")
    stop = start + CHUNK_TOKENS
    first_needed = {}
    for layer in set(range(len(starts))) - present if is_own else ():
        block = str(fields.get(f"layer.{layer}.chunk", "none"))
        first = stop - stop % int(block) if block.isdigit() else stop - windows[layer] + 1
        first_needed[layer] = max(0, first) // CHUNK_TOKENS * CHUNK_TOKENS
    found = _Chunk(
        model_id=str(fields["model_id"]),
        start=start,
        digest=bytes.fromhex(match[1]),
        tokens=struct.pack(f"<{CHUNK_TOKENS}q", *json.loads(fields["tokens"])),
        late_window=struct.pack("<q", max(windows)) if windows else b"",
        ends_in_span=max(json.loads(fields.get("bidirectional", "[]")), default=0) > stop,
        first_needed=first_needed,
    )
    chunk = chunks.setdefault(key, found)
    chunk.size += listed.size
    if is_own:
        chunk.has_entry, chunk.first_needed = True, first_needed
    else:  # an entry with all the layers does not list them
        chunk.window_layers |= present if starts else set(range(int(fields["num_layers"])))
    return chunk


def _hits(chunks: list[_Chunk]) -> Iterator[_Chunk]:
    """Links the chunks that follow from a head, and yields those at which a hit can end."""
    runs: dict[bytes, list[_Chunk]] = collections.defaultdict(list)  # most have one chunk
    for chunk in sorted(chunks, key=lambda chunk: chunk.start):
        runs[chunk.digest].append(chunk)
    ends: dict[tuple[str, int], list[_Chunk]] = collections.defaultdict(list)
    for run in runs.values():  # in the order of their starts
        first, last = run[0], run[-1]
        if last.ends_in_span or last.start != first.start + (len(run) - 1) * CHUNK_TOKENS:
            continue
        candidates = ends[first.model_id, first.start]
        parent = next((chunk for chunk in candidates if _follows(run, chunk.digest)), None)
        if parent is None and first.start > 0:
            continue
        for chunk in run:
            chunk.parent, earlier = parent, parent.stored_since if parent else {}
            for layer in chunk.window_layers:
                chunk.stored_since[layer] = earlier.get(layer, chunk.start)
            parent = chunk
        stop = last.start + CHUNK_TOKENS
        ends[last.model_id, stop].append(last)
        if all(last.stored_since.get(i, stop) <= need for i, need in last.first_needed.items()):
            yield last


def _follows(run: list[_Chunk], parent: bytes) -> bool:
    """Whether the run's key follows from the parent's, with a late window from any chunk on."""
    for first_late in range(len(run), -1 if run[-1].late_window else len(run) - 1, -1):
        digest = parent
        for place, chunk in enumerate(run):
            late = chunk.late_window if place >= first_late else b""
            digest = hashlib.sha256(digest + chunk.tokens + late).digest()
        if digest == run[-1].digest:
            return True
    return False
