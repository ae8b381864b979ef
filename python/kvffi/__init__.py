"""The KV cache for Apache TVM."""

from . import vllm
from .errors import CacheFullError, SnapshotError

__all__ = [
    "CacheFullError",
    "SnapshotError",
    "vllm",
]
