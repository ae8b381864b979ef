"""Evicts the lowest-ranked entries from a Valkey or Redis server, just before its own LRU would.

The server's LRU compares a few random keys on a clock of whole seconds (evict.c in its source). So
it takes entries from anywhere in a prefix, and each one makes all that follow it useless. It evicts
only when a command arrives while it is over `maxmemory`, so staying under that keeps it from
choosing. The ranks are a sorted set on the server, which all writers share.

A member of a set cannot expire. So a second set has the expiry of each ranked entry that has one.
Writers remove the members that are due, and while all entries will expire, both sets do too.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

from ._ranks import RANK_STEP, RankedKey, outranks
from ._store import key_bytes

PREFIX = b"kvffi:"
RANKS = PREFIX + b"\xffranks"  # not UTF-8, so no entry's key
EXPIRIES = PREFIX + b"\xffexpiries"  # in milliseconds since the epoch

_RECHECK_SECONDS = 1.0  # for a server that does not evict, or refuses one of these commands
_HEADROOM_BYTES = 1 << 18  # and 1% of the limit: for the buffers of other connections
# With a smaller share of the server's data, kvffi leaves eviction to it: the rest may be stale.
_LEAST_SHARE = 2 / 3
_BATCH = 16
_MOST_BATCHES = 256
_EXPIRED_AT_ONCE = 4096


class Evictor:
    """Does nothing unless the server has a `maxmemory` and one of the `allkeys` policies."""

    def __init__(self, client: Any) -> None:
        self._client, self._idle_until = client, 0.0

    def wake(self) -> None:
        """Has the next call check the server again, since a failover may have replaced it."""
        self._idle_until = 0.0

    def limit(self) -> int | None:
        with self._unless_refused():
            return int(self._client.info("memory").get("maxmemory", 0)) or None
        return None

    def note_uses(self, keys: Sequence[str]) -> None:
        with self._unless_refused():
            scores = _scores(keys)
            if scores and self._memory() and self._client.zadd(RANKS, scores, gt=True):
                pipeline = self._client.pipeline(transaction=False)  # some had no rank
                for name in scores:
                    pipeline.pttl(name)
                lifetimes = dict(zip(scores, pipeline.execute(raise_on_error=False), strict=True))
                # -1 stands for no expiry, and -2 for an entry that has gone.
                known = {name: ms for name, ms in lifetimes.items() if isinstance(ms, int)}
                self._rank(scores, {name: ms for name, ms in known.items() if ms != -1})

    def admit(self, key: str, size: int, ttl: float | None) -> bool:
        """Makes room for an entry, and ranks it. False if what would have to go outranks it."""
        with self._unless_refused():
            if memory := self._memory():
                limit = memory["maxmemory"]
                used = memory["used_memory"] - memory.get("mem_not_counted_for_evict", 0)
                # The allocator rounds a value up by as much as a quarter.
                excess = used + size * 3 // 2 + _HEADROOM_BYTES + limit // 100 - limit
                data_bytes = used - memory.get("used_memory_startup", 0)
                if excess > 0 and size < limit // 2 and not self._evict(key, excess, data_bytes):
                    return False
                if scores := _scores([key]):
                    lifetimes = {} if ttl is None else dict.fromkeys(scores, math.ceil(ttl * 1000))
                    self._rank(scores, lifetimes)
        return True

    def _rank(self, scores: dict[bytes, int], lifetimes: dict[bytes, int]) -> None:
        """Ranks the entries, and unranks the expired. `lifetimes` are in milliseconds."""
        now, pipeline = time.time_ns() // 10**6, self._client.pipeline(transaction=False)
        pipeline.zadd(RANKS, scores, gt=True)
        if lifetimes:
            pipeline.zadd(EXPIRIES, {name: now + ms for name, ms in lifetimes.items()})
        if lasting := scores.keys() - lifetimes.keys():
            pipeline.zrem(EXPIRIES, *lasting)
        pipeline.zrange(EXPIRIES, -1, -1, withscores=True)
        # An ACL may forbid PERSIST and PEXPIRE, without which eviction still works.
        *replies, _, _ = pipeline.persist(RANKS).persist(EXPIRIES).execute(raise_on_error=False)
        for refusal in (reply for reply in replies if isinstance(reply, Exception)):
            raise refusal
        if not (last := replies[-1]):
            return
        while expired := self._client.zrangebyscore(EXPIRIES, "-inf", now, 0, _EXPIRED_AT_ONCE):
            _unrank(pipeline, expired).execute()
        num_ranked, num_expiring = pipeline.zcard(RANKS).zcard(EXPIRIES).execute()
        if num_ranked <= num_expiring:
            lifetime = int(last[0][1]) - now
            pipeline.pexpire(RANKS, lifetime).pexpire(EXPIRIES, lifetime)
            pipeline.execute(raise_on_error=False)

    def _evict(self, key: str, excess: int, data_bytes: int) -> bool:
        has_share = False
        for _ in range(_MOST_BATCHES):
            if not (coldest := self._client.zrange(RANKS, 0, _BATCH - 1, withscores=True)):
                break
            pipeline = self._client.pipeline(transaction=False)
            for name, _ in coldest:
                pipeline.memory_usage(name)
            *sizes, count = pipeline.zcard(RANKS).execute()
            if gone := [name for (name, _), size in zip(coldest, sizes, strict=True) if not size]:
                _unrank(pipeline, gone).execute()
                continue
            has_share = has_share or count * sum(sizes) / len(sizes) >= _LEAST_SHARE * data_bytes
            if not has_share:
                break
            victims = []
            for (name, score), size in zip(coldest, sizes, strict=True):
                if excess > 0 and not outranks(int(score) * RANK_STEP, key):
                    victims.append(name)
                    excess -= size
            if victims:
                _unrank(pipeline.delete(*victims), victims).execute()
            if excess <= 0 or not victims:
                return excess <= 0
        return True

    def _memory(self) -> dict[str, Any] | None:
        if time.monotonic() < self._idle_until:
            return None
        memory: dict[str, Any] = self._client.info("memory")
        if memory.get("maxmemory") and memory.get("maxmemory_policy", "").startswith("allkeys"):
            return memory
        self._idle_until = time.monotonic() + _RECHECK_SECONDS
        return None

    @contextlib.contextmanager
    def _unless_refused(self) -> Iterator[None]:
        """A replica, or a user with few permissions, leaves eviction to the server."""
        import valkey

        try:
            yield
        except valkey.ResponseError:
            self._idle_until = time.monotonic() + _RECHECK_SECONDS


def name_of(key: str) -> bytes:
    return PREFIX + key_bytes(key)


def _scores(keys: Sequence[str]) -> dict[bytes, int]:
    """The ranks of those keys that have one: in microseconds, which a score holds exactly."""
    return {name_of(key): key.rank // RANK_STEP for key in keys if isinstance(key, RankedKey)}


def _unrank(pipeline: Any, names: Sequence[bytes]) -> Any:
    return pipeline.zrem(RANKS, *names).zrem(EXPIRIES, *names)
