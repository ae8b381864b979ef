import ctypes

import ml_dtypes
import numpy as np
import pytest
import tvm_ffi

from kvffi import _arrays, _numbers
from reference import make_cache


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_read_only_arrays_pass_without_a_copy(dtype):
    array = np.arange(12).astype(dtype).reshape(3, 4)[::2]
    array.flags.writeable = False
    tensor = tvm_ffi.convert(_arrays.readable("x", array))
    assert tensor.data_ptr() == array.ctypes.data
    assert (str(tensor.dtype), tuple(tensor.strides)) == (array.dtype.name, (8, 1))
    with pytest.raises(ValueError, match="read-only"):
        _arrays.writable("x", array)


@pytest.mark.parametrize("value", [[1.0], None, np.zeros(2, ">f4"), np.array(["a"])])
def test_what_dlpack_cannot_carry_is_refused_by_name(value):
    with pytest.raises(TypeError, match="query"):
        _arrays.readable("query", value)


def test_integers_are_never_truncated():
    assert _numbers.integers("ids", np.arange(3, dtype=np.uint8)) == [0, 1, 2]
    with pytest.raises(TypeError, match="ids"):
        _numbers.integers("ids", [1.5])


class Producer:
    """An array of some other library."""

    def __init__(self, array, device_type=1):
        self.array, self.device_type = array, device_type

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__(**options)
        name, offset = (b"dltensor_versioned", 40) if options else (b"dltensor", 8)
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
        ctypes.c_int32.from_address(address + offset).value = self.device_type
        return capsule


@pytest.mark.parametrize("device_type", [1, 3, 11], ids=["cpu", "pinned by CUDA", "pinned by ROCm"])
def test_any_producers_read_only_array_is_an_input_and_no_output(device_type):
    cache = make_cache(num_qo_heads=2)
    fixed, out = np.ones((3, 2, 32), np.float16), np.zeros((3, 2, 32), np.float16)
    fixed.flags.writeable = False
    inputs = [Producer(fixed, device_type)] * 3
    cache.add_sequence(0)
    with cache.forward([0], [3]):
        with pytest.raises(ValueError, match="out is written to, but is a read-only"):
            cache.attention(0, *inputs, out=inputs[0])
        cache.attention(0, *inputs, out=Producer(out, device_type))
    assert (out == 1).all()
