"""The kernels for `x @ weights.T`, each of which serves any number of rows and any width."""

from __future__ import annotations

from typing import Any

from tvm import tirx
from tvm.script.ir_builder import tirx as tir

from .dots import multiply_rows
from .machine import Machine
from .matrices import PANEL, Dense, FourBit, Panels, Result
from .operands import InPlace, Repacked
from .tiles import Tiling, largest_tile, multiply_tiles
from .tir_builder import Variable, built, kernel, loop, opaque, when

# Up to this many rows, repacking the weights costs more than it saves.
_FEW_ROWS = {Dense: 16, FourBit: 24}
_PANEL_RUN = 48  # rows that stay in the L2 cache while the panels stream past


def product(
    machine: Machine,
    depth: int,
    x_dtype: str,
    layout: type[Dense | FourBit],
    weight_dtype: str,
    out_dtype: str,
) -> Any:
    """The kernel `(x, *weights, out)` for weights that lie row by row."""
    n, width, few = tirx.Var("n", "int64"), tirx.Var("width", "int64"), _FEW_ROWS[layout]
    # Integers stand in only for numbers that have 16 bits anyway. Tiles round the weights too, so
    # they do that only for a result that is rounded to 16 bits.
    integer_dots = machine.multiply_pairs is not None and x_dtype != "float32"
    integer_tiles = integer_dots and "float32" not in (weight_dtype, out_dtype)
    with kernel() as builder:
        x, weights = Dense(n, depth, x_dtype, "x"), layout(width, depth, weight_dtype)
        result = Result(n, width, out_dtype, None)

        # The rows for dot products: all of a few, or those of many that tiles rounded coarsely.
        listed, count = tir.alloc_buffer((n + 1,), "int32"), Variable(tir.int32(0))

        def add_to_list(row: Any) -> None:
            tir.buffer_store(listed, tir.Cast("int32", row), [count.get()])
            count.add(1)

        with tir.If(opaque(n) <= few):
            with tir.Then(), loop(n) as row:
                add_to_list(row)
            with tir.Else():
                operands = Repacked(machine, x, weights, integer_tiles)
                multiply_tiles(machine, operands, result)
                if integer_tiles:
                    with loop(n) as row:
                        coarse = Variable(tir.int32(0))
                        with loop(operands.blocks) as block:
                            coarse.add(operands.coarse[block, row])
                        with when(coarse.get() > 0):
                            add_to_list(row)

        total = tir.bind(tir.Cast("int64", count.get()))
        with loop(tir.ceildiv(total, few)) as turn:
            multiply_rows(
                machine,
                x,
                weights,
                result,
                rows=lambda slot: tir.Cast("int64", listed[turn * few + slot]),
                count=tir.bind(tir.min(total - turn * few, few)),
                most_rows=few,
                integers=integer_dots,
            )
    return built(builder)


def panel_product(
    machine: Machine, depth: int, width: int, out_dtype: str, residual: float | None
) -> Any:
    """The kernel `(x, weights, [residual,] out)` for float32 rows and float16 `Panels`.

    `residual` is the share of that argument to add. A row's result does not depend on its batch.
    """
    n = tirx.Var("n", "int64")
    columns = max(largest_tile(machine)[1], PANEL)
    height = min(6, machine.registers * 3 // 4 * machine.lanes // columns)
    with kernel() as builder:
        x, weights = Dense(n, depth, "float32", "x"), Panels(width, depth, "float16")
        result = Result(n, width, out_dtype, residual)

        def multiply(height: int, columns: int) -> None:
            tiling = Tiling(tuple(range(1, height + 1)), columns, _PANEL_RUN)
            multiply_tiles(machine, InPlace(machine, x, weights, tiling), result)

        # With one panel and a row or two, a core would wait for memory and for its last sum.
        with tir.If(opaque(n) <= 2):
            with tir.Then():
                multiply(2, 2 * columns)
            with tir.Else():
                multiply(height, columns)
    return built(builder)
