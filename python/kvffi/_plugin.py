"""The `tvm.backends` entry point, which runs at every `import tvm`."""

from . import _ffi


def load() -> None:
    """Adds `tvm.contrib.vllm.*` and lets TVM's cache functions accept kvffi's cache."""
    _ffi.get("kvffi.register_with_tvm")()
