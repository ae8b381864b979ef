"""One of the stores behind a cache: writing a prefix to it, and passing it over while it fails."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Literal

from ._chain import Chain
from ._courier import Courier
from ._forks import BOOKKEEPING
from ._ranks import RankingStore
from ._saving import Entry
from ._store import Bytes, Store, StoreError

Work = Literal["read", "write"]

_REST_SECONDS = 10.0  # after a failure, so that not every prompt waits for a store that is down
_MOST_HUNG_CALLS = 4  # each keeps a thread and an entry
_KEYS_AT_ONCE = 256
_LOG = logging.getLogger("kvffi.stores")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TierStats:
    """What one store has done for a `PrefixStore`."""

    store: str
    """Where it is, without any password."""
    hit_tokens: int = 0
    spilled_tokens: int = 0
    """Written to it: by spilling, by `publish`, or as the copy of a slower tier's hit."""
    dropped_tokens: int = 0
    """With spilling, those that left the pool before it got them. Otherwise, those of each
    `publish` that it did not take, being full, slow or down."""
    failures: int = 0


class Tier:
    def __init__(self, store: Store, timeout: float, ttl: float | None) -> None:
        self.store, self._timeout, self._ttl = store, timeout, ttl
        self._counts: collections.Counter[str] = collections.Counter()
        self._resting_until = {"read": 0.0, "write": 0.0}  # a full store can still be read
        self._failing: set[str] = set()  # the kinds of work of which the user has been warned
        self._abandoned: list[threading.Thread] = []

    def count(self, **counts: int) -> None:
        with BOOKKEEPING:
            self._counts.update(counts)

    def stats(self, also_dropped: int = 0) -> TierStats:
        with BOOKKEEPING:
            counts = self._counts + collections.Counter(dropped_tokens=also_dropped)
        return TierStats(store=str(self.store), **counts)

    def rest_left(self, work: Work) -> float:
        """The seconds for which it is still passed over."""
        if sum(thread.is_alive() for thread in self._abandoned) >= _MOST_HUNG_CALLS:
            return _REST_SECONDS
        return max(0.0, self._resting_until[work] - time.monotonic())

    def end_rest(self) -> None:
        self._resting_until = {"read": 0.0, "write": 0.0}

    @contextlib.contextmanager
    def forgiving(
        self, work: Work, stopped: Future[None] | None = None
    ) -> Iterator[Courier | None]:
        """A courier, or None while the store rests. A `StoreError` inside only ends the block."""
        if self.rest_left(work):
            yield None
            return
        courier = Courier(self.store, self._timeout, stopped)
        try:
            with courier:
                yield courier
        except StoreError as error:
            self._abandoned = [*filter(threading.Thread.is_alive, self._abandoned), courier.thread]
            self.fail(work, str(error))
        else:
            if work == "read":
                self._failing.discard("read")

    def fail(self, work: Work, reason: str) -> None:
        with BOOKKEEPING:
            is_news = not self._failing
            for stopped in {work, "write"}:
                self._resting_until[stopped] = time.monotonic() + _REST_SECONDS
            self._failing.add(work)
            self.count(failures=1)
        if is_news:
            _LOG.warning("%s; going on without it", reason)

    def note_use(self, courier: Courier, keys: list[str]) -> None:
        """Delays the eviction of a prefix's entries, the first of them most."""
        self._find(courier, keys if isinstance(self.store, RankingStore) else keys[::-1])

    def save(self, courier: Courier, chain: Chain, entries: list[Entry]) -> Iterator[int]:
        """Writes what the store lacks, head first, so that whatever ends it leaves a prefix.

        After each entry, yields how many leading tokens the store has.
        """
        chunks = sum(entry.tokens > 0 for entry in entries)
        found, length = self._find(courier, chain.every_key(chunks)), 0
        for entry in entries:
            if entry.key not in found and not self._put(courier, entry):
                return
            length += entry.tokens
            yield length
        if not isinstance(self.store, RankingStore):
            # Its own LRU would take the head first, and may have done so for the tail.
            for entry in reversed(entries):
                if not self._find(courier, [entry.key]):
                    self._put(courier, entry)

    def _find(self, courier: Courier, keys: list[str]) -> set[str]:
        store, found = self.store, []
        if isinstance(store, RankingStore):
            for start in range(0, len(keys), _KEYS_AT_ONCE):
                some = keys[start : start + _KEYS_AT_ONCE]
                found += courier.wait(courier.send(store.each_exists, some))
        else:
            found = [courier.wait(courier.send(store.exists, key)) for key in keys]
        return set(itertools.compress(keys, found))

    def _put(self, courier: Courier, entry: Entry) -> bool:
        """Returns whether the entries after this one are still worth writing."""

        def put(data: Bytes) -> bool:
            if self.store.put(entry.key, data, ttl=self._ttl) is False:
                return False  # all that it could evict is worth more
            self.count(spilled_tokens=entry.tokens)
            return True

        try:
            data = entry.make()
        except ValueError:
            return entry.tokens == 0  # a window's pages cost only one checkpoint
        courier.moved(len(data))
        written = courier.wait(courier.send(put, data))
        self._failing.clear()
        return written
