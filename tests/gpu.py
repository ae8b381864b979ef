"""Moves NumPy arrays to and from a GPU, real or emulated, with nothing but tvm-ffi and kvffi."""

import ctypes
import inspect
from types import SimpleNamespace

import numpy as np
import tvm_ffi
from numpy.lib.array_utils import byte_bounds

from kvffi import vllm
from kvffi._arrays import copy_to
from reference import make_cache, to_numpy

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _TensorHead(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


def view(memory, offset, like):
    """A tensor at `offset` bytes into a device's `memory`, with the type and strides of `like`."""
    bfloat16 = like.dtype.name == "bfloat16"
    interface = (like.view(np.uint16) if bfloat16 else like).__array_interface__
    interface["data"] = (memory.data_ptr() + offset, False)
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=memory)).__dlpack__()
    head = _TensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))
    head.device[:] = memory.__dlpack_device__()
    if bfloat16:
        head.type_code = 4
    return tvm_ffi.from_dlpack(capsule)


class Twin:
    """An array's copy on a GPU, with the same strides."""

    def __init__(self, array, device="cuda:0"):
        self._array = array = to_numpy(array)
        low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        self._bytes = np.frombuffer((ctypes.c_char * (high - low)).from_address(low), np.uint8)
        self._memory = copy_to(self._bytes, device)
        self.tensor = view(self._memory, array.ctypes.data - low, array)

    def copy_back(self):
        self._bytes[:] = get(self._memory)


def put(array, device="cuda:0"):
    return Twin(array, device).tensor


def get(tensor):
    return to_numpy(copy_to(tensor, "cpu"))


class HostArguments:
    """A cache on any device, whose methods take NumPy arrays. The real one is `cache`."""

    def __init__(self, cache):
        self.cache = cache

    def __contains__(self, seq):
        return seq in self.cache

    def __getattr__(self, name):
        member, device = getattr(self.cache, name), str(self.cache.device)
        if device == "cpu:0" or not name.endswith(("attention", "append", "write")):
            return member
        return lambda *args, **named: member(
            *(put(x, device) if isinstance(x, np.ndarray) else x for x in args), **named
        )


def cache_on(device, **options):
    return HostArguments(make_cache(device=device, **options))


def scratch_for(query, max_context_len):
    """The three scratch arguments of v2, full of NaN."""
    shape = (*query.shape[:2], -(-max_context_len // 512))
    sums = np.full(shape, np.nan, np.float32)
    partial = np.full((*shape, query.shape[2]), np.nan, query.dtype)
    return {"exp_sums": sums, "max_logits": sums.copy(), "tmp_out": partial}


class Remote:
    """`kvffi.vllm` for tensors on the CPU, with every kernel run on their copies on the GPU."""

    allocate_kv_cache = staticmethod(vllm.allocate_kv_cache)

    def __init__(self, split):
        self.split = split

    def reshape_and_cache(self, *args):
        self._call(vllm.reshape_and_cache, *args)

    def reconstruct_from_cache(self, *args):
        return [get(x) for x in self._call(vllm.reconstruct_from_cache, *args)]

    def copy_blocks(self, caches, block_mapping):
        twins = [Twin(cache) for cache in caches]
        try:
            vllm.copy_blocks([twin.tensor for twin in twins], block_mapping)
        finally:
            for twin in twins:
                twin.copy_back()

    def single_query_cached_kv_attention_v1(self, **named):
        if not self.split:
            return self._call(vllm.single_query_cached_kv_attention_v1, **named)
        scratch = scratch_for(named["query"], named["max_context_len"])
        return self._call(vllm.single_query_cached_kv_attention_v2, **named, **scratch)

    @staticmethod
    def _call(function, *args, **named):
        named = inspect.signature(function).bind(*args, **named).arguments
        twins = {name: Twin(x) for name, x in named.items() if hasattr(x, "__dlpack__")}
        result = function(**named | {name: twin.tensor for name, twin in twins.items()})
        for twin in twins.values():
            twin.copy_back()
        return result
