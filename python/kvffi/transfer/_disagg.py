"""TVM's kv_cache_disagg_prepare_recv and kv_cache_disagg_mark_send, over a store.

The position map is all that travels from receiver to sender, so it has to name the transfer. Slots
could not: the next request gets those of a cancelled one, whose sender may still come. Positions
therefore count up from one receive to the next, the same way on each worker of a rank.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence

import tvm_ffi

from ..cache import PagedKVCache
from ..errors import HandOffError
from ..stores import Store, StoreError
from ._protocol import Channel, Download, Record
from ._receiving import check_identity, fill, finish_fill, receive
from ._sending import SequenceSender, call, check_named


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
    """A sequence that waits for its tokens. The cache refers to this, and so passes itself in."""

    def __init__(
        self, channel: Channel, cache: PagedKVCache, seq_id: int, length: int, timeout: float
    ) -> None:
        self._channel, self._seq_id, self._timeout = channel, seq_id, timeout
        self._lock, self._done = threading.Lock(), False
        self._inbox = call("open_inbox", cache, seq_id, length, self.again(cache, seq_id))
        call("set_callbacks", self._inbox, self._complete, lambda: withdraw(channel))

    @staticmethod
    def again(cache: PagedKVCache, seq_id: int) -> int:
        """A quantized group that the sequence has begun arrives whole."""
        facts = call("describe", cache, seq_id)
        return int(facts["length"] % facts["group"])

    def _complete(self, cache: PagedKVCache) -> None:
        def use(download: Download) -> None:
            check_identity(cache, download.head)
            fill(cache, self._inbox, download)
            with download.consuming():
                finish_fill(cache, self._seq_id, self._inbox, download.end)
            download.tidy()

        with self._lock:
            if not self._done:
                receive(self._channel, self._timeout, use)
                self._done = True
                call("unlink", cache, self._inbox)


def withdraw(channel: Channel) -> None:
    """Refuses a sender that has yet to come, and stops one that has begun."""
    with contextlib.suppress(StoreError):
        channel.store.delete(_invitation(channel))
        channel.cancel()


class Endpoint:
    """What is attached to a cache."""

    def __init__(self, store: Store, rank: int, worker: int, ttl: float, timeout: float) -> None:
        self._store, self._rank, self._worker = store, rank, worker
        self._ttl, self._timeout = ttl, timeout

    def _channel(self, rank: int, first: int, count: int) -> Channel:
        name = f"hand-off/rank/{rank}/{self._worker}/{first}+{count}"
        return Channel(self._store, name, f"transfer of {count} tokens to rank {rank}")

    def prepare_recv(self, cache: PagedKVCache, seq_id: int, length: int) -> tvm_ffi.Shape:
        check_named(cache)
        facts = call("describe", cache, seq_id)
        if facts["dropped"]:
            raise ValueError(f"the window of sequence {seq_id} has slid, so it cannot receive")
        first = call("take_positions", cache, length)
        channel, begin = self._channel(self._rank, first, length), facts["length"]
        start = begin - _Receive.again(cache, seq_id)
        invitation = Record({"content": "hand-off invitation", "begin": begin, "start": start})
        channel.cancel()  # whatever was meant for an earlier process of this rank
        self._store.put(_invitation(channel), invitation.pack(), ttl=self._ttl)
        try:
            _Receive(channel, cache, seq_id, length, self._timeout)
        except BaseException:
            withdraw(channel)
            raise
        return tvm_ffi.Shape((1, first, length))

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
            by_layer=True,
        )

        def finish_if_due(cache: PagedKVCache) -> None:
            if sender.is_due(cache):
                sender.finish(cache)

        sender.follow_steps(finish_if_due)
        finish_if_due(cache)
