"""CPU collectives, under the names that Disco looks up when no library has been initialised."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import tvm_ffi
from tvm_ffi import Tensor

from .._arrays import as_numpy
from .transport import Flat, Transport

_F = TypeVar("_F", bound=Callable[..., Any])
_REDUCTIONS = ("sum", "prod", "min", "max", "sum")  # by Disco's number; the last is the mean
_MEAN = 4

# By thread. Python forgets a `threading.local` whenever a worker's thread returns to C++.
transports: dict[int, Transport] = {}


def _here() -> Transport:
    transport = transports.get(threading.get_ident())
    if transport is None:
        raise RuntimeError("CPU collectives work only in a session of kvffi.disco.Session")
    return transport


def _collective(function: _F) -> _F:
    name = f"runtime.disco..{function.__name__}"
    if tvm_ffi.get_global_func(name, allow_missing=True) is None:
        tvm_ffi.register_global_func(name, function)
    return function


def _values(tensor: Tensor | None) -> Flat:
    if tensor is None:
        raise TypeError("a collective's root needs a tensor, but has None")
    array = as_numpy(tensor)
    if not array.flags.c_contiguous:
        raise ValueError("collectives need contiguous tensors")
    return array.reshape(-1)


def _bytes(tensor: Tensor | None) -> Flat:
    return _values(tensor).view(np.uint8)


def _rows(whole: Tensor | None, count: int, part: Flat) -> Flat:
    data = _bytes(whole)
    if len(data) != count * len(part):
        raise ValueError(f"expected a tensor of {count} x {len(part)} bytes, not {len(data)}")
    return data.reshape(count, len(part))


def _peer(transport: Transport, rank: int) -> int:
    if rank == transport.rank or not 0 <= rank < transport.size:
        raise ValueError(f"worker {transport.rank} of {transport.size} has no peer {rank}")
    return rank


@_collective
def allreduce(send: Tensor, kind: int, in_group: bool, recv: Tensor) -> None:
    """Combine the members' tensors. 16-bit floats are combined as float32."""
    transport, source, target = _here(), _values(send), _values(recv)
    if source.shape != target.shape or source.dtype != target.dtype:
        raise ValueError("allreduce needs two tensors of the same size and type")
    narrow = source.itemsize == 2 and source.dtype.kind not in "iu"
    values = source.astype(np.float32 if narrow else source.dtype)
    transport.all_reduce(values, _REDUCTIONS[kind], in_group)
    target[:] = values / len(transport.members(in_group)) if kind == _MEAN else values


@_collective
def allgather(send: Tensor, in_group: bool, recv: Tensor) -> None:
    """Give every member all members' tensors."""
    transport, part = _here(), _bytes(send)
    whole = _rows(recv, len(transport.members(in_group)), part)
    transport.all_gather(part.copy(), whole.reshape(-1), in_group)


@_collective
def broadcast_from_worker0(send: Tensor | None, in_group: bool, recv: Tensor) -> None:
    """Give every member the root's tensor."""
    transport, data = _here(), _bytes(recv)
    if transport.rank == transport.members(in_group)[0]:
        data[:] = _rows(send, 1, data)[0]
    transport.broadcast(data, in_group)


@_collective
def scatter_from_worker0(send: Tensor | None, in_group: bool, recv: Tensor) -> None:
    """Give each member its part of the root's tensor. `recv_from_worker0` can take it too."""
    transport, part = _here(), _bytes(recv)
    root, *others = transport.members(in_group)
    if transport.rank != root:
        transport.receive(part, root)
        return
    rows = _rows(send, len(others) + 1, part)
    for other, row in zip(others, rows[1:], strict=True):
        transport.send(row, other)
    part[:] = rows[0]


@_collective
def gather_to_worker0(send: Tensor, in_group: bool, recv: Tensor | None) -> None:
    """Give the root all members' tensors."""
    transport, part = _here(), _bytes(send)
    root, *others = transport.members(in_group)
    if transport.rank != root:
        transport.send(part, root)
        return
    rows = _rows(recv, len(others) + 1, part)
    rows[0] = part
    for other, row in zip(others, rows[1:], strict=True):
        transport.receive(row, other)


@_collective
def send_to_worker(buffer: Tensor, receiver: int) -> None:
    """Send a tensor to one worker."""
    _here().send(_bytes(buffer), _peer(_here(), receiver))


@_collective
def recv_from_worker(buffer: Tensor, sender: int) -> None:
    """Receive a tensor from one worker."""
    _here().receive(_bytes(buffer), _peer(_here(), sender))


@_collective
def recv_from_worker0(buffer: Tensor) -> None:
    """Receive a tensor from worker 0."""
    recv_from_worker(buffer, 0)


@_collective
def send_to_next_group(buffer: Tensor) -> None:
    """Send a tensor to the worker in the same place of the next stage."""
    send_to_worker(buffer, _here().rank + _here().group_size)


@_collective
def recv_from_prev_group(buffer: Tensor) -> None:
    """Receive a tensor from the worker in the same place of the previous stage."""
    recv_from_worker(buffer, _here().rank - _here().group_size)
