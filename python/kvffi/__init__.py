"""The KV cache for Apache TVM."""

from . import ktransformers, vllm
from ._plugin import install, uninstall
from .cache import CacheStats, PagedKVCache, merge_attention
from .draft import DraftTokenWorkspaceManager
from .errors import CacheFullError, HandOffError, SnapshotError
from .function_table import FunctionTable
from .request_cache import KvCacheManager, ManagerStats, PrefixKey, RequestKey
from .settings import Retrieval, Rope
from .stores import PrefixStats, PrefixStore, Store, StoreError, open_store
from .transfer import Transfer

__all__ = [
    "CacheFullError",
    "CacheStats",
    "DraftTokenWorkspaceManager",
    "FunctionTable",
    "HandOffError",
    "KvCacheManager",
    "ManagerStats",
    "PagedKVCache",
    "PrefixKey",
    "PrefixStats",
    "PrefixStore",
    "RequestKey",
    "Retrieval",
    "Rope",
    "SnapshotError",
    "Store",
    "StoreError",
    "Transfer",
    "install",
    "ktransformers",
    "merge_attention",
    "open_store",
    "uninstall",
    "vllm",
]
