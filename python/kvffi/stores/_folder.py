"""A store in a folder.

An entry is one file, named by its key's hash. A `.kv` file has no expiry, and its modification time
is its last use; a `.ttl` file's modification time is its expiry. Readers take no lock. Writers take
turns on the ledger, which tells them what has to go.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from .._numbers import check_seconds
from ._ledger import DEFAULT_LIMIT, Ledger, entry_files, read_totals, size_of
from ._ranks import Listed, RankingStore, check_limit, misfit, time_of_use
from ._store import Bytes, StoreError, key_bytes

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class FolderStore(RankingStore):
    """Evicts the least recently used entries, but never one that has an expiry still to come."""

    def __init__(self, path: str, timeout: float, max_bytes: int | None) -> None:
        self._timeout, self._limit = timeout, check_limit(max_bytes)
        self._folder = Path(os.path.expanduser(path)).absolute()
        self._ledger = self._folder / "kvffi.ledger"
        self._incoming = self._folder / "kvffi.incoming"
        # The limit is recorded once, so that whoever opens the folder later has the last word.
        self._must_record_limit = self._limit is not None and os.path.isdir(self._folder)
        if self._must_record_limit:
            with contextlib.suppress(OSError), self._turn():
                pass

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
        with self._errors(), self._turn() as ledger:
            if not replace and self._find(key):
                return False
            if not self._make_room(ledger, key, size):
                return False
            while True:
                stamp = time_of_use(key) if ttl is None else time.time_ns() + int(ttl * 1e9)
                try:
                    self._write(ledger, data, stamp, path, other)
                    return True
                except OSError as error:
                    if error.errno not in _DISK_FULL:
                        raise
                    if not self._make_room_on_disk(ledger, key, size, error):
                        return False

    def take(self, key: str) -> bytes | None:
        with self._errors(), contextlib.ExitStack() as stack:
            if self._use(key) is None:  # those who poll need not queue
                return None
            with self._turn() as ledger:
                if (path := self._find(key)) is None:
                    return None
                entry = stack.enter_context(path.open("rb"))
                ledger.remove(path)
            return entry.read()

    def delete(self, key: str) -> bool:
        with self._errors():
            if self._use(key) is None:
                return False
            with self._turn() as ledger:
                if path := self._find(key):
                    ledger.remove(path)
                return path is not None

    def limit(self) -> int:
        with self._errors(), contextlib.suppress(FileNotFoundError):
            if totals := read_totals(self._ledger):
                return totals.limit
        return self._limit or DEFAULT_LIMIT

    def listing(self) -> Iterator[Listed]:
        with self._errors():
            for entry, status in entry_files(self._folder):
                if entry.name.endswith(".kv") or status.st_mtime_ns > time.time_ns():
                    read = functools.partial(self._read_head, entry.path)
                    yield Listed(entry.name[:64], status.st_size, read)

    def name_of(self, key: str) -> str:
        return hashlib.sha256(key_bytes(key)).hexdigest()

    def _read_head(self, path: str, count: int) -> bytes:
        with self._errors(), contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            return file.read(count)
        return b""

    def _paths(self, key: str) -> tuple[Path, Path]:
        name = self.name_of(key)
        return self._folder / f"{name}.kv", self._folder / f"{name}.ttl"

    def _find(self, key: str) -> Path | None:
        lasting, expiring = self._paths(key)
        with contextlib.suppress(FileNotFoundError):
            if expiring.stat().st_mtime_ns > time.time_ns():
                return expiring
        return lasting if lasting.exists() else None

    def _use(self, key: str) -> Path | None:
        """Finds an entry, with the upkeep that a read-only or busy folder can do without."""
        with contextlib.suppress(OSError):
            totals = read_totals(self._ledger)
            if totals is None or totals.next_expiry <= time.time_ns() or self._must_record_limit:
                with self._turn(wait=False):
                    pass
        path = self._find(key)
        if path and path.suffix == ".kv":
            with contextlib.suppress(OSError):
                stamp = time_of_use(key)  # finer than the kernel's own
                if not stamp <= path.stat().st_mtime_ns <= time.time_ns():
                    os.utime(path, ns=(stamp, stamp))
        return path

    @contextlib.contextmanager
    def _turn(self, wait: bool = True) -> Iterator[Ledger]:
        """Excludes other writers, and first clears away what has expired or was half written."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(_open_private(self._ledger, os.O_RDWR | os.O_CREAT), "r+b", buffering=0) as file:
            try:
                _lock(file.fileno(), self._timeout if wait else 0)
                self._incoming.unlink(missing_ok=True)
                ledger = Ledger(self._folder, file)
                if self._limit is not None and (self._must_record_limit or ledger.is_new):
                    ledger.limit = self._limit
                try:
                    ledger.expire()
                    yield ledger
                except OSError:  # unlike an interrupt, this comes where the ledger is true
                    ledger.close()
                    raise
                ledger.close()
                self._must_record_limit = False
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough once a thread has forked

    def _write(self, ledger: Ledger, data: Bytes, stamp: int, path: Path, other: Path) -> None:
        with ledger.adding(path, memoryview(data).nbytes, stamp):
            try:
                with open(self._incoming, "xb", opener=_open_private) as incoming:
                    incoming.write(data)
                os.utime(self._incoming, ns=(stamp, stamp))
                ledger.remove(other)
                replaced = size_of(path)
                self._incoming.replace(path)
            except BaseException:
                self._incoming.unlink(missing_ok=True)
                raise
            if replaced is not None:
                ledger.note_removal(path, replaced)

    def _make_room(self, ledger: Ledger, key: str, size: int) -> bool:
        if ledger.used + size <= ledger.limit:
            return True
        lasting, expiring = self._paths(key)
        held = ledger.expiring_bytes() - (size_of(expiring) or 0)
        if held + size > ledger.limit:
            raise OSError(misfit(size, ledger.limit, held))
        replaced = (size_of(lasting) or 0) + (size_of(expiring) or 0)
        return ledger.evict_down_to(ledger.limit + replaced - size, key, sparing=lasting)

    def _make_room_on_disk(self, ledger: Ledger, key: str, size: int, error: OSError) -> bool:
        """The disk has filled before the limit. Raises `error` if no eviction could help."""
        lasting = self._paths(key)[0]
        held = ledger.expiring_bytes() + (size_of(lasting) or 0)
        evictable = ledger.used - held
        # A quota does not show as a lack of free space, so at least one entry goes each time.
        missing = max(1, size - shutil.disk_usage(self._folder).free)
        if missing > evictable:
            raise error
        return ledger.evict_down_to(ledger.used - missing, key, sparing=lasting)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = "it is not a folder" if self._folder.is_file() else error.strerror or error
            raise StoreError(f"cannot use the store {self}: {reason}") from error


def _open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _lock(file: int, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while True:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"another writer has held it for {timeout:g} s") from None
            time.sleep(0.0005)
