"""Shorthands for writing kernels in TIR."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import s_tir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as tir


@contextmanager
def kernel() -> Iterator[Any]:
    """The builder of a function that is scheduled as it is written."""
    with IRBuilder() as builder, tir.prim_func(is_private=True, s_tir=True):
        tir.func_attr({"tirx.is_scheduled": True, "tirx.noalias": True})
        yield builder


def built(builder: Any) -> Any:
    """The kernel inside the root block that Relax's passes expect."""
    function = builder.get()
    home = s_tir if hasattr(s_tir, "SBlock") else tirx  # blocks moved in TVM 0.27
    root = home.SBlock([], [], [], "root", function.body)
    return function.with_body(home.SBlockRealize([], True, root))


@contextmanager
def when(condition: Any) -> Iterator[None]:
    """An ``if`` with no ``else``."""
    with tir.If(condition), tir.Then():
        yield


def argument(name: str, shape: tuple[Any, ...], dtype: str = "float32") -> Any:
    """The next argument, a tensor."""
    return tir.match_buffer(tir.arg(name, tir.handle()), shape, dtype)


def lanes_from(start: Any, count: int) -> Any:
    """An index for `count` elements as one vector."""
    start = tir.int64(start) if isinstance(start, int) else start
    return tirx.Ramp(start, tir.int64(1), count) if count > 1 else start


def loop(count: Any, kind: Any = tir.serial) -> Any:
    """A 64-bit loop from 0."""
    return kind(tir.int64(0), tir.int64(count) if isinstance(count, int) else count)
