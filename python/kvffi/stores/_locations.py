"""Opens the store that a path or a URL names."""

from __future__ import annotations

import os
import re
from typing import TypeAlias
from urllib.parse import unquote

from .._numbers import check_seconds
from ._folder import FolderStore
from ._store import Store
from ._valkey import SCHEMES, ValkeyStore

Location: TypeAlias = str | os.PathLike[str]


def open_store(location: Location, *, timeout: float = 5.0, max_bytes: int | None = None) -> Store:
    """The store at a folder's path or a server's URL. Nothing is touched until it is used.

    Args:
        location: A path, or `valkey://[[USER]:PASSWORD@]HOST[:PORT][/DB]`. The scheme may also be
            `redis`, `valkeys` or `rediss` (TLS), or `unix`.
        timeout: Seconds after which a silent server or a locked folder raises `StoreError`.
        max_bytes: A folder's size limit, which it then remembers. A new folder has 10 GiB.
    """
    check_seconds("timeout", timeout)
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"a store's location is a path or a URL, not {type(location).__name__}")
    text = os.fspath(location)
    if not text.strip():
        raise ValueError("the store's location is empty; give a folder or a valkey:// URL")
    scheme, _, rest = text.strip().partition("://")
    if rest and scheme.lower() in SCHEMES:
        if max_bytes is not None:
            raise ValueError("a size limit is for a folder; give the server a `maxmemory` instead")
        return ValkeyStore(f"{scheme.lower()}://{rest}", timeout)
    if scheme.lower() == "file" and rest.startswith("/"):
        text = unquote(rest)
    elif re.match(r"[\w+.-]+:/|[\w.-]+:\d+(/\d*)?$|[^/]*(//)?[^/]*:[^/]*@", text.strip()):
        # A mistyped URL must not become a folder's name, nor be repeated: it may hold a password.
        raise ValueError(
            "the store's location is neither a folder nor a known URL; write a server as "
            "valkey://HOST:PORT or redis://HOST:PORT, or start the folder's path with ./"
        )
    return FolderStore(text, timeout, max_bytes)


def as_store(store: Store | Location) -> Store:
    return store if isinstance(store, Store) else open_store(store)
