"""A store as the second tier of a cache's prefixes."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Iterator

from .. import _ffi
from .._numbers import Integers, check_seconds, integer, integers
from ..cache import PagedKVCache, check_cache
from ._chain import CHUNK_TOKENS, Chain
from ._courier import Courier
from ._loading import Loader
from ._locations import Location, as_store
from ._saving import Entry, entries_of
from ._store import Bytes, Store, StoreError

_REST_SECONDS = 10.0  # after a failure, so that not every prompt waits for a store that is down
_LOG = logging.getLogger("kvffi.stores")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrefixStats:
    """Each prompt for which the store was needed is a hit or a miss."""

    hits: int = 0
    misses: int = 0
    loaded_tokens: int = 0
    stored_tokens: int = 0
    damaged_entries: int = 0
    failures: int = 0
    """How often the store was found down, slow or full."""


class PrefixStore:
    """`add_sequence` and `publish` for a cache, with a store behind its memory.

    Trouble with the store costs time, never an answer: it is counted, logged as a warning, and the
    caller computes the tokens. Calls may come from several threads.

    Args:
        store: A `Store`, or a location for `open_store`.
        timeout: The seconds that a call may wait for the store, beyond what its data would take
            at 10 MB a second.
        ttl: Seconds after which new entries expire. By default they stay until they are evicted.
    """

    def __init__(
        self,
        cache: PagedKVCache,
        store: Store | Location,
        *,
        timeout: float = 5.0,
        ttl: float | None = None,
    ) -> None:
        check_cache(cache)
        check_seconds("timeout", timeout)
        check_seconds("ttl", ttl, optional=True)
        self._cache, self._store, self._timeout, self._ttl = cache, as_store(store), timeout, ttl
        self._counts: collections.Counter[str] = collections.Counter()
        self._counting = threading.Lock()
        self._resting_until = {"read": 0.0, "write": 0.0}  # a full store can still be read
        Chain(cache, [], "")  # refuses an empty model id

    def add_sequence(self, seq_id: int, *, tokens: Integers, salt: str = "") -> int:
        """Starts a sequence on its longest prefix, in memory or stored, and returns its length."""
        seq_id, prompt = integer("seq_id", seq_id), integers("tokens", tokens)
        chain = Chain(self._cache, prompt[:-1], salt)  # sampling needs the last token's logits
        may_reuse = _ffi.get("kvffi._prefix.may_reuse")(self._cache, len(prompt))
        in_memory = self._cache.add_sequence(seq_id, tokens=prompt, salt=salt)
        if not may_reuse or in_memory >= len(chain.keys) * CHUNK_TOKENS:
            return in_memory
        try:
            loader = Loader(chain, seq_id, self._store)
            with self._forgiving("read") as courier:
                if courier:
                    loader.load(courier)
            self._count(damaged_entries=int(loader.found_damage))
            if (length := loader.settle()) > in_memory:
                self._cache.publish(seq_id, prompt, salt=salt)
        except BaseException:
            self._cache.remove_sequence(seq_id)
            raise
        if length > in_memory:
            self._count(hits=1, loaded_tokens=length - in_memory)
            return length
        self._count(misses=1)
        if length < in_memory:  # it was cut back for a chunk that then failed
            self._cache.remove_sequence(seq_id)
            return self._cache.add_sequence(seq_id, tokens=prompt, salt=salt)
        return length

    def publish(self, seq_id: int, tokens: Integers, *, salt: str = "") -> None:
        """Publishes in memory, and stores the whole chunks that the store lacks."""
        seq_id, prompt = integer("seq_id", seq_id), integers("tokens", tokens)
        Chain(self._cache, [], salt)  # refuses before anything is published
        reusable = _ffi.get("kvffi._prefix.publish")(self._cache, seq_id, prompt, salt)
        chain = Chain(self._cache, prompt[:reusable], salt)
        with self._forgiving("write") as courier:
            if courier:
                with entries_of(chain, seq_id) as entries:
                    self._save(courier, entries)

    def stats(self) -> PrefixStats:
        """What the store has done for this object."""
        with self._counting:
            return PrefixStats(**self._counts)

    def _save(self, courier: Courier, entries: list[Entry]) -> None:
        def put(entry: Entry, data: Bytes) -> None:
            self._store.put(entry.key, data, ttl=self._ttl)
            self._count(stored_tokens=entry.tokens)

        # Backwards, so that eviction takes a prefix's end before the start that the rest needs.
        for entry in reversed(entries):
            if courier.wait(courier.send(self._store.exists, entry.key)):
                continue
            try:
                data = entry.make()
            except ValueError:
                continue
            courier.moved(len(data))
            courier.wait(courier.send(put, entry, data))

    @contextlib.contextmanager
    def _forgiving(self, work: str) -> Iterator[Courier | None]:
        """A courier, or None while the store rests. A `StoreError` inside only ends the block."""
        if time.monotonic() < self._resting_until[work]:
            yield None
            return
        try:
            with Courier(self._store, self._timeout) as courier:
                yield courier
        except StoreError as error:
            for stopped in {work, "write"}:
                self._resting_until[stopped] = time.monotonic() + _REST_SECONDS
            self._count(failures=1)
            _LOG.warning("%s; going on without it", error)

    def _count(self, **counts: int) -> None:
        with self._counting:
            self._counts.update(counts)
