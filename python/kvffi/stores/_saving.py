"""Lists the entries that a store should have of a published prefix."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from .. import _ffi
from .._sequences import SequenceRef, describe, release
from ._chain import CHUNK_TOKENS, Chain, runs_of
from ._store import Bytes

WindowSources: TypeAlias = dict[tuple[int, int], SequenceRef]
"""Who has a window group's pages, by chunk and by the group's first layer."""


class Entry(NamedTuple):
    key: str
    make: Callable[[], Bytes]
    """Raises `ValueError` if another thread has since slid, cut, evicted or outdated its tokens."""
    tokens: int
    """How many it adds to a prefix."""


def list_entries(
    chain: Chain, source: SequenceRef, spans: list[tuple[int, int]], windows: WindowSources
) -> list[Entry]:
    """All that a store should have of the chain, head first. A chunk follows what belongs to it."""
    entries: list[list[Entry]] = [[] for _ in chain.keys]
    for run in runs_of(spans):
        if run.stop > len(chain.keys):
            del entries[run.start :]
            break
        chain.tie(run)
        count = functools.partial(str(len(run)).encode, "ascii")
        entries[run.start].append(Entry(chain.run_key(run.start), count, 0))
    for index, own in enumerate(entries):
        for layer in chain.windows:
            if (holder := windows.get((index, layer))) is not None:
                make = functools.partial(chain.encode, holder, index, layer)
                own.append(Entry(chain.window_key(index, layer), make, 0))
        make = functools.partial(chain.encode, source, index, None)
        own.append(Entry(chain.keys[index], make, CHUNK_TOKENS))
    return [entry for own in entries for entry in own]


@contextlib.contextmanager
def entries_of(chain: Chain, sequence: SequenceRef) -> Iterator[list[Entry]]:
    """`list_entries` for a published sequence. They can be made within the block."""
    with contextlib.ExitStack() as held:
        windows: WindowSources = {}
        for holder in _window_holders(chain, sequence, held):
            facts = describe(chain.cache, holder)
            for layer in chain.windows:
                first = -(-facts.firsts[layer] // CHUNK_TOKENS)
                for index in range(first, facts.length // CHUNK_TOKENS):
                    windows.setdefault((index, layer), holder)
        yield list_entries(chain, sequence, describe(chain.cache, sequence).spans, windows)


def _window_holders(
    chain: Chain, sequence: SequenceRef, held: contextlib.ExitStack
) -> Iterator[SequenceRef]:
    """The sequence, and one for each checkpoint that the cache still has of its tokens."""
    if not chain.windows:
        return
    yield sequence
    length = len(chain.tokens)
    while length >= CHUNK_TOKENS:
        prompt = [*chain.tokens[:length], 0]  # a hit leaves the last token over
        checkpoint = _ffi.get("kvffi._prefix.hold")(chain.cache, prompt, chain.salt)
        held.callback(release, checkpoint)
        yield checkpoint
        length = describe(chain.cache, checkpoint).shortest_cut - 1
