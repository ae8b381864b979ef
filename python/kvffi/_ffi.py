"""Loads the shared library and looks up what it registers."""

from __future__ import annotations

import atexit
import ctypes
import functools
import logging
import os
import sys
from pathlib import Path

import tvm_ffi

from . import errors  # noqa: F401  (C++ errors find their classes by registered name)


def library_path() -> Path:
    """Where the shared library lies. KVFFI_LIBRARY names another build of it."""
    if chosen := os.environ.get("KVFFI_LIBRARY"):
        # Written back for child processes, which may start in another folder.
        os.environ["KVFFI_LIBRARY"] = str(path := Path(chosen).absolute())
        return path
    name = "libkvffi.dylib" if sys.platform == "darwin" else "libkvffi.so"
    # An editable install keeps the library and the Python files in different folders.
    for folder in sys.modules["kvffi"].__path__:
        if (path := Path(folder, "lib", name)).is_file():
            return path
    raise ImportError(f"{name} is not built; run `pip install .` in a clone of kvffi")


# Never unloaded: the FFI's registry points into it.
_LIBRARY = ctypes.CDLL(str(library_path()))


@functools.cache
def get(name: str) -> tvm_ffi.Function:
    """The function registered under `name`. Not for `vm.builtin.*`, which can be replaced."""
    return tvm_ffi.get_global_func(name)


atexit.register(get("kvffi._before_python_exits"))
tvm_ffi.register_global_func("kvffi._log", logging.getLogger("kvffi").log, override=True)
