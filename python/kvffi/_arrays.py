"""Brings users' arrays and their element types into the forms that the FFI takes."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import tvm_ffi

from . import _ffi

Array: TypeAlias = Any
"""Anything with DLPack: a NumPy array, a PyTorch tensor, a TVM tensor."""

DtypeLike: TypeAlias = Any
"""A type's name, or a NumPy, PyTorch or TVM dtype."""


class _WritableAlias:
    """The memory of a read-only array, which NumPy refuses to export, for C++ to read."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self.array = array
        interface = array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}


def readable(name: str, array: Array) -> Array:
    """`array` as an argument that is only read. Nothing is copied."""
    if not isinstance(array, np.ndarray):
        if not hasattr(array, "__dlpack__"):
            raise TypeError(f"{name} must be an array with DLPack, but is {type(array).__name__}")
        return array
    if array.dtype.kind in "fiu" and array.flags.writeable and array.dtype.isnative:
        return array
    is_bfloat16 = array.dtype.name == "bfloat16"
    if not array.dtype.isnative or not (is_bfloat16 or array.dtype.kind in "fiub"):
        raise TypeError(f"{name} has type {array.dtype}, which DLPack cannot carry; convert it")
    plain = array.view(np.uint16) if is_bfloat16 else array
    if not plain.flags.writeable:
        plain = np.asarray(_WritableAlias(plain))
    if is_bfloat16:
        return _ffi.get("kvffi._reinterpret")(plain, tvm_ffi.dtype("bfloat16"))
    return plain


def writable(name: str, array: Array) -> Array:
    """`array` as an argument that is written in place."""
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError(f"{name} is written to, but is a read-only array")
    return readable(name, array)


def check_several(name: str, arrays: object) -> None:
    if hasattr(arrays, "__dlpack__"):  # iterating would split it into rows
        raise TypeError(f"{name} must be a list of arrays, but is one array; pass [array]")


def from_bytes(data: bytes | bytearray | memoryview) -> Array:
    return readable("data", np.frombuffer(data, np.uint8))


def as_numpy(tensor: tvm_ffi.Tensor) -> np.ndarray[Any, Any]:
    """A view of a CPU tensor. NumPy cannot import bfloat16, so that goes through uint16."""
    if tensor.dtype != "bfloat16":
        return np.from_dlpack(tensor)
    import ml_dtypes  # comes with TVM

    words = np.from_dlpack(_ffi.get("kvffi._reinterpret")(tensor, "uint16"))
    return np.asarray(words.view(ml_dtypes.bfloat16))


def dtype_name(dtype: DtypeLike) -> str:
    """The name of an element type, for C++ to check."""
    if isinstance(dtype, type):
        return dtype.__name__
    return str(dtype).removeprefix("torch.")


def as_device(device: tvm_ffi.Device | str | None) -> tvm_ffi.Device | None:
    """A device from its name ("cpu", "cuda:1") or from PyTorch's kind."""
    if device is None or isinstance(device, tvm_ffi.Device):
        return device
    return tvm_ffi.device(str(device).strip().lower())


def device_or_cpu(device: tvm_ffi.Device | str | None) -> tvm_ffi.Device:
    return as_device(device) or tvm_ffi.device("cpu")


def result(tensor: Array) -> tvm_ffi.Tensor:
    """A call that was given PyTorch tensors returns them; ours return one kind for everyone."""
    return tensor if isinstance(tensor, tvm_ffi.Tensor) else tvm_ffi.from_dlpack(tensor)
