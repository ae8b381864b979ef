"""Turns a sequence, or tensors, into the parts of an upload."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import tvm_ffi

from .. import _ffi
from .._arrays import Array, readable
from .._numbers import integer
from ..cache import PagedKVCache, check_cache
from ._protocol import Channel, Record, Upload, as_bytes

SequenceRef: TypeAlias = Any
"""A sequence's id, or a sequence that a key holds."""

EXTRA = "extra/"
_CPU = tvm_ffi.device("cpu")


def call(name: str, *arguments: object) -> Any:
    return _ffi.get(f"kvffi._transfer.{name}")(*arguments)


def check_named(cache: PagedKVCache) -> None:
    check_cache(cache)
    if not cache.model_id:
        raise ValueError("a hand-off needs the cache's model_id, to tell models apart; set it")


def _extra_tensors(extras: Mapping[str, Array] | None) -> dict[str, Array]:
    return {EXTRA + name: readable(name, array) for name, array in (extras or {}).items()}


def check_extras(extras: Mapping[str, Array] | None) -> None:
    """Before an upload begins, since that replaces what the store has."""
    Record({}, _extra_tensors(extras)).pack()


def _bytes_of(tensor: Array, start: int, end: int | None) -> Array:
    return call("join", [(readable("each tensor", tensor), start, end)], _CPU)


def send_tensors(
    channel: Channel,
    tensors: Iterable[Array],
    start: int,
    extras: Mapping[str, Array] | None,
    ttl: float,
) -> None:
    """Stores each tensor's bytes from `start` on, while the iterable makes the next."""
    if (start := integer("start", start)) < 0:
        raise ValueError(f"start must not be negative, but is {start}")
    check_extras(extras)
    later = iter(tensors)
    at_hand = list(later if isinstance(tensors, Sequence) else itertools.islice(later, 1))
    if not at_hand:
        raise ValueError("there are no tensors to send")
    for tensor in at_hand:
        _bytes_of(tensor, start, start)  # only checks it
    upload = Upload(channel, Record({"content": "hand-off of bytes", "start": start}), ttl)
    with upload.cancelled_on_error():
        with ThreadPoolExecutor(1, "kvffi-send") as pool:
            storing = pool.submit(lambda: None)
            for tensor in itertools.chain(at_hand, later):
                part = Record(
                    {"content": "bytes"}, {"bytes": _bytes_of(tensor, start, None)}
                ).pack()
                storing.result()
                storing = pool.submit(upload.add, part)
        storing.result()
        upload.finish(_extra_tensors(extras))


class SequenceSender:
    """Sends tokens `[start, length)` of a sequence.

    The cache may come to refer to this object, so methods are given it, and none keeps it.
    """

    def __init__(
        self,
        channel: Channel,
        cache: PagedKVCache,
        sequence: SequenceRef,
        *,
        start: int,
        length: int,
        ttl: float,
        by_layer: bool = False,
    ) -> None:
        check_named(cache)
        facts = call("describe", cache, sequence)
        start, length = integer("start", start), integer("length", length)
        if not 0 <= start <= length:
            raise ValueError(f"start must be between 0 and the length, {length}, but is {start}")
        # A window moves tokens as it slides, so such a sequence goes as one snapshot, at the end.
        self._whole = bool(facts["window"]) and not by_layer
        start = 0 if self._whole else start - start % facts["group"]
        content = "hand-off of a snapshot" if self._whole else "hand-off of layers"
        head = Record(
            {"content": content, "start": start, "length": length},
            {"identity": call("encode_identity", cache, sequence)},
        )
        self._sequence, self._length = sequence, length
        self._pump: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._finishing = False
        self._port = call("open_outbox", cache, sequence, start, length)
        if self._whole:
            call("close_outbox", self._port)
        try:
            self._upload = Upload(channel, head, ttl)
        except BaseException:
            call("unlink", cache, self._port)
            raise

    def follow_steps(self, on_step: Callable[[PagedKVCache], None] | None = None) -> None:
        """From now on, layers leave as steps append them. Removing the sequence cancels."""
        self._pump = threading.Thread(target=self._run_pump, name="kvffi-send", daemon=True)
        self._pump.start()
        call("set_callbacks", self._port, on_step, self._unlinked)

    def _run_pump(self) -> None:
        try:
            while (part := call("next_part", self._port)) is not None:
                self._upload.add(as_bytes(part))
        except BaseException as error:  # raised again by finish
            self._failure = error
            call("close_outbox", self._port)

    def _stop_pump(self) -> None:
        call("close_outbox", self._port)
        # The garbage collector can end a cache on any thread, the pump's included. As Python
        # exits, the pump runs no more.
        if self._pump and self._pump is not threading.current_thread() and not sys.is_finalizing():
            self._pump.join()

    def _unlinked(self) -> None:
        if not self._finishing:
            self._stop_pump()
            self._upload.cancel()

    def is_due(self, cache: PagedKVCache) -> bool:
        """Whether the sequence has all the tokens, or there is a failure to report."""
        return self._failure is not None or self._seen(cache) >= self._length

    def _seen(self, cache: PagedKVCache) -> int:
        facts = call("describe", cache, self._sequence)
        return int(facts["length"] + facts["dropped"])

    def cancel(self, cache: PagedKVCache) -> None:
        """For a sender that follows steps."""
        call("unlink", cache, self._port)

    def finish(self, cache: PagedKVCache, extras: Mapping[str, Array] | None = None) -> None:
        """Returns once everything is in the store. If it raises, nothing is."""
        self._finishing = True
        try:
            with self._upload.cancelled_on_error():
                self._stop_pump()
                if self._failure is not None:
                    raise self._failure
                rest = self._send_whole(cache) if self._whole else self._send_rest(cache)
                self._upload.finish({**rest, **_extra_tensors(extras)})
        finally:
            call("unlink", cache, self._port)

    def _send_whole(self, cache: PagedKVCache) -> dict[str, Array]:
        if (seen := self._seen(cache)) != self._length:
            raise ValueError(f"{self._length} tokens were to be sent, but the sequence has {seen}")
        self._upload.add(as_bytes(call("encode_whole", cache, self._sequence)))
        return {}

    def _send_rest(self, cache: PagedKVCache) -> dict[str, Array]:
        while (part := call("remaining_part", cache, self._port)) is not None:
            self._upload.add(as_bytes(part))
        if call("describe", cache, self._sequence)["dropped"]:
            return {}
        importance = call("importance", cache, call("hold", cache, self._sequence, self._length))
        return {} if importance is None else {"importance": importance}
