"""How a transfer lies in a store. This knows nothing of what its parts hold.

    NAME                  the head: which attempt is the current one, and what it holds
    NAME/ATTEMPT/ticket   there while the attempt stands; taking it consumes or cancels it
    NAME/ATTEMPT/0, 1...  the parts, in order
    NAME/ATTEMPT/end      written last: how many parts there are

A receiver reads everything before it takes the ticket, so one that dies on the way uses nothing up.
All entries of an attempt expire together.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import secrets
import time
from collections.abc import Iterator, Mapping

import numpy as np
import tvm_ffi

from .. import _native
from .._arrays import Array, from_bytes
from ..errors import HandOffError, SnapshotError
from ..stores import Store, StoreError

# What the head of an upload says that it holds.
BYTES, LAYERS, SNAPSHOT = "hand-off of bytes", "hand-off of layers", "hand-off of a snapshot"
LAYER_START = "layer.{}.start"  # its field for a layer that skips tokens
# An entry of just this size continues in the next, since a server limits the size of one.
ENTRY_BYTES = 64 << 20
# Sleeps between looks at the store start at the first and double, usually up to the second.
_FIRST_NAP, _LONGEST_NAP = 0.0005, 0.02
# A receiver that knows how much is missing sleeps longer while that is much, and less near the end.
_NAP_WITH_ALL_MISSING = 0.08


@tvm_ffi.register_error
class HandOffTimeoutError(TimeoutError):
    """A class of our own, so that it is still a TimeoutError after passing through C++."""


class Replaced(Exception):
    """The sender has started again."""


def as_bytes(tensor: tvm_ffi.Tensor) -> memoryview:
    return np.from_dlpack(tensor).data


@dataclasses.dataclass(frozen=True)
class Record:
    """Text fields and tensors, in the checked container of snapshots."""

    fields: Mapping[str, object]
    tensors: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    name: str = "a stored entry"

    def pack(self) -> memoryview:
        fields = {field: str(value) for field, value in self.fields.items()}
        return as_bytes(_native.pack_record(fields, dict(self.tensors)))

    @classmethod
    def unpack(cls, data: bytes, name: str) -> Record:
        fields, tensors = _native.unpack_record(from_bytes(data), name)
        return cls(
            {str(field): str(value) for field, value in fields.items()},
            {str(key): tensor for key, tensor in tensors.items()},
            name,
        )

    def text(self, field: str) -> str:
        if field not in self.fields:
            raise SnapshotError(f"{self.name} is damaged or of another kind: it has no {field}")
        return str(self.fields[field])

    def number(self, field: str) -> int:
        text = self.text(field)
        if not (text.isascii() and text.isdigit() and len(text) < 19):
            raise SnapshotError(f"{self.name} is damaged: its {field} is {text[:40]!r}")
        return int(text)

    def tensor(self, name: str) -> Array:
        if name not in self.tensors:
            raise SnapshotError(f"{self.name} is damaged or of another kind: it has no {name}")
        return self.tensors[name]


@dataclasses.dataclass(frozen=True)
class Channel:
    """The place in a store where one key's transfers go. `label` names it in errors."""

    store: Store
    name: str
    label: str

    def head(self) -> Record | None:
        data = self.store.get(self.name)
        return None if data is None else Record.unpack(data, f"the stored {self.label}")

    def current(self) -> Attempt | None:
        """The attempt that the head names. A damaged head names none, and can be replaced."""
        with contextlib.suppress(SnapshotError):
            if head := self.head():
                return Attempt(self, head.text("attempt"))
        return None

    def cancel(self) -> bool:
        attempt = self.current()
        return attempt is not None and attempt.revoke()


@dataclasses.dataclass(frozen=True)
class Attempt:
    channel: Channel
    id: str

    def key(self, entry: object) -> str:
        return f"{self.channel.name}/{self.id}/{entry}"

    def stands(self) -> bool:
        return self.channel.store.exists(self.key("ticket"))

    def take(self) -> bool:
        return self.channel.store.take(self.key("ticket")) is not None

    def revoke(self) -> bool:
        """Tells whether this call was the one that ended the attempt."""
        ended = self.take()
        self.tidy()
        return ended

    def tidy(self, parts: int = 0) -> None:
        """Deletes an ended attempt, with at least that many `parts`. What it misses expires."""
        store, name = self.channel.store, self.channel.name
        with contextlib.suppress(StoreError, MemoryError):
            if self.channel.current() == self and (data := store.take(name)) is not None:
                self._put_back_if_newer(data)
            store.delete(self.key("end"))
            for number in itertools.count():
                if not store.delete(self.key(number)) and number >= parts:
                    break

    def _put_back_if_newer(self, data: bytes) -> None:
        with contextlib.suppress(SnapshotError):
            head = Record.unpack(data, self.channel.label)
            if head.text("attempt") != self.id:
                self.channel.store.put(self.channel.name, data, ttl=_time_left(head), replace=False)


def _time_left(head: Record) -> float:
    """The expiry is by the sender's clock, so the result is limited to the whole time to live."""
    left = head.number("expires_ms") / 1000 - time.time()
    return max(0.001, min(left, head.number("ttl_ms") / 1000))


