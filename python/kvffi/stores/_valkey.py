"""A store on a Valkey or Redis server (6.2 or later)."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from .. import _extras
from .._numbers import check_seconds
from ._ranks import Listed, RankingStore
from ._store import Bytes, EntryError, StoreError
from ._valkey_eviction import PREFIX, Evictor, name_of
from ._valkey_url import parse_url

Result = TypeVar("Result")

_LARGEST_ENTRY = 512 << 20  # the server hangs up on more
_PIECE_BYTES = 1 << 17
# A demoted server tells only writers. Readers find its successor when they next connect.
_CONNECTION_SECONDS = 30.0
_NOT_THE_PRIMARY = re.compile(r"\b(MASTERDOWN|NOREPLICAS)\b")


class ValkeyStore(RankingStore):
    """The server does the expiring, and the evicting unless the `Evictor` comes first."""

    def __init__(self, url: str, timeout: float) -> None:
        _extras.require("valkey", "a Valkey or Redis store", "valkey")
        import valkey

        address = parse_url(url)
        self._name, self._renewal = address.name, _Renewal()
        kind: Any = valkey.SSLConnection if address.uses_tls else valkey.Connection
        kind = valkey.UnixDomainSocketConnection if address.is_unix else kind
        options: dict[str, Any] = {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "socket_read_size": 1 << 18,
            "lib_name": None,
            "lib_version": None,
            "renewal": self._renewal,
        }
        self._pool: Any = valkey.ConnectionPool(_adapted(kind), **options | address.options)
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
        command = ("SET", self.name_of(key), bytes(data), *expiry, *condition)

        def write() -> bool:
            has_room = self._evictor.admit(key, view.nbytes, ttl)
            return has_room and bool(self._client.execute_command(*command))

        return self._on_primary(write)

    def take(self, key: str) -> bytes | None:
        data: bytes | None = self._command("GETDEL", key)
        return data

    def delete(self, key: str) -> bool:
        return bool(self._command("DEL", key))

    def each_exists(self, keys: Sequence[str]) -> list[bool]:
        def touch() -> list[bool]:
            pipeline = self._client.pipeline(transaction=False)
            for key in keys:
                pipeline.touch(self.name_of(key))
            found = list(map(bool, pipeline.execute()))
            self._evictor.note_uses(list(itertools.compress(keys, found)))
            return found

        return self._on_primary(touch)

    def limit(self) -> int | None:
        with self._errors():
            return self._evictor.limit()

    def listing(self) -> Iterator[Listed]:
        with self._errors():
            names = set(self._client.scan_iter(PREFIX + b"*", count=1000, _type="string"))
            for name in names:
                if (size := self._client.strlen(name)) or self._client.exists(name):
                    yield Listed(name, size, functools.partial(self._read_head, name))

    def name_of(self, key: str) -> bytes:
        return name_of(key)

    def close(self) -> None:
        self._pool.disconnect()

    def _read_head(self, name: bytes, count: int) -> bytes:
        with self._errors():
            return bytes(self._client.getrange(name, 0, count - 1))

    def _command(self, name: str, key: str) -> Any:
        return self._on_primary(lambda: self._client.execute_command(name, self.name_of(key)))

    def _on_primary(self, call: Callable[[], Result]) -> Result:
        """If the server has been demoted, tries again on whichever one the URL leads to now."""
        import valkey

        with self._errors():
            try:
                return call()
            except valkey.ResponseError as error:
                if not (
                    isinstance(error, valkey.ReadOnlyError) or _NOT_THE_PRIMARY.search(str(error))
                ):
                    raise
            self._renewal.demanded_at = time.monotonic()
            self._evictor.wake()
            return call()  # the refused command has changed nothing

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        import valkey

        try:
            yield
        except (valkey.ValkeyError, OSError) as error:
            # A server that does not know a command, AUTH included, repeats its arguments.
            reason = re.split(", with args", str(error))[0].rstrip(".")
            error.args, error.__context__, error.__cause__ = (reason,), None, None
            if reason.startswith("WRONGTYPE"):  # another program's value, which a write replaces
                raise EntryError(f"cannot use an entry of the store {self}: {reason}") from None
            raise StoreError(f"cannot use the store {self}: {reason}") from None


class _Renewal:
    """Tells a store's connections when to connect anew, which looks up the server's name again."""

    demanded_at = -math.inf

    def is_due(self, connected_at: float) -> bool:
        return connected_at <= max(self.demanded_at, time.monotonic() - _CONNECTION_SECONDS)


@functools.cache
def _adapted(connection_class: Any) -> Any:
    """The client's connection, which also renews itself and sends in pieces."""

    class Connection(connection_class):  # type: ignore[misc]
        def __init__(self, *, renewal: _Renewal, **options: Any) -> None:
            self._renewal, self._connected_at = renewal, -math.inf
            super().__init__(**options)

        def connect(self) -> None:
            """The pool calls this whenever it lends the connection, and so between commands."""
            if self._renewal.is_due(self._connected_at):
                self.disconnect()
            super().connect()

        def _connect(self) -> socket.socket:
            self._connected_at = time.monotonic()
            connected: socket.socket = super()._connect()
            # Or megabytes could still be waiting in the kernel when the wait for the reply begins.
            with contextlib.suppress(OSError, AttributeError):  # not TCP, or not on this system
                connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _PIECE_BYTES)
            return connected

        def send_packed_command(self, command: Sequence[Bytes], check_health: bool = True) -> None:
            # A socket's timeout bounds a whole `sendall`. With small pieces it bounds only silence.
            pieces = [
                memoryview(part)[start : start + _PIECE_BYTES]
                for part in command
                for start in range(0, len(part), _PIECE_BYTES)
            ]
            super().send_packed_command(pieces, check_health)

    return Connection
