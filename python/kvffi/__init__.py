"""The KV cache for Apache TVM."""

from . import _ffi  # noqa: F401  (loads the library)
from .errors import CacheFullError, SnapshotError

__all__ = [
    "CacheFullError",
    "SnapshotError",
]
