"""A store on a Valkey or Redis server (6.2 or later)."""

from __future__ import annotations

import math
import re
from typing import Any
from urllib.parse import urlsplit

from .._numbers import check_seconds
from ._store import Bytes, Store, StoreError, key_bytes

SCHEMES = ("valkey", "valkeys", "redis", "rediss", "unix")

_PREFIX = b"kvffi:"
_LARGEST_ENTRY = 512 << 20  # the server hangs up on more


class ValkeyStore(Store):
    """The server does the expiring and the evicting."""

    def __init__(self, url: str, timeout: float) -> None:
        try:
            import valkey
        except ImportError:
            raise ImportError(
                'a Valkey or Redis store needs an extra: run `pip install ".[valkey]"` in a clone '
                "of kvffi"
            ) from None
        self._name = _public_name(url)
        pools: Any = valkey.ConnectionPool
        sockets = {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "socket_read_size": 1 << 18,
        }
        if url.startswith(("valkeys:", "rediss:")):
            sockets["ssl_check_hostname"] = True  # or any trusted certificate would do
        try:
            self._pool = pools.from_url(url, **sockets, lib_name=None, lib_version=None)
            self._pool.connection_kwargs["decode_responses"] = False  # whatever the URL says
            self._pool.connection_class(**self._pool.connection_kwargs)  # only checks the options
        except (TypeError, ValueError, valkey.ValkeyError):
            raise ValueError(f"the URL of {self} has an unknown or bad option after `?`") from None
        self._client: Any = valkey.Valkey(connection_pool=self._pool)

    def __str__(self) -> str:
        return self._name

    def get(self, key: str) -> bytes | None:
        data: bytes | None = self._command("GET", key)
        return data

    def put(self, key: str, data: Bytes, *, ttl: float | None = None, replace: bool = True) -> bool:
        check_seconds("ttl", ttl, optional=True)
        view = memoryview(data)
        if view.nbytes > _LARGEST_ENTRY:
            raise StoreError(f"{self} takes entries of up to 512 MiB, not of {view.nbytes:,} bytes")
        expiry = () if ttl is None else ("PX", math.ceil(ttl * 1000))
        condition = () if replace else ("NX",)
        return bool(self._command("SET", key, bytes(data), *expiry, *condition))

    def take(self, key: str) -> bytes | None:
        data: bytes | None = self._command("GETDEL", key)
        return data

    def delete(self, key: str) -> bool:
        return bool(self._command("DEL", key))

    def exists(self, key: str) -> bool:
        return bool(self._command("TOUCH", key))

    def close(self) -> None:
        self._pool.disconnect()

    def _command(self, name: str, key: str, *arguments: object) -> Any:
        import valkey

        try:
            return self._client.execute_command(name, _PREFIX + key_bytes(key), *arguments)
        except (valkey.ValkeyError, OSError) as error:
            # A server that does not know a command, AUTH included, repeats its arguments.
            reason = re.split(", with args", str(error))[0].rstrip(".")
        # Raised out here, so that no traceback shows the first error.
        raise StoreError(f"cannot use the store {self}: {reason}")


def _public_name(url: str) -> str:
    """The URL without its user, password and options. No error repeats any part of it."""
    try:
        parts = urlsplit(url)
        if parts.scheme == "unix":
            sound = bool(parts.path) and not parts.hostname
        else:
            sound = bool(
                parts.hostname and parts.port != 0 and re.fullmatch(r"/?\d*/?", parts.path)
            )
        # A later @ means that a character in the password has ended the host's part early.
        sound = sound and "@" not in parts.path + parts.query and "#" not in url
    except ValueError:
        sound = False
    if not sound:
        raise ValueError(
            "the store's URL must look like valkey://[[USER]:PASSWORD@]HOST[:PORT][/DB]; in a "
            "password, write / ? # @ as %2F %3F %23 %40"
        )
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
