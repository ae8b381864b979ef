"""How a store learns to evict the tail of a prefix before its head.

An entry is of no use without those before it. But a prefix is written and read head first, so plain
LRU would evict the head first. So an entry's key carries a *rank*, which the package's own stores
take in place of the time of use: the time at which the whole prefix was used, less a little for
each entry before it. To any other store the key is plain text.
"""

from __future__ import annotations

import abc
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .._numbers import integer
from ._store import Store

LARGEST = 2**63 - 1
RANK_STEP = 1000  # nanoseconds: the finest that every store tells apart


class RankedKey(str):
    rank: int
    """In nanoseconds since the epoch. Stores may round it down to microseconds."""


def ranked(key: str, rank: int) -> RankedKey:
    result = RankedKey(key)
    result.rank = rank
    return result


def earlier_by(key: str, nanoseconds: int) -> str:
    """The key, as if it had been used that much earlier."""
    return ranked(key, time_of_use(key) - nanoseconds) if nanoseconds else key


def time_of_use(key: str) -> int:
    return key.rank if isinstance(key, RankedKey) else time.time_ns()


def outranks(last_use: int, key: str) -> bool:
    """Whether an entry is not to be evicted for `key`. A use in the future is ignored."""
    return isinstance(key, RankedKey) and key.rank <= last_use <= time.time_ns()


class Listed(NamedTuple):
    name: object
    size: int
    read: Callable[[int], bytes]
    """Returns that many of its first bytes, or fewer if it is shorter or has gone."""


class RankingStore(Store):
    """Evicts the lowest rank first. A use never lowers an entry's rank.

    If only entries that outrank a ranked key could make room for it, `put` returns False.
    """

    def exists(self, key: str) -> bool:
        return self.each_exists([key])[0]

    @abc.abstractmethod
    def each_exists(self, keys: Sequence[str]) -> list[bool]:
        """`exists` for each key in turn."""

    @abc.abstractmethod
    def limit(self) -> int | None:
        """The most bytes that it holds, if there is a limit."""

    @abc.abstractmethod
    def listing(self) -> Iterator[Listed]:
        """Every entry, with no change of rank."""

    @abc.abstractmethod
    def name_of(self, key: str) -> object:
        """What `listing` calls the key's entry."""


def check_limit(max_bytes: int | None) -> int | None:
    if max_bytes is None:
        return None
    if not 0 < (limit := integer("max_bytes", max_bytes)) <= LARGEST:
        raise ValueError(f"the size limit must be from 1 to 2**63 - 1, but is {max_bytes}")
    return limit


def misfit(size: int, limit: int, expiring: int) -> str:
    """Why no eviction can make room for an entry."""
    held = f", of which {expiring:,} await collection" if expiring else ""
    return f"an entry of {size:,} bytes does not fit its limit of {limit:,}{held}"
