"""The exceptions that kvffi adds to Python's own."""

from __future__ import annotations

import re

import tvm_ffi


@tvm_ffi.register_error
class CacheFullError(RuntimeError):
    """Pages, slots or a byte limit ran out. The call changed nothing."""


@tvm_ffi.register_error
class SnapshotError(ValueError):
    """A saved cache is damaged, or belongs to another model or setting."""


@tvm_ffi.register_error
class HandOffError(RuntimeError):
    """A transfer was cancelled, replaced or lost, has expired, or went to another receiver."""


class _OSErrorByNumber(OSError):
    """Turns C++'s "[Errno 2] ..." into the subclass that Python itself would raise."""

    def __new__(cls, message: str) -> OSError:  # type: ignore[misc]
        match = re.fullmatch(r"\[Errno (\d+)\] (.*)", message, re.DOTALL)
        return OSError(int(match[1]), match[2]) if match else OSError(message)


# Under a name of our own, so that other libraries' errors arrive as they did before.
tvm_ffi.register_error("kvffi.OSError", _OSErrorByNumber)
