"""A store as the second tier of a cache's prefixes."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import hashlib
import json
import logging
import struct
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future

from .. import _ffi, _snapshot
from .._numbers import Integers, check_seconds, integer, integers
from ..cache import PagedKVCache, check_cache
from ..errors import CacheFullError, SnapshotError
from ._courier import Courier
from ._locations import Location, as_store
from ._store import Store, StoreError

# A hit recomputes what follows its last whole chunk, so chunks are short.
CHUNK_TOKENS = 32

_READ_AHEAD = 3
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
        self._keys([], "")  # refuses an empty model id

    def add_sequence(self, seq_id: int, *, tokens: Integers, salt: str = "") -> int:
        """Starts a sequence on its longest prefix, in memory or stored, and returns its length."""
        seq_id, prompt = integer("seq_id", seq_id), integers("tokens", tokens)
        keys = self._keys(prompt[:-1], salt)  # sampling needs the last token's logits
        if not _ffi.get("kvffi._prefix.may_reuse")(self._cache, len(prompt)):
            keys = []
        in_memory = self._cache.add_sequence(seq_id, tokens=prompt, salt=salt)
        if in_memory >= len(keys) * CHUNK_TOKENS:
            return in_memory
        try:
            with self._forgiving("read") as courier, contextlib.suppress(CacheFullError):
                if courier:
                    self._load(courier, seq_id, prompt, keys)
            if (length := self._cache.length(seq_id)) > in_memory:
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
        self._keys([], salt)  # refuses before anything is published
        reusable = _ffi.get("kvffi._prefix.publish")(self._cache, seq_id, prompt, salt)
        keys = self._keys(prompt[:reusable], salt)
        with self._forgiving("write") as courier:
            if courier:
                self._save(courier, seq_id, prompt, keys)

    def stats(self) -> PrefixStats:
        """What the store has done for this object."""
        with self._counting:
            return PrefixStats(**self._counts)

    def _keys(self, tokens: list[int], salt: str) -> list[str]:
        """One for each whole chunk: a SHA-256 chain over all that its contents depend on."""
        if not self._cache.model_id:
            raise ValueError("a store needs the cache's model_id, to keep models apart; set it")
        root = ["kvffi prefix 1", CHUNK_TOKENS, _snapshot.identity(self._cache), salt]
        digest, keys = hashlib.sha256(json.dumps(root).encode()).digest(), []
        window, matters_after = _snapshot.late_window(self._cache)
        for start in range(0, len(tokens) - CHUNK_TOKENS + 1, CHUNK_TOKENS):
            chunk = struct.pack(f"<{CHUNK_TOKENS}q", *tokens[start : start + CHUNK_TOKENS])
            if start + CHUNK_TOKENS > matters_after:
                chunk += struct.pack("<q", window)
            digest = hashlib.sha256(digest + chunk).digest()
            keys.append(f"prefix:{digest.hex()}")
        return keys

    def _load(self, courier: Courier, seq_id: int, prompt: list[int], keys: list[str]) -> None:
        cache, first = self._cache, self._cache.length(seq_id) // CHUNK_TOKENS
        reads = {first: courier.send(self._store.get, keys[first])}
        for index in range(first, len(keys)):
            if (data := courier.wait(reads.pop(index))) is None:
                return
            courier.moved(len(data))
            for ahead in range(index + 1 + len(reads), min(index + 1 + _READ_AHEAD, len(keys))):
                reads[ahead] = courier.send(self._store.get, keys[ahead])
            start = index * CHUNK_TOKENS
            if overlap := cache.length(seq_id) - start:
                cache.pop(seq_id, overlap)
            try:
                tokens = prompt[start : start + CHUNK_TOKENS]
                _snapshot.append(cache, seq_id, data, tokens=tokens, salt=keys[index])
            except SnapshotError as error:
                self._count(damaged_entries=1)
                _LOG.warning("dropping a damaged entry of the store %s: %s", self._store, error)
                # Damage seldom comes alone, and the later chunks are about to be computed anyway.
                with contextlib.suppress(StoreError):  # a read-only store is still worth reading
                    for key in keys[index:]:
                        courier.wait(courier.send(self._store.delete, key))
                return

    def _save(self, courier: Courier, seq_id: int, prompt: list[int], keys: list[str]) -> None:
        def put(key: str, data: memoryview) -> None:
            self._store.put(key, data, ttl=self._ttl)
            self._count(stored_tokens=CHUNK_TOKENS)

        writing: Future[None] | None = None
        # Backwards, so that eviction takes a prefix's end before the start that the rest needs.
        for index, key in reversed(list(enumerate(keys))):
            if writing:
                courier.wait(writing)
                writing = None
            if courier.wait(courier.send(self._store.exists, key)):
                continue
            start, end = index * CHUNK_TOKENS, (index + 1) * CHUNK_TOKENS
            tokens = prompt[start:end]
            try:
                # The key as the salt ties an entry to its place, and keeps the real salt out of it.
                data = _snapshot.encode(self._cache, seq_id, start, end, tokens=tokens, salt=key)
            except ValueError:  # another thread has since slid, cut or outdated these tokens
                continue
            writing = courier.send(put, key, data)
            courier.moved(len(data))
        if writing:
            courier.wait(writing)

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
