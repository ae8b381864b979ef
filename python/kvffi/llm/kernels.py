"""The bundled model's CPU kernels, written in TIR with their schedule.

Activations are float32 rows. A weight matrix ``[n, k]`` is float16, packed into panels
``[ceil(n / 16), k, 16]``, so that a product reads it once, front to back. Every output sums over
``k`` in the same order whatever the number of rows, so a token's result does not depend on its
batch.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, Literal

from tvm import tirx
from tvm.script.ir_builder import tirx as tir

from .tir_builder import argument, built, kernel, lanes_from, loop, when

PANEL = 16
_TILE_ROWS = 6  # 6 x 16 sums fill 12 of AVX2's 16 registers
_BLOCK_ROWS = 48  # rows that stay in L2 while the panels stream past
_FEW_ROWS = 2
_STREAMS = 2  # panels that so few rows read side by side
_UNROLL = 4  # steps of k in one turn of the inner loop: two cache lines of weights
_PREFETCH = 2048  # bytes ahead, so that arithmetic on several rows overlaps the reading

Epilogue = Literal["float16", "float32", "residual"]


def panels(rows: int) -> int:
    """The number of panels that hold a matrix of this many rows."""
    return -(-rows // PANEL)


def _multiply_tile(x: Any, weight: Any, tile: Any, panels: list[Any], rows: list[Any]) -> None:
    """A row of ``tile`` for each panel and each row of ``x``, with the sums in registers."""
    depth, size = int(x.shape[1]), len(panels) * len(rows)
    unroll = _UNROLL if depth % _UNROLL == 0 else 1
    vector = f"float32x{PANEL}"
    sums = tir.alloc_buffer((size,), vector)
    for i in range(size):
        tir.buffer_store(sums, tir.Broadcast(tir.float32(0), PANEL), [i])
    with loop(depth // unroll) as turn:
        for step, (p, panel) in itertools.product(range(unroll), enumerate(panels)):
            k = turn * unroll + step
            if step % 2 == 0:
                here = tir.address_of(weight[panel, k, 0])
                ahead = tir.handle_add_byte_offset(here, _PREFETCH // len(panels))
                tir.evaluate(tir.call_llvm_intrin("void", "llvm.prefetch", ahead, 0, 3, 1))
            weights = tir.bind(tir.Cast(vector, weight[panel, k, lanes_from(0, PANEL)]))
            for i, row in enumerate(rows, p * len(rows)):
                tir.buffer_store(sums, weights * tir.Broadcast(x[row, k], PANEL) + sums[i], [i])
    for i in range(size):
        tir.buffer_store(tile, sums[i], [i, lanes_from(0, PANEL)])


def matmul(depth: int, width: int, epilogue: Epilogue, residual_share: float = 1.0) -> Any:
    """``out[n, width] = x[n, depth] @ weight.T``, finished in one of three ways.

    ``"float16"`` and ``"float32"`` store the product. ``"residual"`` adds ``residual_share`` of a
    third argument. Anything heavier would push the sums out of their registers.
    """
    count = panels(width)
    streams = math.gcd(count, _STREAMS)
    dtype = "float16" if epilogue == "float16" else "float32"
    n = tirx.Var("n", "int64")
    with kernel() as builder:
        x = argument("x", (n, depth))
        weight = argument("weight", (count, depth, PANEL), "float16")
        residual = argument("residual", (n, width)) if epilogue == "residual" else None
        out = argument("out", (n, width), dtype)

        def finish(tile: Any, i: Any, row: Any, panel: Any) -> None:
            start, whole = panel * PANEL, width % PANEL == 0
            columns = PANEL if whole else tir.min(width - start, PANEL)
            with loop(columns, tir.vectorized if whole else tir.serial) as j:
                value = tile[i, j]
                if residual is not None:
                    value += residual[row, start + j] * residual_share
                tir.buffer_store(out, tir.Cast(dtype, value), [row, start + j])

        def few_rows(task: Any) -> None:
            # With one stream of weights, a core waits for memory and for its last sum.
            tile = tir.alloc_buffer((_TILE_ROWS, PANEL), "float32")
            chosen = [task + i * (count // streams) for i in range(streams)]
            for exactly in range(1, _FEW_ROWS + 1):
                with when(n == exactly):
                    _multiply_tile(x, weight, tile, chosen, list(range(exactly)))
            for i, panel in enumerate(chosen):
                with loop(n) as row:
                    finish(tile, i * n + row, row, panel)

        def many_rows(task: Any) -> None:
            panel, block = tir.bind(task % count), tir.bind(task // count * _BLOCK_ROWS)
            tile = tir.alloc_buffer((_TILE_ROWS, PANEL), "float32")
            with loop(tir.ceildiv(tir.min(n - block, _BLOCK_ROWS), _TILE_ROWS)) as index:
                first = tir.bind(block + index * _TILE_ROWS)
                rows = tir.bind(tir.min(n - first, _TILE_ROWS))
                for exactly in range(1, _TILE_ROWS + 1):
                    with when(rows == exactly):
                        _multiply_tile(
                            x, weight, tile, [panel], [first + i for i in range(exactly)]
                        )
                with loop(rows) as i:
                    finish(tile, i, first + i, panel)

        with tir.If(n <= _FEW_ROWS):
            with tir.Then(), loop(count // streams, tir.parallel) as task:
                few_rows(task)
            with tir.Else(), loop(tir.ceildiv(n, _BLOCK_ROWS) * count, tir.parallel) as task:
                many_rows(task)
    return built(builder)


def _for_rows(n: Any, body: Any) -> None:
    """Run ``body`` on each row, on several threads only when that repays waking them."""
    with tir.If(n < 16):
        with tir.Then(), loop(n) as row:
            body(row)
        with tir.Else(), loop(n, tir.parallel) as row:
            body(row)


def rms_norm(width: int, eps: float) -> Any:
    """``out = x / sqrt(mean(x * x) + eps) * weight``."""
    lanes = PANEL if width % PANEL == 0 else 1
    n = tirx.Var("n", "int64")
    with kernel() as builder:
        x, weight = argument("x", (n, width)), argument("weight", (width,))
        out = argument("out", (n, width))

        def normalize(row: Any) -> None:
            squares = tir.alloc_buffer((lanes,), "float32")
            every = lanes_from(0, lanes)
            for lane in range(lanes):
                tir.buffer_store(squares, tir.float32(0), [lane])
            with loop(width // lanes) as j:
                value = x[row, lanes_from(j * lanes, lanes)]
                tir.buffer_store(squares, value * value + squares[every], [every])
            total = sum(squares[lane] for lane in range(lanes))
            scale = tir.bind(tir.rsqrt(total / width + eps))
            with loop(width) as j:
                tir.buffer_store(out, x[row, j] * scale * weight[j], [row, j])

        _for_rows(n, normalize)
    return built(builder)


def _silu(x: Any) -> Any:
    """``x / (1 + exp(-x))``, in a form that LLVM can vectorize, unlike a call of ``exp``."""
    power = tir.bind(tir.max(tir.min(x * -1.4426950408889634, 126.0), -126.0))
    whole = tir.bind(tir.floor(power + 0.5))
    rest = tir.bind((power - whole) * 0.6931471805599453)
    series: Any = 1.0
    for n in range(7, 0, -1):
        series = series * (rest * (1 / n)) + 1.0
    exponent = (tir.Cast("int32", whole) + 127) * (1 << 23)
    return x / (series * tir.reinterpret("float32", exponent) + 1.0)


def swiglu(width: int) -> Any:
    """``out = silu(gate) * up``, for rows that hold the gate and then the up projection."""
    n = tirx.Var("n", "int64")
    with kernel() as builder:
        x, out = argument("x", (n, 2 * width)), argument("out", (n, width))

        def gate(row: Any) -> None:
            with loop(width) as j:
                tir.buffer_store(out, _silu(x[row, j]) * x[row, width + j], [row, j])

        _for_rows(n, gate)
    return built(builder)


def widen(width: int) -> Any:
    """float16 rows as float32."""
    n = tirx.Var("n", "int64")
    with kernel() as builder:
        x, out = argument("x", (n, width), "float16"), argument("out", (n, width))

        def convert(row: Any) -> None:
            with loop(width) as j:
                tir.buffer_store(out, tir.Cast("float32", x[row, j]), [row, j])

        _for_rows(n, convert)
    return built(builder)


def _checked(index: Any, size: Any, what: str) -> Any:
    index = tir.bind(tir.Cast("int64", index))
    with tir.Assert(tirx.all(index >= 0, index < size), f"{what} is out of range", "ValueError"):
        tir.evaluate(0)
    return index


def embed(vocab: int, width: int) -> Any:
    """Rows of a packed matrix, so that tied embeddings are stored once."""
    n = tirx.Var("n", "int64")
    with kernel() as builder:
        ids = argument("ids", (n,), "int32")
        table = argument("table", (panels(vocab), width, PANEL), "float16")
        out = argument("out", (n, width))
        with loop(n) as row:
            token = _checked(ids[row], vocab, "a token id")
            with loop(width) as j:
                value = table[token // PANEL, j, token % PANEL]
                tir.buffer_store(out, tir.Cast("float32", value), [row, j])
    return built(builder)


def take_rows(width: int) -> Any:
    """``out[i] = x[positions[i]]``."""
    n, count = tirx.Var("n", "int64"), tirx.Var("count", "int64")
    with kernel() as builder:
        x, positions = argument("x", (n, width)), argument("positions", (count,), "int32")
        out = argument("out", (count, width))
        with loop(count) as row:
            source = _checked(positions[row], n, "a logit position")
            with loop(width) as j:
                tir.buffer_store(out, x[source, j], [row, j])
    return built(builder)


def last_row(width: int) -> Any:
    """``out = x[-1:]``."""
    n = tirx.Var("n", "int64")
    with kernel() as builder:
        x, out = argument("x", (n, width)), argument("out", (1, width))
        last = _checked(n - 1, n, "the last of no tokens")
        with loop(width) as j:
            tir.buffer_store(out, x[last, j], [0, j])
    return built(builder)
