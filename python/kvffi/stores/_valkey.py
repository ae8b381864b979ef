"""A store on a Valkey or Redis server (6.2 or later)."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
import socket
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from .. import _extras
from .._numbers import check_seconds
from ._ranks import Listed, RankingStore
from ._store import Bytes, StoreError, key_bytes
from ._valkey_eviction import PREFIX, RANKS, Evictor

SCHEMES = ("valkey", "valkeys", "redis", "rediss", "unix")

_LARGEST_ENTRY = 512 << 20  # the server hangs up on more
_PIECE_BYTES = 1 << 17


class ValkeyStore(RankingStore):
    """The server does the expiring, and the evicting unless the `Evictor` comes first."""

    def __init__(self, url: str, timeout: float) -> None:
        _extras.require("valkey", "a Valkey or Redis store", "valkey")
        import valkey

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
        self._pool.connection_class = _sending_in_pieces(self._pool.connection_class)
        self._client: Any = valkey.Valkey(connection_pool=self._pool)
        self._evictor = Evictor(self._client)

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
        with self._errors():
            if not self._evictor.admit(key, view.nbytes):
                return False
        return bool(self._command("SET", key, bytes(data), *expiry, *condition))

    def take(self, key: str) -> bytes | None:
        data: bytes | None = self._command("GETDEL", key)
        return data

    def delete(self, key: str) -> bool:
        return bool(self._command("DEL", key))

    def exists(self, key: str) -> bool:
        return self.each_exists([key])[0]

    def each_exists(self, keys: Sequence[str]) -> list[bool]:
        with self._errors():
            pipeline = self._client.pipeline(transaction=False)
            for key in keys:
                pipeline.touch(self.name_of(key))
            found = list(map(bool, pipeline.execute()))
            self._evictor.note_uses(list(itertools.compress(keys, found)))
        return found

    def limit(self) -> int | None:
        with self._errors():
            return self._evictor.limit()

    def listing(self) -> Iterator[Listed]:
        with self._errors():
            for name in set(self._client.scan_iter(PREFIX + b"*", count=1000)) - {RANKS}:
                if (size := self._client.strlen(name)) or self._client.exists(name):
                    yield Listed(name, size, functools.partial(self._read_head, name))

    def name_of(self, key: str) -> bytes:
        return PREFIX + key_bytes(key)

    def close(self) -> None:
        self._pool.disconnect()

    def _read_head(self, name: bytes, count: int) -> bytes:
        with self._errors():
            return bytes(self._client.getrange(name, 0, count - 1))

    def _command(self, name: str, key: str, *arguments: object) -> Any:
        with self._errors():
            return self._client.execute_command(name, self.name_of(key), *arguments)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        import valkey

        try:
            yield
        except (valkey.ValkeyError, OSError) as error:
            # A server that does not know a command, AUTH included, repeats its arguments.
            reason = re.split(", with args", str(error))[0].rstrip(".")
            error.args, error.__context__, error.__cause__ = (reason,), None, None
            raise StoreError(f"cannot use the store {self}: {reason}") from None


@functools.cache
def _sending_in_pieces(connection_class: Any) -> Any:
    """A socket's timeout bounds a whole `sendall`. With small pieces it bounds only silence."""

    class Connection(connection_class):  # type: ignore[misc]
        def _connect(self) -> socket.socket:
            connected: socket.socket = super()._connect()
            # Or megabytes could still be waiting in the kernel when the wait for the reply begins.
            with contextlib.suppress(OSError, AttributeError):  # not TCP, or not on this system
                connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _PIECE_BYTES)
            return connected

        def send_packed_command(self, command: Sequence[Bytes], check_health: bool = True) -> None:
            pieces = [
                memoryview(part)[start : start + _PIECE_BYTES]
                for part in command
                for start in range(0, len(part), _PIECE_BYTES)
            ]
            super().send_packed_command(pieces, check_health)

    return Connection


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
