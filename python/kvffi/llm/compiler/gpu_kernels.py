"""The kernels of kernels.py for CUDA, over the same weights. They are plain, and not tuned.

A kernel on a GPU cannot raise, so an index that is out of range gives NaN.
"""

from __future__ import annotations

from typing import Any

from tvm import tirx
from tvm.script.ir_builder import tirx as tir

from ...transform.matrices import ceildiv
from ...transform.tir_builder import argument, built, kernel, loop, when
from .kernels import PANEL, Source, Value, panels

_THREADS = 128
_SLICES = _THREADS // PANEL  # of a product's depth, which a block's threads share
_ROWS = 4  # that a block multiplies with its panel


def _over(axis: str, count: Any) -> Any:
    return loop(count, lambda start, stop: tir.thread_binding(start, stop, axis))


def _sync() -> None:
    tir.evaluate(tir.tvm_storage_sync("shared"))


def matmul(depth: int, width: int, dtype: str, residual_share: float | None) -> Any:
    """A block takes one panel and a few rows."""
    n = tirx.Var("n", "int64")
    with kernel() as builder:
        x = argument("x", (n, depth))
        weight = argument("weight", (panels(width), depth, PANEL), "float16")
        residual = None if residual_share is None else argument("residual", (n, width))
        out = argument("out", (n, width), dtype)
        with (
            _over("blockIdx.x", panels(width)) as panel,
            _over("blockIdx.y", tir.ceildiv(n, _ROWS)) as block,
            _over("threadIdx.x", _THREADS) as thread,
        ):
            column, own = thread % PANEL, thread // PANEL
            sums = tir.alloc_buffer((_ROWS,), "float32", scope="local")
            slices = tir.alloc_buffer((_ROWS, _THREADS), "float32", scope="shared")
            for i in range(_ROWS):
                tir.buffer_store(sums, tir.float32(0), [i])
            with loop(ceildiv(depth, _SLICES)) as turn, when(turn * _SLICES + own < depth):
                k = turn * _SLICES + own
                entry = tir.bind(tir.Cast("float32", weight[panel, k, column]))
                for i in range(_ROWS):
                    row = tir.min(block * _ROWS + i, n - 1)
                    tir.buffer_store(sums, entry * x[row, k] + sums[i], [i])
            for i in range(_ROWS):
                tir.buffer_store(slices, sums[i], [i, thread])
            _sync()
            row, j = block * _ROWS + own, panel * PANEL + column
            with when(tirx.all(own < _ROWS, row < n, j < width)):
                value = sum(slices[own, i * PANEL + column] for i in range(_SLICES))
                if residual is not None:
                    value += residual[row, j] * residual_share
                tir.buffer_store(out, tir.Cast(dtype, value), [row, j])
    return built(builder)


def rms_norm(width: int, eps: float) -> Any:
    """A block takes one row."""
    n, turns = tirx.Var("n", "int64"), ceildiv(width, _THREADS)
    with kernel() as builder:
        x, weight = argument("x", (n, width)), argument("weight", (width,))
        out = argument("out", (n, width))
        with _over("blockIdx.x", n) as row, _over("threadIdx.x", _THREADS) as thread:
            total = tir.alloc_buffer((1,), "float32", scope="local")
            shares = tir.alloc_buffer((_THREADS,), "float32", scope="shared")
            tir.buffer_store(total, tir.float32(0), [0])
            with loop(turns) as turn, when((j := turn * _THREADS + thread) < width):
                tir.buffer_store(total, x[row, j] * x[row, j] + total[0], [0])
            tir.buffer_store(shares, total[0], [thread])
            _sync()
            tir.buffer_store(total, tir.float32(0), [0])
            with loop(_THREADS) as i:
                tir.buffer_store(total, total[0] + shares[i], [0])
            scale = tir.bind(tir.rsqrt(total[0] / width + eps))
            with loop(turns) as turn, when((j := turn * _THREADS + thread) < width):
                tir.buffer_store(out, x[row, j] * scale * weight[j], [row, j])
    return built(builder)


def fill(rows: Any, width: int, value: Value, source: Source | None = None) -> None:
    """Each thread stores one entry."""
    out = argument("out", (rows, width))
    with (
        _over("blockIdx.x", rows) as row,
        _over("blockIdx.y", ceildiv(width, _THREADS)) as block,
        _over("threadIdx.x", _THREADS) as thread,
        when((j := block * _THREADS + thread) < width),
    ):
        at = tir.Cast("int64", source.row_for(row)) if source else row
        entry = tir.Cast("float32", value(at, j))
        if source:
            entry = tir.if_then_else(tirx.all(at >= 0, at < source.size), entry, tir.float32("nan"))
        tir.buffer_store(out, entry, [row, j])


def swiglu(width: int) -> Any:
    """``out = silu(gate) * up``."""
    n = tirx.Var("n", "int64")
    with kernel() as builder:
        x = argument("x", (n, 2 * width))
        fill(n, width, lambda i, j: x[i, j] / (tir.exp(-x[i, j]) + 1.0) * x[i, width + j])
    return built(builder)
