"""Settings of a cache that take more than one value."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

from ._arrays import DtypeLike, dtype_name

StorageType: TypeAlias = "DtypeLike | tuple[DtypeLike, DtypeLike] | None"
"""A float type, "q8" or "q4", or a pair of them for keys and values."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rope:
    """Rotary embedding: channel pair `i` turns by `position * scale * theta ** (-2 * i / dim)`."""

    theta: float = 10000.0
    scale: float = 1.0
    dim: int | None = None
    """How many leading channels rotate; all of them by default."""
    interleaved: bool = False
    """Pairs are neighbours, as in GPT-J, and not `dim / 2` apart, as in Llama."""
    frequencies: Sequence[float] | None = None
    """One for each pair, in place of the powers of `theta`: for Llama 3's scaling, say."""
    inline: bool = False
    """Store keys unrotated and rotate them as they are read, by their place in the cache.

    This is slower, but positions then stay below the size of a sliding window.
    """


def rope_options(rope: Rope | None) -> dict[str, Any] | None:
    if rope is None:
        return None
    if not isinstance(rope, Rope):
        raise TypeError(f"rope must be a kvffi.Rope or None, but is {type(rope).__name__}")
    given = rope.frequencies
    return {**vars(rope), "frequencies": None if given is None else [float(x) for x in given]}


def storage_options(kv_dtype: StorageType) -> dict[str, Any]:
    """The options that `install` can give to a model that knows nothing of them."""
    if isinstance(kv_dtype, tuple | list):
        if len(kv_dtype) != 2:
            raise ValueError(f"kv_dtype must be one type or a (K, V) pair, but is {kv_dtype!r}")
        kv_dtype = ",".join(map(dtype_name, kv_dtype))
    return {"kv_dtype": None if kv_dtype is None else dtype_name(kv_dtype)}
