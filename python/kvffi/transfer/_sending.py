"""The sender's side of a hand-off: which tokens of each layer are sent, and what to send next."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Mapping

import numpy as np

from .. import _native, _snapshot
from .._arrays import Array, from_bytes
from .._native import SequenceRef
from .._numbers import integer
from .._sequences import check_named, describe
from ..cache import PagedKVCache
from ..errors import HandOffError
from ._events import Event, listener
from ._protocol import LAYER_START, LAYERS, SNAPSHOT, Channel, Record, Upload, as_bytes
from ._tensors import extra_tensors

# Each part costs both sides a fixed time, which a busy machine takes from the prefill. So between a
# layer's first part and its last, tokens wait until they fill a part of the least size.
_LEAST_PART_BYTES, _MOST_PART_BYTES = 4 << 20, 16 << 20
_RECORD = _native.constants()["rotated::kTokens"]  # a multiple of every other record's tokens
_TAIL = _native.constants()["rotated::kTailTokens"]


class SequenceSender:
    """Sends tokens `[start, length)` of a sequence, with `start` rounded down if it is quantized.

    Call `follow_steps` to send while steps compute, and then `finish` or `cancel`.

    `finish_when_due` is for TVM's protocol, which has no such last call: the step that reaches
    `length` calls `finish`, and raises its errors. A sequence with a window then goes by layer.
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
        finish_when_due: bool = False,
    ) -> None:
        check_named(cache)
        facts = describe(cache, sequence)
        start, length = integer("start", start), integer("length", length)
        if not 0 <= start <= length:
            raise ValueError(f"start must be between 0 and the length, {length}, but is {start}")
        # A window moves tokens as it slides, so such a sequence goes as one snapshot, at the end.
        self._as_snapshot = facts.has_window and not finish_when_due
        start = 0 if self._as_snapshot else facts.aligned(start)
        content = SNAPSHOT if self._as_snapshot else LAYERS
        fields: dict[str, object] = {"content": content, "start": start, "length": length}
        tensors = {"identity": from_bytes(_snapshot.encode(cache, sequence, 0, 0))}
        self._sequence, self._start, self._length = sequence, start, length
        self._token_bytes = cache.stats().bytes_per_token // cache.config["num_layers"]
        # The last part has the record that the sequence may still read unquantized, its tail.
        self._last_edge = max(0, length - (_TAIL if facts.alignment == _RECORD else 0))
        self._sent_lock = threading.Lock()  # also keeps the parts in order
        self._pid = os.getpid()
        self._pump: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._finish_when_due, self._following = finish_when_due, False
        on_event = listener(self._on_event)
        self._stream, firsts, self._ids = _native.open_sender(
            cache, sequence, on_event, start, length
        )
        try:
            self._firsts = list(firsts)
            tensors |= {"tokens": self._ids} if self._ids.shape[0] else {}
            self._sent = list(self._firsts)  # up to which token
            fields |= {LAYER_START.format(i): n for i, n in enumerate(self._firsts) if n > start}
            self._upload = Upload(channel, Record(fields, tensors), ttl)
        except BaseException:
            _native.close_stream(self._stream)
            raise

    def follow_steps(self) -> None:
        """From now on, layers leave as steps append them. Removing the sequence cancels."""
        self._following = True
        if not self._as_snapshot:
            pump = threading.Thread(target=self._run_pump, name="kvffi-send", daemon=True)
            pump.start()
            self._pump = pump
        self._on_event("stepped")  # the sequence may be complete already

    def cancel(self) -> None:
        """Withdraws what was sent since `follow_steps`."""
        _native.close_stream(self._stream)  # which reports "detached"

    def finish(self, extras: Mapping[str, Array] | None = None) -> None:
        """Returns once everything is in the store. If it raises, nothing is."""
        self._following = False
        if os.getpid() != self._pid:
            raise RuntimeError("this transfer belongs to the process that this one was forked from")
        try:
            with self._upload.cancelled_on_error():
                self._stop_pump()
                if self._failure is not None:
                    raise self._failure
                rest = self._send_snapshot() if self._as_snapshot else self._send_rest()
                self._upload.finish({**rest, **extra_tensors(extras)})
        finally:
            _native.close_stream(self._stream)

    def _on_event(self, event: Event) -> None:
        if not self._following:
            return
        if event == "detached":
            self._stop_pump()
            self._upload.cancel()
        elif event == "sliding" and not self._as_snapshot:
            self._try_sending()
        elif event == "stepped" and self._finish_when_due and self._is_due():
            self.finish()

    def _is_due(self) -> bool:
        """Whether the sequence has all the tokens, or there is a failure to report."""
        seen = describe(_native.cache_of_stream(self._stream), self._sequence).seen
        return self._failure is not None or seen >= self._length

    def _run_pump(self) -> None:
        while self._failure is None and _native.wait_for_layer(self._stream):
            self._try_sending()

    def _stop_pump(self) -> None:
        _native.stop_waiting(self._stream)
        # The pump cannot wait for itself, as it would if the garbage collector ended the cache on
        # its thread. Nor does it run again once Python has begun to exit.
        if self._pump and self._pump is not threading.current_thread() and not sys.is_finalizing():
            self._pump.join()

    def _try_sending(self) -> None:
        try:
            self._send_parts(to_the_end=False)
        except Exception as error:  # the step is not to fail for it, so `finish` raises it
            self._failure = self._failure or error
        except BaseException:  # a part may be missing from the store now
            self._failure = self._failure or HandOffError("sending was interrupted")
            raise

    def _round_down(self, tokens: int) -> int:
        """Parts meet at the edges of records, since the sender or the receiver may quantize."""
        return min(tokens, self._last_edge) // _RECORD * _RECORD

    def _send_parts(self, *, to_the_end: bool) -> None:
        """Sends what each layer has, and again what was undone or popped after it had left."""
        with self._sent_lock:
            cut_to, *available = _native.progress(self._stream)  # which resets `cut_to`
            for layer, first in enumerate(self._firsts):
                if self._sent[layer] > cut_to:
                    self._sent[layer] = max(first, self._round_down(cut_to))
            for layer, tokens in enumerate(available):
                is_last = to_the_end or tokens >= self._length
                end = self._length if is_last else self._round_down(tokens)
                is_small = (end - self._sent[layer]) * self._token_bytes < _LEAST_PART_BYTES
                if is_small and self._firsts[layer] < self._sent[layer] and end < self._length:
                    continue
                while (start := self._sent[layer]) < end:
                    # A record more, so that rounding down never leaves a part empty.
                    most = _MOST_PART_BYTES // self._token_bytes + _RECORD
                    stop = end if end <= start + most + _TAIL else self._round_down(start + most)
                    ends = stop == self._length
                    if (
                        part := _native.encode_part(self._stream, layer, start, stop, ends)
                    ) is None:
                        return  # cut meanwhile, as the next `progress` will say
                    self._upload.add(as_bytes(part))
                    self._sent[layer] = stop

    def _send_snapshot(self) -> dict[str, Array]:
        cache = _native.cache_of_stream(self._stream)
        if (seen := describe(cache, self._sequence).seen) != self._length:
            raise ValueError(f"{self._length} tokens were to be sent, but the sequence has {seen}")
        self._upload.add(_snapshot.encode(cache, self._sequence))
        return {}

    def _send_rest(self) -> dict[str, Array]:
        """Returns the tensors for the upload's last entry."""
        cache = _native.cache_of_stream(self._stream)
        while True:  # once, unless another thread pops meanwhile
            facts = describe(cache, self._sequence)
            if facts.in_step:
                raise RuntimeError("end the forward step before the transfer")
            if (has := facts.committed + facts.dropped) < self._length:
                raise ValueError(
                    f"{self._length} tokens were to be sent, but the sequence has {has}"
                )
            self._send_parts(to_the_end=True)
            if min(self._sent) == self._length:
                break
        if cache.states and self._start < self._length:
            self._upload.add(as_bytes(_native.encode_states(self._stream, self._length)))
        ids, importance, spans = _native.describe_sent(self._stream, self._start, self._length)
        tensors = {}
        if not np.array_equal(np.from_dlpack(ids), np.from_dlpack(self._ids)):
            tensors["tokens"] = ids  # popped or published since the head was sent
        if not facts.dropped and importance is not None:
            tensors["importance"] = importance
        if not facts.dropped and min(self._firsts) > self._start:  # no part has the earlier spans
            tensors["bidirectional"] = spans
        return tensors
