"""Snapshots of token ranges in memory, for stores, and of whole files, for the command line."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from . import _ffi
from ._arrays import Array, from_bytes
from ._numbers import Integers, maybe_integers
from ._sequences import SequenceRef
from .cache import PagedKVCache, PathLike


def encode(
    cache: PagedKVCache,
    seq_id: SequenceRef,
    start: int = 0,
    end: int | None = None,
    *,
    tokens: Integers | None = None,
    salt: str = "",
    layers: list[int] | None = None,
) -> memoryview:
    """A snapshot of tokens `[start, end)`, which `tokens` names. With no end, of it all."""
    named = maybe_integers("tokens", tokens)
    data = _ffi.get("kvffi._snapshot.encode")(cache, seq_id, start, end, named, salt, layers)
    return np.from_dlpack(data).data


def append(
    cache: PagedKVCache,
    seq_id: SequenceRef,
    *parts: bytes | bytearray | memoryview,
    tokens: Integers | None = None,
    salt: str = "",
    name: str = "the stored entry",
) -> None:
    """Appends a snapshot that starts where the sequence ends, and holds `tokens` if given.

    It may come in several parts, each with some of the layers.
    """
    named, entries = maybe_integers("tokens", tokens), [from_bytes(data) for data in parts]
    _ffi.get("kvffi._snapshot.append")(cache, seq_id, entries, named, salt, name)


def check_fit(cache: PagedKVCache, data: Array, name: str) -> None:
    """Raises `SnapshotError`, which calls the snapshot `name`, unless it suits the cache."""
    _ffi.get("kvffi._snapshot.check_fit")(cache, data, name)


def describe(path: PathLike) -> dict[str, Any]:
    """A file's size in `bytes`, `metadata` and `tensors`, once all its checksums have passed."""
    found = _ffi.get("kvffi._snapshot.describe")(os.fsencode(path))
    return {
        "bytes": found["bytes"],
        "metadata": {str(field): str(value) for field, value in found["metadata"].items()},
        "tensors": {
            str(name): {"dtype": str(tensor["dtype"]), "shape": list(tensor["shape"])}
            for name, tensor in found["tensors"].items()
        },
    }


def cache_for(path: PathLike) -> PagedKVCache:
    """An empty cache that the file loads into. It can be read and saved, but cannot apply RoPE."""
    cache: PagedKVCache = _ffi.get("kvffi._snapshot.cache_for")(os.fsencode(path))
    return cache


def identity(cache: PagedKVCache) -> str:
    """The model id, geometry, storage types and RoPE as one text, for the keys of a store."""
    return str(_ffi.get("kvffi._snapshot.identity")(cache))


def late_window(cache: PagedKVCache) -> tuple[int, int]:
    """A layer window that `identity` leaves out, and after how many tokens it starts to matter."""
    size, matters_after = _ffi.get("kvffi._snapshot.late_window")(cache)
    return size, matters_after
