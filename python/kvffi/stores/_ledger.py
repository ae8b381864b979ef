"""A folder's ledger: its limit, the bytes used, and which entries are the next to go.

docs/formats.md specifies the file. After a line of totals it has an *index*: two binary heaps of
(stamp, name), one for the entries that last and one for those that expire. Readers raise an entry's
stamp without a lock, and removed entries leave their records behind, so a record is checked against
its file when it reaches the top. The index is only an aid. Whenever it cannot be trusted, as after
a crash or a write by an earlier release, the folder is scanned once something has to go.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ._ranks import LARGEST, outranks

LASTING, EXPIRING = 0, 1
SUFFIXES = KV, TTL = ".kv", ".ttl"
DEFAULT_LIMIT = 10 << 30
ENTRY_NAME = re.compile(rf"[0-9a-f]{{64}}(\{KV}|\{TTL})")  # other files are left alone
# The character after the limit says which entries the index describes: those beside the ledger,
# those in the subfolder, or none. A release reads all three as a space, and voids an unknown one.
FLAT, NESTED, VOID = b"\t", b"\v", b" "

_RETRY_NANOSECONDS = 60 * 10**9  # for an expired entry that cannot be deleted
_LINE_BYTES = 64
_COUNTS = struct.Struct("<4Q")  # records in each heap, those without a file, bytes that expire
_RECORD = struct.Struct("<q32s")
_FIRST_RECORD = _LINE_BYTES + _COUNTS.size


class Totals(NamedTuple):
    """After a crash they may overstate `used` or be early with `next_expiry`, never the reverse."""

    limit: int
    used: int
    next_expiry: int  # in nanoseconds
    mark: bytes


class Record(NamedTuple):
    stamp: int
    digest: bytes


class _StuckError(OSError):
    """The entry at the top of a heap cannot be examined or deleted."""


def parse_totals(line: bytes) -> Totals | None:
    fields = line[:_LINE_BYTES].split()
    sound = len(fields) == 3 and all(field.isdigit() for field in fields)
    return Totals(int(fields[0]), int(fields[1]), int(fields[2]), line[20:21]) if sound else None


def read_totals(path: Path) -> Totals | None:
    """Without the lock. None if the ledger is damaged."""
    with path.open("rb", buffering=0) as file:
        return parse_totals(file.read(_LINE_BYTES))


def entry_files(folder: Path) -> Iterator[tuple[os.DirEntry[str], os.stat_result]]:
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if ENTRY_NAME.fullmatch(entry.name)]
    for entry in entries:
        try:
            status = entry.stat(follow_symlinks=False) if entry.is_file() else None
        except OSError:  # it has gone, or is damaged
            continue
        if status:
            yield entry, status


def size_of(path: Path) -> int | None:
    try:
        return path.lstat().st_size
    except FileNotFoundError:
        return None


class _Heap:
    """One of the two heaps, whose records alternate in the file."""

    def __init__(self, file: BinaryIO, kind: int, count: int) -> None:
        self._file, self._kind, self.count = file, kind, count

    def __getitem__(self, place: int) -> Record:
        self._seek(place)
        return Record(*_RECORD.unpack(self._file.read(_RECORD.size).ljust(_RECORD.size, b"\0")))

    def __setitem__(self, place: int, record: Record) -> None:
        self._seek(place)
        if self._file.write(_RECORD.pack(*record)) != _RECORD.size:
            raise OSError("there is no room for the ledger")

    def push(self, record: Record) -> None:
        place = self.count
        while place > 0 and (parent := self[(place - 1) // 2]) > record:
            self[place], place = parent, (place - 1) // 2
        self[place] = record
        self.count += 1

    def pop(self) -> None:
        self.count -= 1
        last, self[self.count] = self[self.count], Record(0, b"")  # leaves no trace of a name
        if self.count:
            self.replace_top(last)

    def replace_top(self, record: Record) -> None:
        place = 0
        while children := range(2 * place + 1, min(2 * place + 3, self.count)):
            least, child = min((self[child], child) for child in children)
            if least >= record:
                break
            self[place], place = least, child
        self[place] = record

    def _seek(self, place: int) -> None:
        self._file.seek(_FIRST_RECORD + (2 * place + self._kind) * _RECORD.size)


class Ledger:
    """For the one writer that has locked `file`. Unless `close` follows, the index is void."""

    def __init__(self, home: Path, file: BinaryIO, mark: bytes) -> None:
        self.home, self._file, self._mark = home, file, mark
        head = file.read(_FIRST_RECORD)
        totals = parse_totals(head)
        self.is_new = totals is None
        self.limit, self.used, self._next_expiry, found = totals or (DEFAULT_LIMIT, 0, 0, VOID)
        self.was_indexed = found == mark
        counts: tuple[int, ...] = _COUNTS.unpack(head[_LINE_BYTES:].ljust(_COUNTS.size, b"\0"))
        self._heaps = [_Heap(file, kind, counts[kind]) for kind in (LASTING, EXPIRING)]
        self._num_stale, self._expiring_bytes = counts[2:]
        self._rebuilt: io.BytesIO | None = None  # kept in memory for now, as the disk may be full
        least_size = _FIRST_RECORD + (2 * max(counts[:2]) - 1) * _RECORD.size
        is_whole = not self.is_new and os.fstat(file.fileno()).st_size >= least_size
        self._indexed = is_whole and self.was_indexed
        self._write_totals(VOID)

    def close(self) -> None:
        if self._indexed:
            soonest = self._heaps[EXPIRING]
            self._next_expiry = max(0, soonest[0].stamp) if soonest.count else LARGEST
            with contextlib.suppress(OSError), self._changing_index():
                self._write_index()
        self._write_totals(self._mark if self._indexed else VOID)

    def recount(self) -> None:
        self._indexed, self._next_expiry = False, 0
        self._need_index()

    def expire(self) -> None:
        now = time.time_ns()
        if self._next_expiry > now:
            return
        self._need_index()
        while self._heaps[EXPIRING].count and self._heaps[EXPIRING][0].stamp <= now:
            try:
                if self._check_top(EXPIRING):
                    self._remove_top(EXPIRING)
            except _StuckError:
                heap = self._heaps[EXPIRING]
                with self._changing_index():
                    heap.replace_top(Record(now + _RETRY_NANOSECONDS, heap[0].digest))

    def expiring_bytes(self) -> int:
        self._need_index()
        return self._expiring_bytes

    def evict_down_to(self, most: int, key: str, sparing: Path) -> bool:
        """Makes room for `key`, until `most` bytes are used at most. Returns whether it could.

        Entries that cannot be deleted are passed over, and raise only if nothing else is left.
        """
        self._need_index()
        spared, stuck = [], None
        while self.used > most and (heap := self._heaps[LASTING]).count:
            top = heap[0]
            try:
                if not self._check_top(LASTING):
                    continue
                if outranks(top.stamp, key):
                    break
                if self._path(LASTING, top) != sparing:
                    self._remove_top(LASTING)
                    continue
            except _StuckError as error:
                stuck = error
            spared.append((heap, top))
            with self._changing_index():
                heap.pop()
        nothing_left = not self._heaps[LASTING].count
        for heap, record in spared:
            with self._changing_index():
                heap.push(record)
        if self.used > most and nothing_left and stuck:
            raise OSError(f"it is full, and its entries cannot be deleted: {stuck.strerror}")
        if self.used > most and nothing_left and self._rebuilt is None:
            self._indexed = False  # it has lost records
            return self.evict_down_to(most, key, sparing)
        return self.used <= most

    @contextlib.contextmanager
    def adding(self, path: Path, size: int, stamp: int) -> Iterator[None]:
        """Counts an entry before the block writes it, so that a crash cannot hide it."""
        kind = SUFFIXES.index(path.suffix)
        self.used += size
        if kind == EXPIRING:
            self._next_expiry = min(self._next_expiry, stamp)
        try:
            self._write_totals(VOID)
            yield
        except OSError:
            self.used -= size
            raise
        if self._indexed:
            self._expiring_bytes += size if kind == EXPIRING else 0
            with contextlib.suppress(OSError), self._changing_index():
                self._heaps[kind].push(Record(stamp, bytes.fromhex(path.stem)))
        if self._indexed and 2 * self._num_stale > sum(heap.count for heap in self._heaps) + 1000:
            self._indexed = False  # most records are of removed entries, so rebuild it
            self._need_index()

    def remove(self, path: Path) -> None:
        if (size := size_of(path)) is not None:
            path.unlink(missing_ok=True)
            self.note_removal(path, size)

    def note_removal(self, path: Path, size: int) -> None:
        self.used = max(0, self.used - size)
        self._num_stale += 1
        if path.suffix == SUFFIXES[EXPIRING]:
            self._expiring_bytes = max(0, self._expiring_bytes - size)

    def _path(self, kind: int, record: Record) -> Path:
        return self.home / (record.digest.hex() + SUFFIXES[kind])

    def _check_top(self, kind: int) -> bool:
        """Whether the heap's first record is true. If not, it is corrected."""
        top = self._heaps[kind][0]
        try:
            stamp = _stamp_of(self._path(kind, top).lstat())
        except FileNotFoundError:
            self._drop_top(kind)
            return False
        except OSError as error:
            raise _StuckError(error.errno, error.strerror) from error
        if stamp != top.stamp:
            with self._changing_index():
                self._heaps[kind].replace_top(Record(stamp, top.digest))
        return stamp == top.stamp

    def _remove_top(self, kind: int) -> None:
        try:
            self.remove(self._path(kind, self._heaps[kind][0]))
        except OSError as error:
            raise _StuckError(error.errno, error.strerror) from error
        self._drop_top(kind)

    def _drop_top(self, kind: int) -> None:
        if self._num_stale == 0:  # someone else has deleted files, so the totals are wrong too
            self._indexed = False
            return self._need_index()
        with self._changing_index():
            self._heaps[kind].pop()
        self._num_stale -= 1

    @contextlib.contextmanager
    def _changing_index(self) -> Iterator[None]:
        self._indexed = False
        yield
        self._indexed = True

    def _need_index(self) -> None:
        if self._indexed:
            return
        records: tuple[list[Record], list[Record]] = [], []
        sizes = [0, 0]
        for entry, status in entry_files(self.home):
            kind = SUFFIXES.index(entry.name[64:])
            records[kind].append(Record(_stamp_of(status), bytes.fromhex(entry.name[:64])))
            sizes[kind] += status.st_size
        self._rebuilt = io.BytesIO()
        self._heaps = [_Heap(self._rebuilt, kind, len(own)) for kind, own in enumerate(records)]
        for heap, own in zip(self._heaps, records, strict=True):
            for place, record in enumerate(sorted(own)):  # a sorted list is a heap
                heap[place] = record
        self.used, self._expiring_bytes, self._num_stale = sum(sizes), sizes[EXPIRING], 0
        self._indexed = True

    def _write_index(self) -> None:
        counts = [heap.count for heap in self._heaps]
        data = _COUNTS.pack(*counts, self._num_stale, self._expiring_bytes)
        if self._rebuilt is not None:
            data += self._rebuilt.getbuffer()[_FIRST_RECORD:]
            self._file.truncate(_LINE_BYTES + len(data))
        if os.pwrite(self._file.fileno(), data, _LINE_BYTES) != len(data):
            raise OSError("there is no room for the ledger")

    def _write_totals(self, mark: bytes) -> None:
        line = b"%20d%b%20d %21d\n" % (self.limit, mark, self.used, self._next_expiry)
        os.pwrite(self._file.fileno(), line, 0)


def _stamp_of(status: os.stat_result) -> int:
    return max(0, min(status.st_mtime_ns, LARGEST))
