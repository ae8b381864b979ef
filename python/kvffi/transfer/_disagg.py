"""TVM's kv_cache_disagg_prepare_recv and kv_cache_disagg_mark_send, over a store.

The position map is all that travels from receiver to sender, so it has to name the transfer. Slots
could not: the next request gets those of a cancelled one, whose sender may still come. Positions
therefore count up from one receive to the next, the same way on each worker of a rank.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence

from .. import _native
from .._sequences import check_named, describe
from ..cache import PagedKVCache
from ..errors import HandOffError
from ..stores import Store, StoreError
from ._events import Event, listener
from ._protocol import Channel, Download, Record
from ._receiving import check_identity, fill, receive
from ._sending import SequenceSender


def _parse(positions: Sequence[int]) -> tuple[int, int]:
    """The first position and the count of `[n, begin_1, length_1, ..., begin_n, length_n]`."""
    numbers = list(positions)
    if len(numbers) < 3 or len(numbers) != 2 * numbers[0] + 1 or min(numbers) < 0:
        raise ValueError("the position map must be [n, begin_1, length_1, ..., begin_n, length_n]")
    first = end = numbers[1]
    for begin, length in zip(numbers[1::2], numbers[2::2], strict=True):
        if begin != end:
            raise ValueError("the position map is not one that a kvffi cache has returned")
        end += length
    return first, end - first


def _invitation(channel: Channel) -> str:
    return f"{channel.name}/invitation"


class _Receive:
    """A sequence that waits for `count` tokens, which its next step fetches.

    A quantized record that the sequence has begun arrives whole, so the parts may start earlier.
    """

    def __init__(
        self,
        channel: Channel,
        cache: PagedKVCache,
        seq_id: int,
        count: int,
        ttl: float,
        timeout: float,
    ) -> None:
        self._channel, self._timeout = channel, timeout
        self._lock, self._done = threading.Lock(), False
        facts = describe(cache, seq_id)
        if facts.dropped:
            raise ValueError(f"the window of sequence {seq_id} has slid, so it cannot receive")
        begin = facts.length
        self._start, self._end = facts.aligned(begin), begin + count
        fields = {"content": "hand-off invitation", "begin": begin, "start": self._start}
        channel.cancel()  # whatever was meant for an earlier process of this rank
        channel.store.put(_invitation(channel), Record(fields).pack(), ttl=ttl)
        try:
            self._stream = _native.open_receiver(
                cache, seq_id, listener(self._on_event), count, True
            )
        except BaseException:
            withdraw(channel)
            raise

    def _on_event(self, event: Event) -> None:
        if event == "detached":
            withdraw(self._channel)
        elif event == "wanted":
            with self._lock:
                if not self._done:
                    receive(self._channel, self._timeout, self._use)
                    self._done = True
                    _native.close_stream(self._stream)

    def _use(self, download: Download) -> None:
        check_identity(_native.cache_of_stream(self._stream), download.head)
        finish = fill(self._stream, download, self._start, self._end)
        with download.consuming():
            finish()
        download.tidy()


def withdraw(channel: Channel) -> None:
    """Refuses a sender that has yet to come, and stops one that has begun."""
    with contextlib.suppress(StoreError):
        channel.store.delete(_invitation(channel))
        channel.cancel()


class Endpoint:
    """Serves the two functions for one cache."""

    def __init__(self, store: Store, rank: int, worker: int, ttl: float, timeout: float) -> None:
        self._store, self._rank, self._worker = store, rank, worker
        self._ttl, self._timeout = ttl, timeout

    def _channel(self, rank: int, first: int, count: int) -> Channel:
        name = f"hand-off/rank/{rank}/{self._worker}/{first}+{count}"
        return Channel(self._store, name, f"transfer of {count} tokens to rank {rank}")

    def prepare_recv(self, cache: PagedKVCache, seq_id: int, first: int, count: int) -> None:
        check_named(cache)
        channel = self._channel(self._rank, first, count)
        _Receive(channel, cache, seq_id, count, self._ttl, self._timeout)

    def mark_send(
        self, cache: PagedKVCache, seq_id: int, begin: int, positions: Sequence[int], rank: int
    ) -> None:
        first, count = _parse(positions)
        channel = self._channel(rank, first, count)
        if (data := self._store.get(_invitation(channel))) is None:
            raise HandOffError(
                f"rank {rank} does not wait for these positions in {self._store}: its receive was "
                "never prepared, has been cancelled or completed, or has expired"
            )
        invitation = Record.unpack(data, f"the invitation of rank {rank}")
        if (has := invitation.number("begin")) != begin:
            raise ValueError(f"begin must be {has}, the tokens that rank {rank} has, not {begin}")
        sender = SequenceSender(
            channel,
            cache,
            seq_id,
            start=invitation.number("start"),
            length=begin + count,
            ttl=self._ttl,
            finish_when_due=True,
        )
        sender.follow_steps()
