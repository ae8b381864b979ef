"""Reads and writes runs of blocks in a dump, with no cache involved."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import stat
import tempfile
from collections.abc import Iterator

import numpy as np

from ..errors import SnapshotError
from . import _tiles
from ._anchors import anchors
from ._config import GROUP, GROUP_BYTES, LENGTH_BYTES, NO_PAYLOAD, Config
from ._tiles import Values


@dataclasses.dataclass
class Dump:
    """An open file. Rows are float16 `[token, head, channel]`, and `start` begins a block."""

    file: int
    name: str
    config: Config
    tokens: int

    def read(self, layer: int, start: int, end: int) -> tuple[Values, Values, Values]:
        """One layer's keys, values and `[token, query head]` importance."""
        c, count = self.config, end - start
        first, blocks = start // c.block_len, c.blocks(count)
        tiles = np.empty((c.kv_head_num, blocks, 2, c.tile_bytes), np.uint8)
        for head in range(c.kv_head_num):
            self._read_at(c.tiles_at(self.tokens, layer, head, first), tiles[head])
        importance = np.empty((count, c.q_head_num), "<f2")
        self._read_at(c.importance_at(self.tokens, layer, first), importance)
        k = _tiles.decode(c, tiles[:, :, 0], (c.block_len, c.head_dim))
        v = _tiles.decode(c, tiles[:, :, 1], (c.head_dim, c.block_len)).swapaxes(2, 3)
        k, v = (to_half(x.reshape(c.kv_head_num, -1, c.head_dim)[:, :count]) for x in (k, v))
        if not all(map(is_finite, (k, v, importance))):
            raise SnapshotError(
                f"{self.name} holds an infinity or a NaN in layer {layer}: it is damaged, or the "
                "config is not the one it was written with"
            )
        return k.swapaxes(0, 1), v.swapaxes(0, 1), importance

    def write(self, layer: int, start: int, k: Values, v: Values, importance: Values) -> None:
        """Writes what `read` returns, and the anchors of its blocks."""
        c, count = self.config, len(k)
        first = start // c.block_len
        k, v, importance = (_in_blocks(rows, c.block_len) for rows in (k, v, importance))
        k_tiles = _tiles.encode(c, k.transpose(2, 0, 1, 3))
        v_tiles = _tiles.encode(c, v.transpose(2, 0, 3, 1))
        if c.kv_type == "Q4_0" and (used := count % c.block_len):
            # KTransformers never encodes the unused key rows, so they lack even a zero's code.
            k_tiles[:, -1, used * c.head_dim // GROUP * GROUP_BYTES :] = 0
        for head, tiles in enumerate(np.stack([k_tiles, v_tiles], axis=2)):
            self._write_at(c.tiles_at(self.tokens, layer, head, first), tiles)
        self._write_at(c.importance_at(self.tokens, layer, first), importance)
        stored = _tiles.decode(c, k_tiles, (c.block_len, c.head_dim)).swapaxes(0, 1)
        self._write_at(c.anchors_at(layer, first), anchors(c, stored, importance))

    def _read_at(self, offset: int, into: Values) -> None:
        if os.preadv(self.file, [into.data], offset) != into.nbytes:
            raise SnapshotError(f"{self.name} was cut short while it was being read")

    def _write_at(self, offset: int, array: Values) -> None:
        rest = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        while rest:
            written = os.pwrite(self.file, rest, offset)
            rest, offset = rest[written:], offset + written


def to_half(array: Values) -> Values:
    """What is too large becomes infinite, for the caller to refuse."""
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(np.float16, copy=False)


def is_finite(halves: Values) -> bool:
    # Several times faster than np.isfinite, which has no vector loop for float16.
    return bool((halves.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7C00)


def _in_blocks(rows: Values, block_len: int) -> Values:
    padding = [(0, -len(rows) % block_len)] + [(0, 0)] * (rows.ndim - 1)
    return np.pad(rows, padding).reshape(-1, block_len, *rows.shape[1:])


@contextlib.contextmanager
def opened(path: str) -> Iterator[int]:
    """A regular file's descriptor, for reading."""
    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not make us wait
    try:
        _check_regular(path, os.fstat(file).st_mode)
        yield file
    finally:
        os.close(file)


@contextlib.contextmanager
def reading(path: str, config: Config) -> Iterator[Dump]:
    """Opens a dump. Its size is all that can show a wrong config, so that is checked first."""
    with opened(path) as file:
        tokens = int.from_bytes(os.pread(file, LENGTH_BYTES, 0), "little", signed=True)
        if reason := _misfit(config, tokens, os.fstat(file).st_size):
            raise SnapshotError(f"{path} cannot be loaded as a KTransformers dump: {reason}")
        yield Dump(file, path, config, tokens)


def _misfit(config: Config, tokens: int, size: int) -> str | None:
    capacity = config.max_block_num * config.block_len
    if size < LENGTH_BYTES:
        return f"it has only {size} bytes"
    if not 0 <= tokens <= capacity:
        return (
            f"it claims {tokens:,} tokens, but the config's max_block_num and block_len allow 0 to "
            f"{capacity:,}"
        )
    expected = config.file_bytes(tokens)
    if size == expected:
        return None
    if size == dataclasses.replace(config, kv_type="Q8_0").file_bytes(tokens):
        return f"it has the size of a Q8_0 dump. {NO_PAYLOAD}"
    per_block = config.layer_num * (config.anchors_at(0, 1) - LENGTH_BYTES)
    blocks, rest = divmod(size - expected, per_block)
    other_type = "F16" if config.kv_type == "Q4_0" else "Q4_0"
    hint = ""
    if size == dataclasses.replace(config, kv_type=other_type).file_bytes(tokens):
        hint = f" (a kv_type of {other_type} would fit)"
    elif rest == 0 and config.max_block_num + blocks >= max(1, config.blocks(tokens)):
        hint = f" (a max_block_num of {config.max_block_num + blocks} would fit)"
    return (
        f"its {tokens:,} tokens take {expected:,} bytes with this config, but it has {size:,}; it "
        f"is cut short or was written with another config{hint}"
    )


@contextlib.contextmanager
def writing(path: str, config: Config, tokens: int) -> Iterator[Dump]:
    """A dump of zeros, which replaces `path` once the block has ended and the bytes are on disk."""
    size, target = config.file_bytes(tokens), os.path.realpath(path)
    if size >= 2**63:
        raise ValueError(f"this config makes a dump of {size:,} bytes; lower its max_block_num")
    with contextlib.suppress(FileNotFoundError):
        _check_regular(path, os.stat(path).st_mode)
    try:
        with contextlib.ExitStack() as stack:
            folder = os.open(os.path.dirname(target), os.O_RDONLY)
            stack.callback(os.close, folder)
            file, draft = tempfile.mkstemp(".tmp", ".kvffi-", os.path.dirname(target))
            stack.callback(os.close, file)
            try:
                os.pwrite(file, tokens.to_bytes(LENGTH_BYTES, "little"), 0)
                os.ftruncate(file, size)
                yield Dump(file, path, config, tokens)
                os.fsync(file)
                os.replace(draft, target)
            except BaseException:
                os.unlink(draft)
                raise
            os.fsync(folder)
    except OSError as error:  # the draft's name means nothing to the caller
        raise OSError(error.errno, error.strerror, path) from None


def _check_regular(path: str, mode: int) -> None:
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a regular file", path)
