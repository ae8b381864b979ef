"""The receiver's state machine: which tokens of each layer have arrived."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TypeVar

import tvm_ffi

from .. import _native, _snapshot
from .._arrays import from_bytes
from .._native import SequenceRef
from .._sequences import check_named, describe, released_on_error
from ..cache import PagedKVCache
from ..errors import SnapshotError
from ._protocol import LAYER_START, SNAPSHOT, Channel, Download, PollDeadline, Record, Replaced
from ._tensors import need_prefix

Result = TypeVar("Result")

_NO_LIMIT = _native.constants()["kNoLimit"]
_LOG = logging.getLogger("kvffi.transfer")


def receive(channel: Channel, timeout: float, use: Callable[[Download], Result]) -> Result:
    """Waits for a sender and runs `use`; again, if that sender starts over."""
    deadline = PollDeadline(timeout)
    while True:
        try:
            return use(Download(channel, deadline))
        except Replaced:
            deadline.wait(f"{channel.label} did not arrive", "its sender keeps starting again")


def check_identity(cache: PagedKVCache, head: Record) -> None:
    check_named(cache)
    _native.check_fit(cache, head.tensor("identity"), head.name)


def fill(stream: tvm_ffi.Object, download: Download, start: int, end: int) -> Callable[[], None]:
    """Writes every part into the reserved tokens `[start, end)`.

    Returns a function that makes them usable. A window layer skips the tokens that it no longer
    needs, and a part may replace tokens if the sender has undone a step.
    """
    name, exact_length = download.head.name, _NO_LIMIT
    head, layers = download.head, range(_native.cache_of_stream(stream).config["num_layers"])
    fields = map(LAYER_START.format, layers)
    firsts = [head.number(field) if field in head.fields else start for field in fields]
    filled = list(firsts)  # up to which token
    download.missing = float(end > start)
    for data in download.parts():
        layer, first, stop, exact = _native.fill_part(stream, from_bytes(data), name)
        if layer == _snapshot.STATES:
            continue
        if first > filled[layer]:
            raise SnapshotError(
                f"{name} holds tokens {first} to {stop} of layer {layer}, but "
                f"{filled[layer]} to {end} are awaited"
            )
        filled[layer], exact_length = stop, min(exact_length, exact)
        download.missing = (end - sum(filled) / len(filled)) / max(1, end - start)
    for layer, tokens in enumerate(filled):
        if tokens != end:
            raise SnapshotError(
                f"the transfer ended without tokens {tokens} to {end} of layer {layer}"
            )
    if min(firsts) > start and "bidirectional" not in download.end.tensors:
        _LOG.warning(
            "the tokens of %s are not offered to other prompts, since its sender does not say "
            "whether it skipped an image; upgrade the sender",
            name,
        )
        exact_length = min(exact_length, start)
    told = {**head.tensors, **download.end.tensors}
    importance, ids, spans = map(told.get, ("importance", "tokens", "bidirectional"))
    return lambda: _native.finish_receiving(stream, exact_length, importance, firsts, ids, spans)


def receive_sequence(
    download: Download, cache: PagedKVCache, prefix: SequenceRef | None
) -> tvm_ffi.Object:
    head = download.head
    check_identity(cache, head)
    start, end = head.number("start"), head.number("length")
    facts = describe(cache, prefix) if start and prefix is not None else None
    need_prefix(head, "tokens", facts.length if facts and not facts.dropped else 0)
    held = _native.hold(cache, prefix if start else None, start)
    with released_on_error(held):
        if head.text("content") == SNAPSHOT:
            for part in download.parts():
                _snapshot.append(cache, held, part, name=head.name)
        else:
            # With no callback, no thread that removes the sequence needs Python's lock.
            stream = _native.open_receiver(cache, held, None, end - start, False)
            finish = fill(stream, download, start, end)
            finish()
    return held
