"""One layer of attention to compute, and its answer in float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]

PAGE = 16
CHECKED_QUERIES = 32  # of each sequence


class Shape(NamedTuple):
    q_heads: int
    kv_heads: int
    dim: int


class Work(NamedTuple):
    title: str
    batch: int
    new: int  # tokens that the step adds to each sequence
    context: int  # the new ones included
    layers: int | None = None  # by default, enough to overflow the processor's caches
    shared: int = 0  # tokens at the start that all sequences have from the first

    @property
    def tokens(self) -> int:
        """That a cache has to hold."""
        return self.shared + self.batch * (self.context - self.shared)


@dataclass
class Runner:
    """A contender that is ready to be timed."""

    run: Callable[[], object]
    repeats: int  # how many times one run computes the problem, each time on the next layer
    kv_bytes: int  # of one layer
    output: Callable[[], Array]  # of the last layer, in the order [batch, token, head, dim]
    tolerance: float  # of the relative L2 error


class UnsupportedError(Exception):
    """The contender has no path for this kind of work, or for this processor."""


def has_bfloat16() -> bool:
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text().split()


@functools.cache
def cold_bytes() -> int:
    """An amount of memory that is at least twice what the processor's caches hold."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    largest = max((int(size.read_text().strip().rstrip("K")) << 10 for size in sizes), default=0)
    return max(256 << 20, 2 * largest)


@functools.cache
def _normals(seed: int) -> Array:
    # Drawing a gigabyte would take longer than the benchmark. The count is a prime, so the
    # repetitions never line up with tokens or heads.
    return np.random.default_rng(seed).standard_normal(10_000_019, np.float32).astype(np.float16)


class Problem:
    """Unit-normal float16 q, k and v, each [batch, token, head, dim]. Attention is causal."""

    def __init__(self, shape: Shape, work: Work) -> None:
        self.shape, self.work = shape, work
        self.past = work.context - work.new
        self.q = np.resize(_normals(0), (work.batch, work.new, shape.q_heads, shape.dim))
        kv_shape = (work.batch, work.context, shape.kv_heads, shape.dim)
        self.k, self.v = (np.resize(_normals(seed), kv_shape) for seed in (1, 2))
        for x in (self.k, self.v):
            x[1:, : work.shared] = x[0, : work.shared]

    @property
    def flops(self) -> int:
        """Masked positions are not counted."""
        visible = sum(range(self.past + 1, self.work.context + 1))
        return 4 * self.work.batch * self.shape.q_heads * self.shape.dim * visible

    def kv_bytes(self, element_bytes: float) -> int:
        return int(2 * self.work.tokens * self.shape.kv_heads * self.shape.dim * element_bytes)

    def layers(self, kv_bytes: int) -> int:
        """How many copies of the keys and values a contender has to go through."""
        return self.work.layers or math.ceil(cold_bytes() / kv_bytes)

    def shuffled_pages(self, page: int) -> Array:
        """A block table: [batch, page]."""
        pages = np.random.default_rng(1).permutation(self.work.tokens // page)
        return pages.astype(np.int32).reshape(self.work.batch, -1)

    def error(self, output: Array) -> float:
        """The relative L2 distance of an output from the float64 answer."""
        tokens, want = self._answer
        got = output.reshape(self.q.shape)[:, tokens].astype(np.float64)
        return float(np.linalg.norm(got - want) / np.linalg.norm(want))

    @functools.cached_property
    def _answer(self) -> tuple[Array, Array]:
        tokens = np.unique(np.linspace(0, self.work.new - 1, CHECKED_QUERIES).round().astype(int))
        visible = np.arange(self.work.context) <= self.past + tokens[:, None, None]
        q = self.q[:, tokens].astype(np.float64) / math.sqrt(self.shape.dim)
        q = q.reshape(self.work.batch, len(tokens), self.shape.kv_heads, -1, self.shape.dim)
        answer = np.empty_like(q)
        for seq, head in np.ndindex(self.work.batch, self.shape.kv_heads):
            k, v = (x[seq, :, head].astype(np.float64) for x in (self.k, self.v))
            weights = np.exp(q[seq, :, head] @ k.T) * visible  # unit-normal scores cannot overflow
            answer[seq, :, head] = weights @ v / weights.sum(-1, keepdims=True)
        return tokens, answer.reshape(self.work.batch, len(tokens), *self.q.shape[2:])
