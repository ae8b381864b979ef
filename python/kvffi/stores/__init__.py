"""Stores: bytes by key, in memory, in a folder or on a Valkey or Redis server."""

from ._locations import open_store
from ._prefixes import PrefixStats, PrefixStore
from ._store import Store, StoreError
from ._tier import TierStats

__all__ = ["PrefixStats", "PrefixStore", "Store", "StoreError", "TierStats", "open_store"]
