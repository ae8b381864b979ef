"""Keeps kvffi's work on a GPU in order with that of the libraries around it.

C++ queues all work on TVM FFI's current stream. The FFI sets that to PyTorch's by itself only for a
call that has a PyTorch tensor among its arguments.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import tvm_ffi

from . import _native

CUDA = 2  # DLPack's number for it
# DLPack's names for CUDA's default stream, which CUDA calls 0, and for no stream at all.
_DEFAULT_STREAM, _NO_STREAM = 1, -1
_NOTHING = contextlib.nullcontext()
_class_lock = threading.Lock()


def torch_uses_cuda() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.cuda.is_initialized()


def current_stream(device: tvm_ffi.Device) -> int:
    """The caller's stream on a GPU: TVM's if one is set, or else PyTorch's."""
    if (stream := tvm_ffi.get_raw_stream(device)) or not torch_uses_cuda():
        return int(stream)
    return int(sys.modules["torch"].cuda.current_stream(device.index).cuda_stream)


def on_current_stream(device: tvm_ffi.Device | None) -> contextlib.AbstractContextManager[object]:
    """For a call that may have no PyTorch tensor. With no `device`, it is for PyTorch's own GPU."""
    if not torch_uses_cuda():
        return _NOTHING
    device = device or tvm_ffi.Device(CUDA, sys.modules["torch"].cuda.current_device())
    if device.dlpack_device_type() != CUDA:
        return _NOTHING
    return tvm_ffi.use_raw_stream(device, current_stream(device))


def call(function: Callable[..., Any], owner: Any, *arguments: object) -> Any:
    """Calls a function on the caller's stream, on the device of the cache or array `owner`."""
    if not torch_uses_cuda():
        return function(*arguments)
    with on_current_stream(device_of(owner)):
        return function(*arguments)


def device_of(owner: Any) -> tvm_ffi.Device:
    if hasattr(owner, "__dlpack_device__"):
        return tvm_ffi.Device(*map(int, owner.__dlpack_device__()))
    device: tvm_ffi.Device = owner.device
    return device


def import_options(array: Any) -> dict[str, int]:
    """For `array.__dlpack__`, whose library then has the caller's stream wait for the array."""
    if not hasattr(array, "__dlpack_device__") or array.__dlpack_device__()[0] != CUDA:
        return {}
    return {"stream": current_stream(device_of(array)) or _DEFAULT_STREAM}


class Result(tvm_ffi.Tensor):
    """A tensor that a GPU may still be computing. A plain one ignores its consumer's stream."""

    def __dlpack__(self, *, stream: Any = None, **options: Any) -> Any:
        if stream != _NO_STREAM:
            self._order_before(0 if stream in (None, _DEFAULT_STREAM) else stream)
        return super().__dlpack__(**options)

    def _order_before(self, stream: int) -> None:
        if make_wait := self.__dict__.get("_make_wait"):
            make_wait(stream)

    def _awaited(self) -> Result:
        """Itself as an argument, which the caller's stream now waits for."""
        self._order_before(current_stream(self.device))
        return self


def just_written(tensor: Any) -> tvm_ffi.Tensor:
    """A GPU's tensor of any library, as the Result of all that its stream has been given so far."""
    make_wait = call(_native.mark_ready, tensor, tensor)
    result = tensor if isinstance(tensor, Result) else _as_result(tensor)
    result.__dict__["_make_wait"] = make_wait
    return result


def _as_result(tensor: Any) -> tvm_ffi.Tensor:
    """The FFI makes tensors of just one class, which `import tvm` chooses in the same way.

    Another thread's tensor may become a Result meanwhile, and then behaves as a plain one.
    """
    with _class_lock:
        plain = tvm_ffi.from_dlpack(tensor)
        base: type = type(plain)
        capsule = plain.__dlpack__(max_version=(1, 0))
        try:
            tvm_ffi.core._set_class_tensor(_result_class(base))
            return tvm_ffi.from_dlpack(capsule)
        finally:
            tvm_ffi.core._set_class_tensor(base)


@functools.cache
def _result_class(base: type) -> type:
    return Result if base is tvm_ffi.Tensor else type("Result", (Result, base), {})
