"""Settings of a cache that take more than one value."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Retrieval:
    """Sparse attention: a decoding token reads only the pages that score best against its query.

    Nothing is discarded, so the next token can choose others. Sizes are in tokens.
    """

    budget: int = 2048
    """How much a token reads, `first` and `latest` included."""
    dense_layers: int = 2
    """How many leading layers read everything."""
    first: int = 16
    """The pages of the first tokens are always read."""
    latest: int = 128
    """So are those of the latest."""
    anchor: Literal["mean", "max", "quest", "stride", "important"] = "mean"
    """How a page's keys are summarized."""
    anchor_tokens: int = 4
    """How many keys of a page the "stride" and "important" anchors average."""
    accumulate: bool = True
    """With "important": whether attention adds to the importance, or only the caller sets it."""
    selection: Literal["layer", "kv_head", "query_head"] = "kv_head"
    """What makes a choice of its own."""
    token_step: int = 1
    """For how many tokens a choice is kept."""
    layer_step: int = 1
    """How many layers share a choice."""
    measure: bool = False
    """Also attends densely, for `attention_share`. This takes longer than dense attention alone."""


def rope_options(rope: Rope | None) -> dict[str, Any] | None:
    if rope is None:
        return None
    if not isinstance(rope, Rope):
        raise TypeError(f"rope must be a kvffi.Rope or None, but is {type(rope).__name__}")
    frequencies = None if rope.frequencies is None else [float(x) for x in rope.frequencies]
    if frequencies == []:
        raise ValueError("frequencies must have one for each pair of channels, but is empty")
    flags = {"interleaved": bool(rope.interleaved), "inline": bool(rope.inline)}
    return {**vars(rope), **flags, "frequencies": frequencies}


def storage_options(kv_dtype: StorageType, retrieval: Retrieval | None) -> dict[str, Any]:
    """The options that `install` can give to a model that knows nothing of them."""
    if isinstance(kv_dtype, tuple | list):
        if len(kv_dtype) != 2:
            raise ValueError(f"kv_dtype must be one type or a (K, V) pair, but is {kv_dtype!r}")
        kv_dtype = ",".join(map(dtype_name, kv_dtype))
    if not isinstance(retrieval, Retrieval | None):
        raise TypeError(f"retrieval must be a kvffi.Retrieval, but is {type(retrieval).__name__}")
    return {
        "kv_dtype": None if kv_dtype is None else dtype_name(kv_dtype),
        "retrieval": None if retrieval is None else vars(retrieval),
    }
