"""Writes the chunks of a published sequence that a store lacks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .. import _ffi
from .._sequences import SequenceRef, describe, release
from ._chain import CHUNK_TOKENS, Chain, runs_of
from ._store import Bytes


class Entry(NamedTuple):
    key: str
    make: Callable[[], Bytes]
    """Raises `ValueError` if another thread has since slid, cut or outdated its tokens."""
    tokens: int
    """How many it adds to a prefix."""


@contextlib.contextmanager
def entries_of(chain: Chain, sequence: SequenceRef) -> Iterator[list[Entry]]:
    """All that a store should have of the sequence, head first. They can be made in the block."""
    entries: list[list[Entry]] = [[] for _ in chain.keys]
    for run in runs_of(describe(chain.cache, sequence).spans):
        if run.stop > len(chain.keys):
            del entries[run.start :]
            break
        chain.tie(run)
        count = functools.partial(str(len(run)).encode, "ascii")
        entries[run.start].append(Entry(chain.run_key(run.start), count, 0))
    for index, own in enumerate(entries):
        make = functools.partial(chain.encode, sequence, index, None)
        own.append(Entry(chain.keys[index], make, CHUNK_TOKENS))
    with contextlib.ExitStack() as held:
        seen = set()
        for holder in _window_holders(chain, sequence, held):
            facts = describe(chain.cache, holder)
            end = min(len(entries), facts.length // CHUNK_TOKENS)
            for layer in chain.windows:
                for index in range(-(-facts.firsts[layer] // CHUNK_TOKENS), end):
                    if (key := chain.window_key(index, layer)) not in seen:
                        seen.add(key)
                        make = functools.partial(chain.encode, holder, index, layer)
                        entries[index].append(Entry(key, make, 0))
        yield [entry for own in entries for entry in own]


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
