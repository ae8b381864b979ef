"""The bundled model's CPU kernels. The products, norms and gates are those of `kvffi.transform`.

Activations are float32 rows. A weight matrix ``[n, k]`` is float16, packed into panels
``[ceil(n / 16), k, 16]``, so that a product reads it once, front to back. Every output sums over
``k`` in the same order whatever the number of rows, so a token's result does not depend on its
batch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import tvm
from tvm import tirx
from tvm.script.ir_builder import tirx as tir

from ...transform.machine import SSE, machine_of
from ...transform.matrices import PANEL, ceildiv
from ...transform.products import panel_product
from ...transform.row_kernels import for_rows, rms_norm, swiglu
from ...transform.tir_builder import argument, built, kernel, loop

__all__ = ["PANEL", "rms_norm", "swiglu"]

Value = Callable[[Any, Any], Any]
Fill = Callable[..., None]
"""A device's `fill`. The kernels that only move rows take it, and so serve a GPU too."""


class Source(NamedTuple):
    """Which row to read for each row of a result. It must be below `size`."""

    name: str
    row_for: Callable[[Any], Any]
    size: Any


def panels(rows: int) -> int:
    """The number of panels that hold a matrix of this many rows."""
    return ceildiv(rows, PANEL)


def matmul(depth: int, width: int, dtype: str, residual_share: float | None) -> Any:
    """``out[n, width] = x[n, depth] @ weight.T`` as `dtype`, for the current target.

    With a `residual_share`, it adds that share of a third argument.
    """
    machine = machine_of(tvm.target.Target.current()) or SSE  # whose code is portable
    return panel_product(machine, depth, width, dtype, residual_share)


def fill(rows: Any, width: int, value: Value, source: Source | None = None) -> None:
    """Declares the result, and stores ``value(row, column)``. A `source` says which row to read."""
    out = argument("out", (rows, width))

    def store(row: Any, at: Any) -> None:
        with loop(width) as j:
            tir.buffer_store(out, tir.Cast("float32", value(at, j)), [row, j])

    if source is None:
        return for_rows(rows, lambda row: store(row, row))
    with loop(rows) as row:  # on one thread, since it may raise
        at = tir.bind(tir.Cast("int64", source.row_for(row)))
        inside = tirx.all(at >= 0, at < source.size)
        with tir.Assert(inside, f"{source.name} is out of range", "ValueError"):
            tir.evaluate(0)
        store(row, at)


def widen(fill: Fill, width: int) -> Any:
    """float16 rows as float32."""
    n = tirx.Var("n", "int64")
    with kernel() as builder:
        x = argument("x", (n, width), "float16")
        fill(n, width, lambda i, j: x[i, j])
    return built(builder)


def embed(fill: Fill, vocab: int, width: int) -> Any:
    """Rows of a packed matrix, so that tied embeddings are stored once."""
    n = tirx.Var("n", "int64")
    with kernel() as builder:
        ids = argument("ids", (n,), "int32")
        table = argument("table", (panels(vocab), width, PANEL), "float16")
        token = Source("a token id", lambda i: ids[i], vocab)
        fill(n, width, lambda i, j: table[i // PANEL, j, i % PANEL], token)
    return built(builder)


def take_rows(fill: Fill, width: int) -> Any:
    """``out[i] = x[positions[i]]``."""
    n, count = tirx.Var("n", "int64"), tirx.Var("count", "int64")
    with kernel() as builder:
        x, positions = argument("x", (n, width)), argument("positions", (count,), "int32")
        position = Source("a logit position", lambda i: positions[i], n)
        fill(count, width, lambda i, j: x[i, j], position)
    return built(builder)


def last_row(fill: Fill, width: int) -> Any:
    """``out = x[-1:]``."""
    n = tirx.Var("n", "int64")
    with kernel() as builder:
        x = argument("x", (n, width))
        fill(1, width, lambda i, j: x[i, j], Source("the last of no tokens", lambda _: n - 1, n))
    return built(builder)
