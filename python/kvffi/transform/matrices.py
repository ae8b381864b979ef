"""The arguments of a product: how each kind of matrix is declared, read and written.

A matrix has a row for each token or each output, and its rows run along the *depth*, which is the
dimension that a product sums over.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm
from tvm import tirx
from tvm.script.ir_builder import tirx as tir

from .tir_builder import argument, lanes_from, loop, prefetch, when
from .vectors import cast, padded, shuffle, splat

GROUP = 32  # rows are read in groups of this many numbers, and 4-bit codes share a scale in them
CODES = 8  # 4-bit codes in a word, the first in its lowest bits
ZERO = 7  # the code that stands for 0
PANEL = 16  # rows that `Panels` interleaves
CACHE_LINE = 64


def ceildiv(a: int, b: int) -> int:
    return -(-a // b)


def size_of(dtype: str) -> int:
    return int(tvm.DataType(dtype).bits) // 8


class Dense:
    """Floats `[rows, depth]`."""

    def __init__(self, rows: Any, depth: int, dtype: str, name: str = "weight") -> None:
        self.rows, self.depth, self.dtype = rows, depth, dtype
        self.values = argument(name, (rows, depth), dtype)
        self.row_bytes = depth * size_of(dtype)

    def vector(self, row: Any, start: Any, lanes: int, valid: int) -> Any:
        """`valid` numbers as float32, and zeros in the other lanes."""
        if valid <= 0:
            return splat(0, lanes)
        numbers = self.values[row, lanes_from(start, min(valid, lanes))]
        return tir.bind(padded(cast("float32", numbers), lanes))

    def group(self, row: Any, group: Any, lanes: int, valid: int) -> list[Any]:
        """A group as float32 vectors. A row's last group may have fewer `valid` numbers."""
        starts = range(0, GROUP, lanes)
        return [self.vector(row, group * GROUP + i, lanes, valid - i) for i in starts]

    def prefetch(self, row: Any, group: Any, rows_ahead: int) -> None:
        for offset in range(0, GROUP * size_of(self.dtype), CACHE_LINE):
            prefetch(self.values[row, group * GROUP], rows_ahead * self.row_bytes + offset)


class FourBit:
    """MLC-LLM's `q4f16_1` and its kin. A weight is `(code - 7) * scale`, and rows are padded."""

    def __init__(self, rows: Any, depth: int, dtype: str) -> None:
        self.rows, self.depth, self.dtype = rows, depth, dtype
        self.groups = ceildiv(depth, GROUP)
        self.words = argument("words", (rows, self.groups * GROUP // CODES), "uint32")
        self.scales = argument("scales", (rows, self.groups), dtype)
        self.row_bytes = self.groups * GROUP // 2

    def group(self, row: Any, group: Any, lanes: int, valid: int) -> list[Any]:
        """A group as float32 vectors, with the padding that it is stored with."""
        scale = tir.bind(tir.Broadcast(cast("float32", self.scales[row, group]), lanes))
        count = GROUP // CODES
        words = tir.bind(self.words[row, lanes_from(group * count, count)])
        every_shift = tirx.Ramp(tir.uint32(0), tir.uint32(4), CODES)
        vectors = []
        for start in range(0, GROUP, lanes):
            places = range(start, start + lanes)
            shifts = shuffle([every_shift], [place % CODES for place in places])
            codes = shuffle([words], [place // CODES for place in places]) >> shifts
            codes = cast("int32", codes & splat(15, lanes, "uint32"))
            vectors.append(tir.bind(cast("float32", codes - splat(ZERO, lanes, "int32")) * scale))
        return vectors

    def prefetch(self, row: Any, group: Any, rows_ahead: int) -> None:
        prefetch(self.words[row, group * (GROUP // CODES)], rows_ahead * self.row_bytes)
        prefetch(self.scales[row, group], rows_ahead * self.groups * size_of(self.dtype))


class Panels:
    """Floats that were packed ahead of time, as `[ceil(rows / 16), depth, 16]` with padding."""

    def __init__(self, rows: Any, depth: int, dtype: str) -> None:
        self.rows, self.depth, self.dtype = rows, depth, dtype
        self.count = ceildiv(rows, PANEL)
        self.values = argument("weight", (self.count, depth, PANEL), dtype)


def for_groups(depth: int, first: Any, count: Any, body: Callable[[Any, int], None]) -> None:
    """Calls `body(i, valid)` for group `first + i` of a row, of which `valid` numbers exist."""
    whole, rest = divmod(depth, GROUP)
    if whole:
        with loop(tir.min(count, whole - first) if rest else count) as i:
            body(i, GROUP)
    if rest:
        with when(tir.int64(whole) < first + count):
            body(whole - first, rest)


class Result:
    """The product `[rows, width]`, plus a share of a float32 argument if `residual` gives one."""

    def __init__(self, rows: Any, width: Any, dtype: str, residual: float | None) -> None:
        self._width, self._dtype, self._share = width, dtype, residual
        self._residual = None if residual is None else argument("residual", (rows, width))
        self._out = argument("out", (rows, width), dtype)

    def write(self, row: Any, column: Any, sums: Any, index: Any, whole: bool = False) -> None:
        """Stores `sums[index, :]` from `column` on, as far as it fits. `whole` says it does."""

        def store(start: Any, lanes: int) -> None:
            where = [row, lanes_from(column + start, lanes)]
            value = sums[index, lanes_from(start, lanes)]
            if self._residual is not None:
                value += self._residual[tuple(where)] * self._share
            tir.buffer_store(self._out, cast(self._dtype, value), where)

        count = int(sums.shape[1])
        if whole:
            store(0, count)
            return
        with tir.If(column + count <= self._width):
            with tir.Then():
                store(0, count)
            with tir.Else(), loop(self._width - column) as j:
                store(j, 1)