class Upload:
    """The sender's side of one attempt, which replaces any earlier one."""

    def __init__(self, channel: Channel, head: Record, ttl: float) -> None:
        self._attempt, self._store = Attempt(channel, secrets.token_hex(16)), channel.store
        self._deadline, self._count = time.monotonic() + ttl, 0
        times = {"ttl_ms": round(ttl * 1000), "expires_ms": round((time.time() + ttl) * 1000)}
        data = Record({**head.fields, "attempt": self._attempt.id, **times}, head.tensors).pack()
        earlier = channel.current()
        with self.cancelled_on_error():
            self._put(self._attempt.key("ticket"), b"1")
            self._put(channel.name, data)
            if earlier is not None:  # last, so that its receiver finds the new head
                earlier.revoke()

    def _put(self, key: str, data: bytes | memoryview) -> None:
        self._store.put(key, data, ttl=max(0.001, self._deadline - time.monotonic()))

    def _check(self) -> None:
        if not self._attempt.stands():
            label = self._attempt.channel.label
            raise HandOffError(f"sending {label} stopped: it was cancelled, replaced or expired")

    def add(self, part: memoryview) -> None:
        for offset in range(0, len(part) + 1, ENTRY_BYTES):
            self._check()
            self._count += 1
            self._put(self._attempt.key(self._count - 1), part[offset : offset + ENTRY_BYTES])

    def finish(self, tensors: Mapping[str, Array]) -> None:
        data = Record({"content": "hand-off end", "parts": self._count}, tensors).pack()
        self._check()
        self._put(self._attempt.key("end"), data)
        if not self._attempt.stands():  # consumed already, or cancelled at the last moment
            self._attempt.tidy(self._count)

    def cancel(self) -> None:
        with contextlib.suppress(StoreError):
            self._attempt.take()
            self._attempt.tidy(self._count)

    @contextlib.contextmanager
    def cancelled_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.cancel()
            raise


class PollDeadline:
    """Sleeps between looks at the store, until the time is up."""

    def __init__(self, timeout: float) -> None:
        if not (hasattr(timeout, "__float__") and timeout >= 0):
            raise ValueError(f"timeout must be 0 or more seconds, but is {timeout!r}")
        self._timeout, self._deadline = timeout, time.monotonic() + timeout
        self._nap = _FIRST_NAP

    def is_over(self) -> bool:
        return time.monotonic() >= self._deadline

    def wait(self, problem: str, advice: str, longest: float = _LONGEST_NAP) -> None:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise HandOffTimeoutError(f"{problem} within {self._timeout:g} s; {advice}")
        self._nap = min(self._nap, max(_FIRST_NAP, longest))
        time.sleep(min(self._nap, left))
        self._nap *= 2


class Download:
    """The receiver's side of one attempt. Making it waits for a sender."""

    def __init__(self, channel: Channel, deadline: PollDeadline) -> None:
        self._store, self._deadline, self._count = channel.store, deadline, 0
        self._end: Record | None = None
        self.missing: float | None = None  # the share of the parts to come, if the reader can tell
        while True:
            if head := channel.head():
                self.head, self._attempt = head, Attempt(channel, head.text("attempt"))
                if self._attempt.stands():
                    return
            deadline.wait(
                f"{channel.label} did not arrive in {channel.store}",
                "it was not sent, has expired, or another receiver has taken it",
            )

    def parts(self) -> Iterator[bytes]:
        """Each part as it arrives. Afterwards `end` is there."""
        pieces = []
        while (entry := self._next_entry()) is not None:
            pieces.append(entry)
            if len(entry) != ENTRY_BYTES:
                yield b"".join(pieces)
                pieces = []

    @property
    def end(self) -> Record:
        assert self._end is not None
        return self._end

    def _next_entry(self) -> bytes | None:
        label, misses = self._attempt.channel.label, 0
        while self._end is None or self._count < self._end.number("parts"):
            if (entry := self._store.get(self._attempt.key(self._count))) is not None:
                self._count += 1
                return entry
            misses += 1
            # Gaps between layers are usual, and a store's calls slow the sender, so check rarely.
            doubtful = misses % 4 == 0 or self._end is not None or self._deadline.is_over()
            if doubtful and not self._attempt.stands():
                raise self._gone()
            if self._end is not None:
                raise HandOffError(f"the store has lost part {self._count} of {label}; send again")
            may_have_ended = doubtful or not self.missing
            if may_have_ended and (data := self._store.get(self._attempt.key("end"))) is not None:
                self._end = Record.unpack(data, self.head.name)
            else:
                self._deadline.wait(
                    f"only {self._count} parts of {label} arrived",
                    "its sender is slow or gone, so pull again or have it sent again",
                    self._longest_nap(misses),
                )
        return None

    def _longest_nap(self, misses: int) -> float:
        if self.missing is None:
            return _LONGEST_NAP
        # Naps grow even if little is missing, since the end may wait for a long `send` block.
        return max(self.missing * _NAP_WITH_ALL_MISSING, min(misses * _FIRST_NAP, _LONGEST_NAP))

    def _gone(self) -> Exception:
        channel = self._attempt.channel
        if channel.current() not in (None, self._attempt):
            return Replaced()
        return HandOffError(f"{channel.label} was cancelled, expired or went to another receiver")

    @contextlib.contextmanager
    def consuming(self) -> Iterator[None]:
        """Of all receivers, one gets to run the block. If it fails, the request is there again."""
        if not self._attempt.take():
            raise self._gone()
        try:
            yield
        except BaseException:
            with contextlib.suppress(StoreError):
                self._store.put(self._attempt.key("ticket"), b"1", ttl=_time_left(self.head))
            raise

    def tidy(self) -> None:
        self._attempt.tidy(self._count)
