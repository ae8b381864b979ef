"""Brings users' arrays and their element types into the forms that the FFI takes."""

from __future__ import annotations

import ctypes
import sys
from typing import Any, TypeAlias

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from . import _native, _streams

Array: TypeAlias = Any
"""Anything with DLPack: a NumPy array, a PyTorch tensor, a TVM tensor."""

Floats: TypeAlias = NDArray[np.float32]

DtypeLike: TypeAlias = Any
"""A type's name, or a NumPy, PyTorch or TVM dtype."""

DeviceLike: TypeAlias = Any
"""A device's name, or a PyTorch or TVM device."""


class _WritableAlias:
    """The memory of a read-only array, which NumPy refuses to export, for C++ to read."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self.array = array
        interface = array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}


class _VersionedHeader(ctypes.Structure):
    """The start of DLPack's `DLManagedTensorVersioned`."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


_READ_ONLY = 1  # among those flags
_VERSIONED = b"dltensor_versioned"
_capsule_is = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_header_of = ctypes.PYFUNCTYPE(ctypes.POINTER(_VersionedHeader), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _is_torch(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def _check_memory(name: str, tensor: Any) -> None:
    """PyTorch exports a tensor whether or not there is memory behind all its elements."""
    if not (count := tensor.numel()):
        return
    try:
        storage = tensor.untyped_storage()
        # A fake tensor claims another device than that of its storage.
        is_real = storage.device.type != "meta" and storage.data_ptr() != 0
        if not tensor.is_contiguous():
            count = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        if is_real and (tensor.storage_offset() + count) * tensor.itemsize <= storage.nbytes():
            return
    except RuntimeError:  # it wraps other tensors, and has no storage or strides to ask for
        pass
    raise ValueError(
        f"{name} has no memory behind it, as a freed, fake, sparse or wrapped tensor has none; "
        "pass a plain tensor that holds its data"
    )


def check_memory(name: str, array: object) -> None:
    """For an array that its own library is about to read."""
    if _is_torch(array):
        _check_memory(name, array)


def _imported(name: str, array: Array) -> tuple[Array, bool]:
    """Another library's array as an argument, and whether it is read-only.

    The FFI asks for DLPack's older form, which lacks that flag. A read-only array refuses it.
    """
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{name} must be an array with DLPack, but is {type(array).__name__}")
    # PyTorch has no read-only tensors, and the FFI must see its own to follow its CUDA stream.
    if _is_torch(array):
        _check_memory(name, array)
        if array.is_neg():  # DLPack has no form for that
            raise ValueError(f"{name} is a lazily negated view; pass its resolve_neg()")
        return array, False
    options = _streams.import_options(array)
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a producer from before DLPack 1.0
        return tvm_ffi.from_dlpack(array.__dlpack__(**options)) if options else array, False
    if _capsule_is(capsule, _VERSIONED) and _header_of(capsule, _VERSIONED)[0].flags & _READ_ONLY:
        return tvm_ffi.from_dlpack(capsule), True
    needs_stream = hasattr(array, "__dlpack_c_exchange_api__")
    return array if needs_stream else tvm_ffi.from_dlpack(capsule), False


def readable(name: str, array: Array) -> Array:
    """`array` as an argument that is only read. Nothing is copied."""
    if isinstance(array, tvm_ffi.Tensor):
        return array._awaited() if isinstance(array, _streams.Result) else array
    if not isinstance(array, np.ndarray):
        return _imported(name, array)[0]
    if array.dtype.kind in "fiu" and array.flags.writeable and array.dtype.isnative:
        return array
    is_bfloat16 = array.dtype.name == "bfloat16"
    if not array.dtype.isnative or not (is_bfloat16 or array.dtype.kind in "fiub"):
        raise TypeError(f"{name} has type {array.dtype}, which DLPack cannot carry; convert it")
    plain = array.view(np.uint16) if is_bfloat16 else array
    if not plain.flags.writeable:
        plain = np.asarray(_WritableAlias(plain))
    if is_bfloat16:
        return _native.reinterpret(plain, "bfloat16")
    return plain


def writable(name: str, array: Array) -> Array:
    """`array` as an argument that is written in place."""
    if isinstance(array, tvm_ffi.Tensor):
        return readable(name, array)
    if isinstance(array, np.ndarray):
        argument, read_only = readable(name, array), not array.flags.writeable
    else:
        argument, read_only = _imported(name, array)
    if read_only:
        raise ValueError(f"{name} is written to, but is a read-only array")
    return argument


def check_several(name: str, arrays: object) -> None:
    if hasattr(arrays, "__dlpack__"):  # iterating would split it into rows
        raise TypeError(f"{name} must be a list of arrays, but is one array; pass [array]")


def from_bytes(data: bytes | bytearray | memoryview) -> Array:
    return readable("data", np.frombuffer(data, np.uint8))


def copy_to(array: Array, device: DeviceLike) -> tvm_ffi.Tensor:
    """A copy of a contiguous array."""
    source, target = readable("array", array), device_or_cpu(device)
    with _streams.on_current_stream(target):
        copy = _streams.call(_native.copy_to, source, source, target)
    return result(copy)


def from_numpy(array: np.ndarray[Any, Any], device: tvm_ffi.Device) -> Array:
    """The array itself for the CPU, and a copy for a GPU."""
    return copy_to(array, device) if device.dlpack_device_type() == _streams.CUDA else array


def as_numpy(tensor: tvm_ffi.Tensor) -> np.ndarray[Any, Any]:
    """A view of a CPU tensor, or a copy of a GPU's."""
    if tensor.__dlpack_device__()[0] == _streams.CUDA:
        tensor = copy_to(tensor, "cpu")
    if tensor.dtype != "bfloat16":
        return np.from_dlpack(tensor)
    # NumPy cannot import bfloat16, so that goes through uint16.
    import ml_dtypes  # comes with TVM

    words = np.from_dlpack(_native.reinterpret(tensor, "uint16"))
    return np.asarray(words.view(ml_dtypes.bfloat16))


def dtype_name(dtype: DtypeLike) -> str:
    """The name of an element type, for C++ to check."""
    if isinstance(dtype, type):
        return dtype.__name__
    return str(dtype).removeprefix("torch.")


def as_device(device: DeviceLike) -> tvm_ffi.Device | None:
    """A device from its name ("cpu", "cuda:1") or from PyTorch's kind."""
    if device is None or isinstance(device, tvm_ffi.Device):
        return device
    return tvm_ffi.device(str(device).strip().lower())


def device_or_cpu(device: tvm_ffi.Device | str | None) -> tvm_ffi.Device:
    return as_device(device) or tvm_ffi.device("cpu")


def as_tensor(tensor: Array) -> tvm_ffi.Tensor:
    return tensor if isinstance(tensor, tvm_ffi.Tensor) else tvm_ffi.from_dlpack(tensor)


def result(tensor: Array) -> tvm_ffi.Tensor:
    """A call that was given PyTorch tensors returns them; ours return one kind for everyone."""
    plain = as_tensor(tensor)
    return _streams.just_written(tensor) if plain.__dlpack_device__()[0] == _streams.CUDA else plain
