"""Caches of random keys and values, for benchmarks that need no model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

import kvffi

SHAPE_A = {"num_qo_heads": 32, "num_kv_heads": 8, "head_dim": 128}
_RNG = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return _RNG.standard_normal(shape, np.float32).astype(np.float16)


def filled_cache(
    tokens: int, *, num_layers: int = 1, room: int = 64, **options: Any
) -> tuple[kvffi.PagedKVCache, np.ndarray]:
    """A cache of shape A with a sequence 0, and `[2, token, head, dim]` rows that it repeats."""
    cache = kvffi.PagedKVCache(
        num_layers=num_layers, max_tokens=tokens + room, **SHAPE_A, **options
    )
    kv = normal(2, min(tokens, 2**15), SHAPE_A["num_kv_heads"], SHAPE_A["head_dim"])
    cache.add_sequence(0)
    for start in range(0, tokens, kv.shape[1]):
        rows = kv[:, None, : tokens - start]
        cache.write(0, *np.broadcast_to(rows, (2, num_layers, *rows.shape[2:])))
    return cache, kv


def reference(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    """One query head's attention in float64."""
    scores = k.astype(float) @ q.astype(float) / np.sqrt(len(q))
    weights = np.exp(scores - scores.max())
    return weights @ v.astype(float) / weights.sum()


def memory(field: str = "VmRSS") -> int:
    """This process's resident bytes, or with "VmHWM" their peak."""
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[field].split()[0]) * 1024


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
