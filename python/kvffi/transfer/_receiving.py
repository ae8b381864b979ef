"""Turns the parts of a download into a sequence, or tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tvm_ffi

from .._arrays import from_bytes
from ..cache import PagedKVCache
from ._protocol import Channel, Download, Patience, Record, Replaced
from ._sending import EXTRA, SequenceRef, call, check_named

Result = TypeVar("Result")


def receive(channel: Channel, timeout: float, use: Callable[[Download], Result]) -> Result:
    """Waits for a sender and runs `use`; again, if that sender starts over."""
    patience = Patience(timeout)
    while True:
        try:
            return use(Download(channel, patience))
        except Replaced:
            patience.wait(f"{channel.label} did not arrive", "its sender keeps starting again")


@contextlib.contextmanager
def emptied_on_error(content: object) -> Iterator[None]:
    """A traceback keeps variables alive, and must not keep a held sequence's pages."""
    try:
        yield
    except BaseException:
        if not isinstance(content, list):
            call("empty", content)
        raise


def extras_of(download: Download) -> dict[str, tvm_ffi.Tensor]:
    tensors = download.end.tensors.items()
    return {name.removeprefix(EXTRA): tensor for name, tensor in tensors if name.startswith(EXTRA)}


def _need_prefix(head: Record, unit: str, available: int) -> None:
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
            _need_prefix(head, "bytes", prefix[number].shape[0] if number < len(prefix) else 0)
            tensor = call("join", [(prefix[number], 0, start), (tensor, 0, None)], device)
        elif tensor.device != device:
            tensor = call("join", [(tensor, 0, None)], device)
        tensors.append(tensor)
    return tensors


def check_identity(cache: PagedKVCache, head: Record) -> None:
    check_named(cache)
    call("check_identity", cache, head.tensor("identity"), head.name)


def fill(cache: PagedKVCache, inbox: Any, download: Download) -> None:
    """Writes every part into the reserved tokens, which stay unusable until `finish_fill`."""
    call("restart", cache, inbox)
    for part in download.parts():
        call("add_part", cache, inbox, from_bytes(part), download.head.name)
    call("check_complete", cache, inbox)


def finish_fill(cache: PagedKVCache, sequence: SequenceRef, inbox: Any, end: Record) -> None:
    call("finish_inbox", cache, inbox)
    if "importance" in end.tensors and not call("describe", cache, sequence)["dropped"]:
        call("set_importance", cache, sequence, end.tensors["importance"])


def receive_sequence(
    download: Download, cache: PagedKVCache, prefix: SequenceRef | None
) -> SequenceRef:
    head = download.head
    check_identity(cache, head)
    start = head.number("start")
    facts = call("describe", cache, prefix) if start and prefix is not None else None
    _need_prefix(head, "tokens", facts["length"] if facts and not facts["dropped"] else 0)
    held = call("hold", cache, prefix if start else None, start)
    with emptied_on_error(held):
        if head.text("content") == "hand-off of a snapshot":
            for part in download.parts():
                call("decode_whole", cache, held, from_bytes(part), head.name)
        else:
            inbox = call("open_inbox", cache, held, head.number("length") - start, 0)
            fill(cache, inbox, download)
            finish_fill(cache, held, inbox, download.end)
    return held
