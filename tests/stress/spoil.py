"""Ways to get an argument wrong."""

import ctypes
import enum

import numpy as np
import tvm_ffi

import kvffi
from stress.calls import Free


class Expect(enum.Enum):
    REFUSED = "must raise"
    SAME = "must raise, or give the valid call's result"
    SURVIVED = "may be valid"


class Elsewhere:
    """An array that claims to be on another device."""

    def __init__(self, array, device_type):
        self.array, self.device_type = array, device_type

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__()
        pointer = ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        tensor = pointer(capsule, b"dltensor")
        ctypes.c_void_p.from_address(tensor).value = 4096  # reading it as host memory would crash
        ctypes.c_int32.from_address(tensor + 8).value = self.device_type
        return capsule


def other_types(value):

    strangers = {
        int | float: 3,
        float: 1.5,
        str: "text",
        np.ndarray: np.zeros(3, np.float16),
        list | tuple: ["a", "b"],
        dict: {"unknown": 1.5},
        kvffi.KvCacheManager: kvffi.KvCacheManager.default(),
        kvffi.DraftTokenWorkspaceManager: kvffi.DraftTokenWorkspaceManager(1, 1, 1),
    }
    return [other for kind, other in strangers.items() if not isinstance(value, kind)]


def integers(value):
    for other in (-(2**63), 2**62, 2**63 - 1):
        yield other, Expect.REFUSED
    for other in (-1, 0, value + 1, 2**31 - 1, 2**31, 2**32 + value):
        yield other, Expect.SURVIVED


def layouts(array):
    """The same numbers, elsewhere in memory."""
    for axis in range(array.ndim):
        yield np.repeat(array, 2, axis)[(slice(None),) * axis + (slice(None, None, 2),)]
        yield np.flip(np.flip(array, axis).copy(), axis)
    yield np.asfortranarray(array)
    shifted = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    shifted[...] = array
    yield shifted


def arrays(array):
    for other in (array[None], array[0, ...], array.astype(np.complex64), array.astype(np.int8)):
        yield other.copy(), Expect.REFUSED
    for device in ("opencl", "cuda"):
        yield Elsewhere(array, tvm_ffi.device(device).dlpack_device_type()), Expect.REFUSED
    if array.dtype == np.int64:
        for number in (-(2**63), 2**32, 2**63 - 1):
            yield np.full_like(array, number), Expect.REFUSED
    for other in layouts(array):
        yield other, Expect.SAME
    for axis, size in enumerate(array.shape):
        for other in (0, size - 1, size + 1):
            yield array.take(range(other), axis, mode="wrap"), Expect.SURVIVED
        huge = (*array.shape[:axis], 2**45, *array.shape[axis + 1 :])
        yield np.lib.stride_tricks.as_strided(array.copy(), huge, [0] * array.ndim), Expect.SURVIVED


def containers(value):
    whole = plain(value)
    for key in list(value) if isinstance(value, dict) else {0, len(value) - 1}:
        for other, expect in spoiled(value[key]):
            changed = dict(whole) if isinstance(value, dict) else list(whole)
            changed[key] = other
            yield changed, expect
    yield type(value)(), Expect.SURVIVED
    if not isinstance(value, dict):
        yield whole * 2, Expect.SURVIVED


def same_type(value):
    if isinstance(value, bool):
        yield not value, Expect.SURVIVED
    elif isinstance(value, int):
        yield from integers(value)
    elif isinstance(value, float):
        yield float("nan"), Expect.REFUSED
        yield from ((other, Expect.SURVIVED) for other in (0.0, -1.0, 1e300, float("inf")))
    elif isinstance(value, tvm_ffi.dtype):
        yield from ((tvm_ffi.dtype(name), Expect.SURVIVED) for name in ("int4", "void", "int64x8"))
    elif isinstance(value, str):
        yield from ((other, Expect.SURVIVED) for other in ("", "a\0b", "[" * 100_000, b"\xff\xfe"))
    elif isinstance(value, tvm_ffi.Device):
        for other in (("cpu", 2**31 - 1), ("cuda", 99), ("opencl", 0), (99, 0)):
            yield tvm_ffi.device(*other), Expect.SURVIVED
    elif isinstance(value, np.ndarray):
        yield from arrays(value)
    elif isinstance(value, list | tuple | dict):
        yield from containers(value)


def spoiled(value):
    """Pairs of a replacement for `value`, and what a call with it must do."""
    free, anything = isinstance(value, Free), value is ...
    value = value.value if free else value
    for other in other_types(value):
        yield other, Expect.SURVIVED if anything else Expect.REFUSED
    yield None, Expect.SURVIVED
    for other, expect in same_type(value):
        yield other, Expect.SURVIVED if free and expect is Expect.REFUSED else expect


def plain(value):
    """A valid argument, without its marks."""
    if isinstance(value, Free):
        return plain(value.value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return "tests.table.note" if value is ... else value
