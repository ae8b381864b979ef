"""Stores: bytes by key, shared between processes through a folder or a Valkey or Redis server."""

from ._locations import open_store
from ._prefixes import PrefixStats, PrefixStore
from ._store import Store, StoreError

__all__ = ["PrefixStats", "PrefixStore", "Store", "StoreError", "open_store"]
