"""The KV cache for Apache TVM."""

from . import vllm
from ._plugin import install, uninstall
from .cache import CacheStats, PagedKVCache, merge_attention
from .errors import CacheFullError, SnapshotError
from .settings import Rope

__all__ = [
    "CacheFullError",
    "CacheStats",
    "PagedKVCache",
    "Rope",
    "SnapshotError",
    "install",
    "merge_attention",
    "uninstall",
    "vllm",
]
