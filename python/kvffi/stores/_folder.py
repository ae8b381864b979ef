"""A store in a folder.

An entry is one file, named by its key's hash. A `.kv` file has no expiry, and its modification time
is its last use; a `.ttl` file's modification time is its expiry. Readers take no lock. Writers take
turns on the ledger, which tells them what has to go. `_privacy` decides where the entries lie.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import shutil
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._numbers import check_seconds
from ._ledger import DEFAULT_LIMIT, FLAT, KV, NESTED, TTL, Ledger, entry_files, read_totals, size_of
from ._privacy import INCOMING, LEDGER, Layout, layout_of, make_private, move_entries_down
from ._ranks import Listed, RankingStore, check_limit, misfit, time_of_use
from ._store import Bytes, EntryError, StoreError, key_bytes

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_DAMAGED = (errno.EIO, errno.ELOOP, errno.EBADMSG, errno.EUCLEAN)
_STUCK = (*_DAMAGED, errno.EACCES, errno.EPERM, errno.EBUSY, errno.ETXTBSY, errno.EISDIR)


class FolderStore(RankingStore):
    """Evicts the least recently used entries, but never one that has an expiry still to come."""

    def __init__(self, path: str, timeout: float, max_bytes: int | None, name: str = "") -> None:
        """Messages show `name` in place of the path, if it is given."""
        self._timeout, self._limit = timeout, check_limit(max_bytes)
        self._folder = Path(os.path.expanduser(path)).absolute()
        self._name, self._ledger = name, self._folder / LEDGER
        # The limit is recorded once, so that a later opener can change it.
        self._must_record_limit = self._limit is not None and os.path.isdir(self._folder)
        if self._must_record_limit:
            with contextlib.suppress(OSError), self._turn():
                pass

    def __str__(self) -> str:
        name = self._name or str(self._folder)
        return name if name.isprintable() else ascii(name)

    def get(self, key: str) -> bytes | None:
        with self._errors():
            for _ in range(2):  # it may move to the subfolder once
                if (path := self._use([key])[0]) is None:
                    break
                with contextlib.suppress(FileNotFoundError), self._blaming_entry():
                    return Path(path).read_bytes()
        return None

    def each_exists(self, keys: Sequence[str]) -> list[bool]:
        with self._errors():
            return [path is not None for path in self._use(keys)]

    def put(self, key: str, data: Bytes, *, ttl: float | None = None, replace: bool = True) -> bool:
        check_seconds("ttl", ttl, optional=True)
        size = memoryview(data).nbytes
        name = self.name_of(key)
        with self._errors(), self._turn() as ledger:
            lasting, expiring = self._paths(ledger, key)
            path, other = (lasting, expiring) if ttl is None else (expiring, lasting)
            if not replace and _find(layout_of(self._folder), name):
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
        if not self.exists(key):  # so that polling does not wait for the writers' lock
            return None
        with self._errors(), contextlib.ExitStack() as stack:
            with self._turn() as ledger:
                if (found := _find(layout_of(self._folder), self.name_of(key))) is None:
                    return None
                with self._blaming_entry():
                    entry = stack.enter_context(open(found[0], "rb"))
                    ledger.remove(Path(found[0]))
            with self._blaming_entry():
                return entry.read()

    def delete(self, key: str) -> bool:
        if not self.exists(key):
            return False
        with self._errors(), self._turn() as ledger:
            if found := _find(layout_of(self._folder), self.name_of(key)):
                with self._blaming_entry():
                    ledger.remove(Path(found[0]))
            return found is not None

    def limit(self) -> int:
        with self._errors(), contextlib.suppress(FileNotFoundError):
            if totals := read_totals(self._ledger):
                return totals.limit
        return self._limit or DEFAULT_LIMIT

    def listing(self) -> Iterator[Listed]:
        with self._errors():
            layout = layout_of(self._folder)
            files = {
                entry.name: (entry.path, status)
                for place in dict.fromkeys([layout.folder, layout.home])
                for entry, status in entry_files(place)
            }
        for name, (path, status) in files.items():
            if name.endswith(KV) or status.st_mtime_ns > time.time_ns():
                yield Listed(name[:64], status.st_size, functools.partial(self._read_head, path))

    def name_of(self, key: str) -> str:
        return hashlib.sha256(key_bytes(key)).hexdigest()

    def _read_head(self, path: str, count: int) -> bytes:
        with (
            self._errors(),
            contextlib.suppress(FileNotFoundError, EntryError),
            self._blaming_entry(),
            open(path, "rb") as file,
        ):
            return file.read(count)
        return b""

    def _paths(self, ledger: Ledger, key: str) -> tuple[Path, Path]:
        name = self.name_of(key)
        return ledger.home / (name + KV), ledger.home / (name + TTL)

    def _use(self, keys: Sequence[str]) -> list[str | None]:
        """Finds the entries' files, and notes their use."""
        names = [self.name_of(key) for key in keys]
        try:
            layout = self._keep_up()
        except FileNotFoundError:
            return [None] * len(keys)
        paths: list[str | None] = []
        for key, name in zip(keys, names, strict=True):
            path, modified = _find(layout, name) or (None, 0)
            stamp = time_of_use(key)  # finer than the kernel's own
            if path and path.endswith(KV) and not stamp <= modified <= time.time_ns():
                with contextlib.suppress(OSError):
                    os.utime(path, ns=(stamp, stamp))
            paths.append(path)
        return paths

    def _keep_up(self) -> Layout:
        """Does a reader's share of the upkeep, which a read-only or busy folder can do without."""
        layout = layout_of(self._folder)
        with contextlib.suppress(OSError):
            totals = read_totals(self._ledger)
            if (
                totals is None
                or totals.next_expiry <= time.time_ns()
                or self._must_record_limit
                or not layout.is_private
                or (layout.is_nested and totals.mark != NESTED)
            ):
                with self._turn(wait=False):
                    return layout_of(self._folder)
        return layout

    @contextlib.contextmanager
    def _turn(self, wait: bool = True) -> Iterator[Ledger]:
        """Excludes other writers, and first clears away what has expired or was half written."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(_open_private(self._ledger, os.O_RDWR | os.O_CREAT), "r+b", buffering=0) as file:
            try:
                _lock(file.fileno(), self._timeout if wait else 0)
                layout = make_private(self._folder, os.fstat(file.fileno()))
                (layout.home / INCOMING).unlink(missing_ok=True)
                ledger = Ledger(layout.home, file, NESTED if layout.is_nested else FLAT)
                if self._limit is not None and (self._must_record_limit or ledger.is_new):
                    ledger.limit = self._limit
                if layout.is_nested and not ledger.was_indexed:
                    # The subfolder is new, a move was cut short, or an earlier release has written.
                    move_entries_down(layout)
                    ledger.recount()
                try:
                    ledger.expire()
                    yield ledger
                except OSError:  # unlike an interrupt, this leaves the ledger consistent
                    ledger.close()
                    raise
                ledger.close()
                self._must_record_limit = False
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough once a thread has forked

    def _write(self, ledger: Ledger, data: Bytes, stamp: int, path: Path, other: Path) -> None:
        incoming = ledger.home / INCOMING
        with ledger.adding(path, memoryview(data).nbytes, stamp):
            try:
                with open(incoming, "xb", opener=_open_private) as file:
                    file.write(data)
                os.utime(incoming, ns=(stamp, stamp))
                with self._blaming_entry():
                    ledger.remove(other)
                    if path.is_dir():  # as a repair of the file system can leave it
                        with contextlib.suppress(OSError):
                            path.rmdir()
                    replaced = size_of(path)
                    incoming.replace(path)
            except BaseException:
                incoming.unlink(missing_ok=True)
                raise
            if replaced is not None:
                ledger.note_removal(path, replaced)

    def _make_room(self, ledger: Ledger, key: str, size: int) -> bool:
        if ledger.used + size <= ledger.limit:
            return True
        lasting, expiring = self._paths(ledger, key)
        held = ledger.expiring_bytes() - (size_of(expiring) or 0)
        if held + size > ledger.limit:
            raise OSError(misfit(size, ledger.limit, held))
        replaced = (size_of(lasting) or 0) + (size_of(expiring) or 0)
        return ledger.evict_down_to(ledger.limit + replaced - size, key, sparing=lasting)

    def _make_room_on_disk(self, ledger: Ledger, key: str, size: int, error: OSError) -> bool:
        """The disk has filled before the limit. Raises `error` if no eviction could help."""
        lasting = self._paths(ledger, key)[0]
        held = ledger.expiring_bytes() + (size_of(lasting) or 0)
        evictable = ledger.used - held
        # A quota does not show as a lack of free space, so at least one entry goes each time.
        missing = max(1, size - shutil.disk_usage(self._folder).free)
        if missing > evictable:
            raise error
        return ledger.evict_down_to(ledger.used - missing, key, sparing=lasting)

    @contextlib.contextmanager
    def _blaming_entry(self) -> Iterator[None]:
        """For calls on one entry's file, once the folder itself has answered."""
        try:
            yield
        except OSError as error:
            if error.errno not in _STUCK:
                raise
            raise EntryError(f"cannot use an entry of the store {self}: {error.strerror}") from None

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except OSError as error:
            is_file = os.path.isfile(self._folder)
            reason = "it is not a folder" if is_file else error.strerror or error
            cause = None if self._name else error  # it has the path
            raise StoreError(f"cannot use the store {self}: {reason}") from cause


def _find(layout: Layout, name: str) -> tuple[str, int] | None:
    """An entry's path and modification time. What is no sound file counts as missing."""
    for place in layout.places():
        for suffix in (TTL, KV):
            try:
                status = os.stat(path := f"{place}/{name}{suffix}")
            except OSError as error:
                if error.errno != errno.ENOENT and error.errno not in _DAMAGED:
                    raise
                continue
            has_expired = suffix == TTL and status.st_mtime_ns <= time.time_ns()
            if stat.S_ISREG(status.st_mode) and not has_expired and layout.trusts(status):
                return path, status.st_mtime_ns
    return None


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
