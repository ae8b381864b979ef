"""Snapshots of token ranges in memory, for stores, and of whole files, for the command line."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _native
from ._arrays import from_bytes
from ._native import SequenceRef
from ._numbers import Integers, maybe_integers
from .cache import PagedKVCache, PathLike

STATES = _native.constants()["kStatesLayer"]  # stands for the states in place of a layer's number
MANIFEST = "manifest.json"  # in the folder of a sharded cache's snapshot


def worker_file(worker: int | str, generation: str) -> str:
    """The name of one worker's file in that folder."""
    return f"worker-{worker}-{generation}.safetensors"


class Identity(NamedTuple):
    text: str  # the model id, geometry, storage types and RoPE, for the keys of a store
    late_window: int  # a layer window that `text` leaves out
    window_matters_after: int  # how many tokens are the same without it
    entry_tokens: int  # how many a store's entry has
    groups: Sequence[int]  # by layer: its group, or -1 if it frees no pages
    has_states: bool
    has_one_shape: bool  # for the keys and values of all layers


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
    return np.from_dlpack(_native.encode(cache, seq_id, start, end, named, salt, layers)).data


def append(
    cache: PagedKVCache,
    seq_id: SequenceRef,
    *entries: bytes | bytearray | memoryview,
    tokens: Integers | None = None,
    salt: str = "",
    name: str = "the stored entry",
) -> None:
    """Appends a snapshot that starts where the sequence ends, and holds `tokens` if given.

    It may come in several entries, each with some of the layers.
    """
    named, arrays = maybe_integers("tokens", tokens), [from_bytes(data) for data in entries]
    _native.append(cache, seq_id, arrays, named, salt, name)


def describe(path: PathLike) -> dict[str, Any]:
    """A file's size in `bytes`, `metadata` and `tensors`, once all its checksums have passed."""
    found = _native.describe_file(os.fsencode(path))
    return {
        "bytes": found["bytes"],
        "metadata": {str(field): str(value) for field, value in found["metadata"].items()},
        "tensors": {
            str(name): {"dtype": str(tensor["dtype"]), "shape": list(tensor["shape"])}
            for name, tensor in found["tensors"].items()
        },
    }


def identity(cache: PagedKVCache) -> Identity:
    return Identity(**_native.identity(cache))
