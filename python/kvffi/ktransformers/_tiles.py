"""Keys and values to and from the bytes of tiles.

Rows are `[..., token of the block, channel]`, and a tile's bytes `[..., byte]`. A value tile is
stored transposed, so the callers swap its last two axes.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._config import GROUP, GROUP_BYTES, Config

Values: TypeAlias = NDArray[Any]


def decode(config: Config, tiles: Values, shape: tuple[int, int]) -> Values:
    """Matrices of `shape`: float16, or the float32 that Q4_0's codes stand for exactly."""
    leading = tiles.shape[:-1]
    if config.kv_type == "F16":
        return tiles.view("<f2").reshape(*leading, *shape)
    groups = tiles.reshape(*leading, -1, GROUP_BYTES)
    scales, packed = groups[..., :2].view("<f2").astype(np.float32), groups[..., 2:]
    codes = np.concatenate([packed & 15, packed >> 4], axis=-1).view(np.int8) - np.int8(8)
    with np.errstate(invalid="ignore"):  # what lies beyond the length may be anything
        values: Values = codes * scales
    return values.reshape(*leading, *shape)


def encode(config: Config, matrices: Values) -> Values:
    """The tiles of float16 matrices."""
    leading = matrices.shape[:-2]
    if config.kv_type == "F16":
        return np.ascontiguousarray(matrices, "<f2").reshape(*leading, -1).view(np.uint8)
    groups = matrices.astype(np.float32, order="C").reshape(*leading, -1, GROUP)
    extremes = np.take_along_axis(groups, np.abs(groups).argmax(-1, keepdims=True), -1)
    scales = (extremes + np.float32(0)) / np.float32(-8)  # the sum turns -0 into 0
    inverses = np.divide(np.float32(1), scales, out=np.zeros_like(scales), where=scales != 0)
    # Rounding once, from float64, gives what KTransformers' fused multiply-add gives.
    shifted = (groups * inverses.astype(np.float64) + 8.5).astype(np.float32)
    codes = np.minimum(shifted.astype(np.uint8), 15)
    packed = codes[..., : GROUP // 2] | codes[..., GROUP // 2 :] << 4
    tiles = np.concatenate([scales.astype("<f2").view(np.uint8), packed], axis=-1)
    return tiles.reshape(*leading, -1)
