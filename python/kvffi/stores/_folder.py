"""A store in a folder.

An entry is one file, named by its key's hash. A `.kv` file has no expiry, and its modification time
is its last use; a `.ttl` file's modification time is its expiry. Readers take no lock. Writers take
turns on the ledger, which spares them a scan of the folder until something has to go.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from .._numbers import check_seconds, integer
from ._store import Bytes, Store, StoreError, key_bytes

_DEFAULT_LIMIT = 10 << 30
_NEVER = 2**63 - 1
_ENTRY = re.compile(r"[0-9a-f]{64}\.(kv|ttl)")  # other files in the folder are left alone


@dataclasses.dataclass
class _Ledger:
    """After a crash it may overstate `used` or be early with `next_expiry`, never the reverse."""

    limit: int = _DEFAULT_LIMIT
    used: int = 0
    next_expiry: int = 0  # in nanoseconds; so a new or damaged ledger calls for a sweep

    @classmethod
    def read(cls, file: int) -> _Ledger:
        fields = os.pread(file, 64, 0).split()
        sound = len(fields) == 3 and all(field.isdigit() for field in fields)
        return cls(*map(int, fields)) if sound else cls()

    def write(self, file: int) -> None:
        os.pwrite(file, b"%20d %20d %21d\n" % (self.limit, self.used, self.next_expiry), 0)


class FolderStore(Store):
    """Evicts the least recently used entries, but never one that has an expiry still to come."""

    def __init__(self, path: str, timeout: float, max_bytes: int | None) -> None:
        if max_bytes is not None and not 0 < integer("max_bytes", max_bytes) <= _NEVER:
            raise ValueError(f"the size limit must be from 1 to 2**63 - 1, but is {max_bytes}")
        self._folder = Path(os.path.expanduser(path)).absolute()
        self._ledger = self._folder / "kvffi.ledger"
        self._incoming = self._folder / "kvffi.incoming"
        self._timeout, self._limit = timeout, max_bytes

    def __str__(self) -> str:
        name = str(self._folder)
        return name if name.isprintable() else ascii(name)

    def get(self, key: str) -> bytes | None:
        with self._errors(), contextlib.suppress(FileNotFoundError):
            if path := self._use(key):
                return path.read_bytes()
        return None

    def exists(self, key: str) -> bool:
        with self._errors():
            return self._use(key) is not None

    def put(self, key: str, data: Bytes, *, ttl: float | None = None, replace: bool = True) -> bool:
        check_seconds("ttl", ttl, optional=True)
        size = memoryview(data).nbytes
        lasting, expiring = self._paths(key)
        path, other = (lasting, expiring) if ttl is None else (expiring, lasting)
        with self._errors(), self._turn() as (file, ledger):
            if not replace and self._find(key):
                return False
            self._make_room(ledger, size, replacing=(path, other))
            stamp = time.time_ns() + int((ttl or 0) * 1e9)
            if ttl is not None:
                ledger.next_expiry = min(ledger.next_expiry, stamp)
            ledger.used += size
            ledger.write(file)
            try:
                with open(self._incoming, "xb", opener=_open_private) as incoming:
                    incoming.write(data)
                os.utime(self._incoming, ns=(stamp, stamp))
                replaced = _size(path) + _size(other)
                other.unlink(missing_ok=True)
                self._incoming.replace(path)
            except BaseException:
                self._incoming.unlink(missing_ok=True)
                raise
            ledger.used -= replaced
        return True

    def take(self, key: str) -> bytes | None:
        with self._errors(), contextlib.ExitStack() as stack:
            if self._use(key) is None:  # those who poll need not queue
                return None
            with self._turn() as (_, ledger):
                if (path := self._find(key)) is None:
                    return None
                entry = stack.enter_context(path.open("rb"))
                _remove(path, ledger)
            return entry.read()

    def delete(self, key: str) -> bool:
        with self._errors():
            if self._use(key) is None:
                return False
            with self._turn() as (_, ledger):
                if path := self._find(key):
                    _remove(path, ledger)
                return path is not None

    def _paths(self, key: str) -> tuple[Path, Path]:
        name = hashlib.sha256(key_bytes(key)).hexdigest()
        return self._folder / f"{name}.kv", self._folder / f"{name}.ttl"

    def _find(self, key: str) -> Path | None:
        lasting, expiring = self._paths(key)
        with contextlib.suppress(FileNotFoundError):
            if expiring.stat().st_mtime_ns > time.time_ns():
                return expiring
        return lasting if lasting.exists() else None

    def _use(self, key: str) -> Path | None:
        """Finds an entry, with the upkeep that a read-only or busy folder can do without."""
        with contextlib.suppress(OSError), self._ledger.open("rb", buffering=0) as file:
            if _Ledger.read(file.fileno()).next_expiry <= time.time_ns():
                with self._turn(wait=False):
                    pass
        path = self._find(key)
        if path and path.suffix == ".kv":
            with contextlib.suppress(OSError):
                now = time.time_ns()  # finer than the kernel's own stamp
                os.utime(path, ns=(now, now))
        return path

    @contextlib.contextmanager
    def _turn(self, wait: bool = True) -> Iterator[tuple[int, _Ledger]]:
        """Excludes other writers, and first clears away what has expired or was half written."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = _open_private(self._ledger, os.O_RDWR | os.O_CREAT)
        try:
            _lock(file, self._timeout if wait else 0)
            self._incoming.unlink(missing_ok=True)
            ledger = _Ledger.read(file)
            ledger.limit = self._limit or ledger.limit
            if ledger.next_expiry <= time.time_ns():
                self._sweep(ledger)
            yield file, ledger
            ledger.write(file)
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough once another thread has forked
            os.close(file)

    def _sweep(self, ledger: _Ledger) -> list[tuple[int, int, str]]:
        """Removes what has expired, and recounts. Returns (last use, size, path) of what may go."""
        ledger.used, ledger.next_expiry, evictable = 0, _NEVER, []
        with os.scandir(self._folder) as listing:
            entries = [entry for entry in listing if _ENTRY.fullmatch(entry.name)]
        for entry in entries:
            status = entry.stat(follow_symlinks=False)
            if entry.name.endswith(".kv"):
                evictable.append((status.st_mtime_ns, status.st_size, entry.path))
            elif status.st_mtime_ns > time.time_ns():
                ledger.next_expiry = min(ledger.next_expiry, status.st_mtime_ns)
            else:
                os.unlink(entry.path)
                continue
            ledger.used += status.st_size
        return evictable

    def _make_room(self, ledger: _Ledger, size: int, replacing: tuple[Path, Path]) -> None:
        if ledger.used + size <= ledger.limit:
            return
        evictable = sorted(e for e in self._sweep(ledger) if Path(e[2]) not in replacing)
        replaced = sum(map(_size, replacing))
        held = ledger.used - replaced - sum(entry_size for _, entry_size, _ in evictable)
        if held + size > ledger.limit:
            raise OSError(
                f"an entry of {size:,} bytes does not fit its limit of {ledger.limit:,}"
                + (f", of which {held:,} await collection" if held else "")
            )
        if ledger.used - replaced + size <= ledger.limit:
            return
        for _, _, path in evictable:
            _remove(Path(path), ledger)
            if ledger.used - replaced + size <= ledger.limit * 0.9:  # saves a scan for each put
                break

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = "it is not a folder" if self._folder.is_file() else error.strerror or error
            raise StoreError(f"cannot use the store {self}: {reason}") from error


def _open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _size(path: Path) -> int:
    try:
        return path.lstat().st_size
    except FileNotFoundError:
        return 0


def _remove(path: Path, ledger: _Ledger) -> None:
    size = _size(path)
    path.unlink(missing_ok=True)
    ledger.used = max(0, ledger.used - size)


def _lock(file: int, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while True:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"another writer has held it for {timeout:g} s") from None
            time.sleep(0.0005)
