"""What stores and hand-offs need to know of a sequence."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from . import _native
from ._native import SequenceRef
from .cache import PagedKVCache, check_cache


class Part(NamedTuple):
    """Tokens `[start, end)` of one group of layers; see cpp/paging/holdings.h."""

    group: int
    start: int
    end: int


class SequenceFacts(NamedTuple):
    length: int
    committed: int  # the tokens that are in no tree
    has_window: bool
    shared: int  # how much of its prompt was cached, even if its hit fell back from there
    dropped: int  # by the window
    in_step: bool
    alignment: int  # a snapshot of a range must start at a multiple of this
    parts: list[Part]  # the whole store entries that it has of its windows and recurrent states
    spans: list[tuple[int, int]]  # bidirectional ones; one that is unfinished ends past the length

    @property
    def seen(self) -> int:
        return self.length + self.dropped

    def aligned(self, index: int) -> int:
        """Where a range that is to have this token starts."""
        return index - index % self.alignment


def as_spans(edges: Sequence[int]) -> list[tuple[int, int]]:
    """From the library's flat list of starts and ends."""
    flat = list(edges)
    return list(zip(flat[::2], flat[1::2], strict=True))


def as_parts(numbers: Sequence[int]) -> list[Part]:
    flat = list(numbers)
    return list(map(Part, flat[::3], flat[1::3], flat[2::3]))


def describe(cache: PagedKVCache, sequence: SequenceRef) -> SequenceFacts:
    facts = dict(_native.describe_sequence(cache, sequence))
    facts.update(parts=as_parts(facts["parts"]), spans=as_spans(facts["spans"]))
    return SequenceFacts(**facts)


def check_named(cache: PagedKVCache) -> None:
    check_cache(cache)
    if not cache.model_id:
        raise ValueError("a hand-off needs the cache's model_id, to tell models apart; set it")


def can_resume_at(cache: PagedKVCache, sequence: SequenceRef, length: int) -> bool:
    """Whether the sequence can be cut to this length, and go on from there."""
    with contextlib.suppress(ValueError):
        _native.check_cut(cache, sequence, length)
        return True
    return False


@contextlib.contextmanager
def released_on_error(content: object) -> Iterator[None]:
    """Releases a held sequence if the block raises, since the traceback would keep its pages."""
    try:
        yield
    except BaseException:
        if not isinstance(content, list):
            _native.release(content)
        raise
