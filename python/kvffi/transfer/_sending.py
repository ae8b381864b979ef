"""The sender's state machine: which tokens of each layer have left, and what leaves next."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping

from .. import _snapshot
from .._arrays import Array, from_bytes
from .._numbers import integer
from .._snapshot import SequenceRef
from ..cache import PagedKVCache
from ._link import Event, Link, check_named, describe, importance
from ._protocol import Channel, Record, Upload
from ._tensors import extra_tensors

_PART_BYTES = 16 << 20
_TILE = 16


def _whole_tiles(tokens: int) -> int:
    """A quantized tile cannot be cut, and a float part may be quantized on arrival."""
    return tokens - tokens % _TILE


class SequenceSender:
    """Sends tokens `[start, length)` of a sequence.

    With `by_steps`, it finishes by itself at the end of the step that reaches `length`, and a
    sequence with a window goes by layer too.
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
        by_steps: bool = False,
    ) -> None:
        check_named(cache)
        facts = describe(cache, sequence)
        start, length = integer("start", start), integer("length", length)
        if not 0 <= start <= length:
            raise ValueError(f"start must be between 0 and the length, {length}, but is {start}")
        # A window moves tokens as it slides, so such a sequence goes as one snapshot, at the end.
        self._whole = facts.has_window and not by_steps
        start = 0 if self._whole else start - start % facts.alignment
        content = "hand-off of a snapshot" if self._whole else "hand-off of layers"
        head = Record(
            {"content": content, "start": start, "length": length},
            {"identity": from_bytes(_snapshot.encode(cache, sequence, 0, 0))},
        )
        self._sequence, self._start, self._length = sequence, start, length
        layers = cache.config["num_layers"]
        self._part_tokens = _PART_BYTES // (cache.stats().bytes_per_token // layers) + _TILE
        self._sent = [start] * layers  # up to which token
        self._sending = threading.Lock()  # guards that, and the order of parts
        self._pump: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._by_steps, self._following = by_steps, False
        self._link = Link(cache, sequence, self._on_event)
        try:
            self._upload = Upload(channel, head, ttl)
        except BaseException:
            self._link.close()
            raise

    def follow_steps(self) -> None:
        """From now on, layers leave as steps append them. Removing the sequence cancels."""
        self._following = True
        if not self._whole:
            pump = threading.Thread(target=self._run_pump, name="kvffi-send", daemon=True)
            pump.start()
            self._pump = pump
        self._on_event("stepped")

    def cancel(self) -> None:
        """For a sender that follows steps."""
        self._link.close()

    def finish(self, extras: Mapping[str, Array] | None = None) -> None:
        """Returns once everything is in the store. If it raises, nothing is."""
        self._following = False
        try:
            with self._upload.cancelled_on_error():
                self._stop_pump()
                if self._failure is not None:
                    raise self._failure
                rest = self._send_whole() if self._whole else self._send_rest()
                self._upload.finish({**rest, **extra_tensors(extras)})
        finally:
            self._link.close()

    def _on_event(self, event: Event) -> None:
        if not self._following:
            return
        if event == "detached":
            self._stop_pump()
            self._upload.cancel()
        elif event == "sliding" and not self._whole:
            self._try_sending()
        elif event == "stepped" and self._by_steps and self._is_due():
            self.finish()

    def _is_due(self) -> bool:
        """Whether the sequence has all the tokens, or there is a failure to report."""
        seen = describe(self._link.cache, self._sequence).seen
        return self._failure is not None or seen >= self._length

    def _run_pump(self) -> None:
        while self._failure is None and self._link.wait():
            self._try_sending()

    def _stop_pump(self) -> None:
        self._link.stop()
        # The garbage collector can end a cache on any thread, the pump's included. As Python
        # exits, the pump runs no more.
        if self._pump and self._pump is not threading.current_thread() and not sys.is_finalizing():
            self._pump.join()

    def _try_sending(self) -> None:
        try:
            self._send_parts(to_the_end=False)
        except Exception as error:  # a step goes on whatever becomes of this; `finish` raises it
            self._failure = self._failure or error

    def _send_parts(self, *, to_the_end: bool) -> None:
        """Sends what each layer has, and again what was undone or popped after it had left."""
        with self._sending:
            cut_to, available = self._link.progress()
            again_from = max(self._start, _whole_tiles(cut_to))
            self._sent = [again_from if sent > cut_to else sent for sent in self._sent]
            for layer, tokens in enumerate(available):
                end = self._length if to_the_end or tokens >= self._length else _whole_tiles(tokens)
                while (start := self._sent[layer]) < end:
                    stop = min(end, _whole_tiles(start + self._part_tokens))
                    if (part := self._link.encode(layer, start, stop)) is None:
                        return
                    self._upload.add(part)
                    self._sent[layer] = stop

    def _send_whole(self) -> dict[str, Array]:
        cache = self._link.cache
        if (seen := describe(cache, self._sequence).seen) != self._length:
            raise ValueError(f"{self._length} tokens were to be sent, but the sequence has {seen}")
        self._upload.add(_snapshot.encode(cache, self._sequence))
        return {}

    def _send_rest(self) -> dict[str, Array]:
        cache = self._link.cache
        while True:  # once, unless another thread pops meanwhile
            facts = describe(cache, self._sequence)
            if facts.in_step:
                raise RuntimeError("end the forward step before the transfer")
            if facts.committed + facts.dropped < self._length:
                raise ValueError(
                    f"{self._length} tokens were to be sent, but the sequence has {facts.committed}"
                )
            self._send_parts(to_the_end=True)
            if min(self._sent) == self._length:
                break
        weights = None if facts.dropped else importance(cache, self._sequence, self._length)
        return {} if weights is None else {"importance": weights}
