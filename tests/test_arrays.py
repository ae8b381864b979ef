import ml_dtypes
import numpy as np
import pytest
import tvm_ffi

from kvffi import _arrays, _numbers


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
