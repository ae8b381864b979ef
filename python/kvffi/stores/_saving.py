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

WindowSources: TypeAlias = dict[tuple[int, int], Callable[[], Bytes]]
"""What makes a window group's entry, by chunk and by the group's first layer."""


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
            if (index, layer) in windows:
                own.append(Entry(chain.window_key(index, layer), windows[index, layer], 0))
        make = functools.partial(chain.encode, source, index, None)
        own.append(Entry(chain.keys[index], make, CHUNK_TOKENS))
    return [entry for own in entries for entry in own]


def entries_of(chain: Chain, sequence: SequenceRef) -> list[Entry]:
    """`list_entries` for a published sequence, with the checkpoints that the cache has of it."""
    windows: WindowSources = {}

    def add_windows(holder: SequenceRef, encode: Callable[[int, int], Bytes]) -> None:
        facts = describe(chain.cache, holder)
        for layer in chain.windows:
            first = -(-facts.firsts[layer] // CHUNK_TOKENS)
            for index in range(first, facts.length // CHUNK_TOKENS):
                windows.setdefault((index, layer), functools.partial(encode, index, layer))

    add_windows(sequence, functools.partial(chain.encode, sequence))
    length = len(chain.tokens)
    while chain.windows and length >= CHUNK_TOKENS:
        with _checkpoint(chain, length) as holder:
            add_windows(holder, functools.partial(_encode_at_checkpoint, chain, length))
            length = describe(chain.cache, holder).shortest_cut - 1
    return list_entries(chain, sequence, describe(chain.cache, sequence).spans, windows)


def _encode_at_checkpoint(chain: Chain, length: int, index: int, layer: int) -> Bytes:
    """Holds the checkpoint only meanwhile: a step may need its pages while the store is busy."""
    with _checkpoint(chain, length) as holder:
        return chain.encode(holder, index, layer)


@contextlib.contextmanager
def _checkpoint(chain: Chain, length: int) -> Iterator[SequenceRef]:
    """A sequence that holds the last checkpoint within the first `length` tokens."""
    prompt = [*chain.tokens[:length], 0]  # a hit leaves the last token over
    holder = _ffi.get("kvffi._prefix.hold")(chain.cache, prompt, chain.salt)
    try:
        yield holder
    finally:
        release(holder)
