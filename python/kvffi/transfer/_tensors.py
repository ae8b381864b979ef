"""Hands off plain tensors, and the extras that travel with any entry."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import tvm_ffi

from .. import _native, _streams
from .._arrays import Array, readable
from .._numbers import integer
from ._protocol import BYTES, Channel, Download, Record, Upload

_EXTRA = "extra/"
_CPU = tvm_ffi.device("cpu")


def extra_tensors(extras: Mapping[str, Array] | None) -> dict[str, Array]:
    return {_EXTRA + name: readable(name, array) for name, array in (extras or {}).items()}


def check_extras(extras: Mapping[str, Array] | None) -> None:
    """Before an upload begins, since that replaces what the store has."""
    Record({}, extra_tensors(extras)).pack()


def _join(ranges: list[tuple[Array, int, int | None]], device: tvm_ffi.Device) -> Array:
    """Bytes `[start, end)` of each tensor, one after another."""
    source = _streams.device_of(ranges[0][0])
    with _streams.on_current_stream(device), _streams.on_current_stream(source):
        return _native.join_ranges(ranges, device)


def _bytes_of(tensor: Array, start: int, end: int | None) -> Array:
    return _join([(readable("each tensor", tensor), start, end)], _CPU)


def _part_of(tensor: Array, start: int) -> memoryview:
    return Record({"content": "bytes"}, {"bytes": _bytes_of(tensor, start, None)}).pack()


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
    upload = Upload(channel, Record({"content": BYTES, "start": start}), ttl)
    with upload.cancelled_on_error():
        with ThreadPoolExecutor(1, "kvffi-send") as pool:
            storing = pool.submit(lambda: None)
            for tensor in itertools.chain(at_hand, later):
                part = _part_of(tensor, start)
                storing.result()
                storing = pool.submit(upload.add, part)
        storing.result()
        upload.finish(extra_tensors(extras))


def extras_of(download: Download) -> dict[str, tvm_ffi.Tensor]:
    tensors = download.end.tensors.items()
    return {
        name.removeprefix(_EXTRA): tensor for name, tensor in tensors if name.startswith(_EXTRA)
    }


def need_prefix(head: Record, unit: str, available: int) -> None:
    if available < (start := head.number("start")):
        raise ValueError(
            f"{head.name} leaves out its first {start} {unit}, but the prefix has {available}; "
            "pass a prefix= that has them"
        )


def receive_tensors(
    download: Download, prefix: list[tvm_ffi.Tensor], device: tvm_ffi.Device
) -> list[tvm_ffi.Tensor]:
    head, tensors = download.head, []
    start = head.number("start")
    for number, part in enumerate(download.parts()):
        tensor = Record.unpack(part, head.name).tensor("bytes")
        if start > 0:
            need_prefix(head, "bytes", prefix[number].shape[0] if number < len(prefix) else 0)
            tensor = _join([(prefix[number], 0, start), (tensor, 0, None)], device)
        elif tensor.device != device:
            tensor = _join([(tensor, 0, None)], device)
        tensors.append(tensor)
    return tensors
