"""Operations on TIR vectors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import tirx as tir

from .machine import Machine

# Rounding to 16 bits maps a norm to this, so no number overflows, and no sum of products does.
INT16_LIMIT = 32760.0
TINY = 1e-30  # added to a norm, so that zeros can be divided by it


def lanes_of(vector: Any) -> int:
    return int(vector.ty.dtype.lanes)


def _like(vector: Any, dtype: str) -> str:
    return dtype if lanes_of(vector) == 1 else f"{dtype}x{lanes_of(vector)}"


def cast(dtype: str, vector: Any) -> Any:
    """Each lane's value as `dtype`."""
    if str(vector.ty.dtype).startswith("bfloat16"):  # TVM misreads such a cast in a `bind`
        bits = cast("uint32", bits_as("uint16", vector))
        vector = bits_as("float32", bits << tir.uint32(16))
    wanted = _like(vector, dtype)
    return vector if str(vector.ty.dtype) == wanted else tir.Cast(wanted, vector)


def bits_as(dtype: str, vector: Any) -> Any:
    """Each lane's bits as `dtype`."""
    return tir.reinterpret(_like(vector, dtype), vector)


def splat(value: float, lanes: int, dtype: str = "float32") -> Any:
    return tir.Broadcast(tirx.const(value, dtype), lanes)


def shuffle(vectors: list[Any], lanes: Iterable[int]) -> Any:
    """These lanes of the vectors, which are numbered as if they were joined."""
    indices = [tir.int32(lane) for lane in lanes]
    while sum(map(lanes_of, vectors)) < len(indices):  # TVM wants no fewer lanes in than out
        vectors = vectors * 2
    return tir.bind(tirx.Shuffle(vectors, indices))


def padded(vector: Any, lanes: int) -> Any:
    """The vector, with zeros after it."""
    count = lanes_of(vector)
    if count == lanes:
        return vector
    if count == 1:
        vector = tir.Broadcast(vector, 2)
    size = lanes_of(vector)
    zeros = tir.Broadcast(tirx.const(0, str(vector.ty.dtype).partition("x")[0]), size)
    return shuffle([vector, zeros], [*range(count), *[size] * (lanes - count)])


def _evens_and_odds(vectors: list[Any]) -> list[list[Any]]:
    """For each pair of vectors, its even lanes and its odd lanes."""
    pairs = [vectors[i : i + 2] for i in range(0, len(vectors), 2)]
    return [[shuffle(own, range(i, sum(map(lanes_of, own)), 2)) for i in (0, 1)] for own in pairs]


def totals(vectors: list[Any]) -> Any:
    """A vector whose lane `i` is the sum of `vectors[i]`. Their number is a power of two."""
    count = len(vectors)
    while len(vectors) > 1 or lanes_of(vectors[0]) > count:
        vectors = [tir.bind(evens + odds) for evens, odds in _evens_and_odds(vectors)]
    return vectors[0]


def total(vector: Any) -> Any:
    """The sum of the lanes."""
    while (half := lanes_of(vector) // 2) >= 1:
        vector = tir.bind(shuffle([vector], range(half)) + shuffle([vector], range(half, 2 * half)))
    return vector


def deinterleaved(vectors: list[Any]) -> list[Any]:
    """Of `n` vectors that hold a run of numbers, `n` that each hold every nth number."""
    for _ in range(len(vectors).bit_length() - 1):
        halves = _evens_and_odds(vectors)
        vectors = [evens for evens, _ in halves] + [odds for _, odds in halves]
    return vectors


def transposed(vectors: list[Any]) -> list[Any]:
    """The columns of a square whose rows are given. Each round swaps blocks of twice the size."""
    size, vectors = len(vectors), list(vectors)
    for step in (1 << bit for bit in range(size.bit_length() - 1)):
        upper = [size + lane - step if lane & step else lane for lane in range(size)]
        for i in (i for i in range(size) if not i & step):
            pair = [vectors[i], vectors[i + step]]
            vectors[i] = shuffle(pair, upper)
            vectors[i + step] = shuffle(pair, [lane + step for lane in upper])
    return vectors


def rounded_pairs(low: Any, high: Any, factor: Any) -> Any:
    """Two vectors times `factor`, rounded to 16-bit integers, in the halves of int32 lanes."""
    lanes = lanes_of(low)
    # Adding 1.5 * 2**23 leaves a float's nearest integer in its low bits.
    low, high = (bits_as("int32", v * factor + splat(3 << 22, lanes)) for v in (low, high))
    return (low & splat(0xFFFF, lanes, "int32")) | (high << splat(16, lanes, "int32"))


def multiply_pairs(machine: Machine, a: Any, b: Any) -> Any:
    """In each int32 lane, the product of the low halves plus that of the high halves.

    Where the target has VNNI, LLVM joins this and an addition after it into one instruction.
    """
    a, b = (tir.reinterpret(f"int16x{2 * machine.lanes}", v) for v in (a, b))
    return tir.call_llvm_pure_intrin(f"int32x{machine.lanes}", machine.multiply_pairs, a, b)
