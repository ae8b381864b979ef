"""The object that transformers takes for a cache: a batch whose rows are sequences of kvffi's."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from transformers import Cache, DynamicCache

from ..cache import PagedKVCache
from ..stores import PrefixStore
from ._hooks import running
from ._masks import refuse

_IDS = itertools.count(1 << 62)  # far from any that users choose


@dataclasses.dataclass
class Row:
    seq_id: int
    length: int = 0
    tokens: list[int] = dataclasses.field(default_factory=list)
    """The ids of its leading tokens, as far as they alone decided their keys."""


class Rows:
    """A batch's sequences. It does not refer to the `Batch`, whose finalizer it serves."""

    def __init__(self, cache: PagedKVCache) -> None:
        self.cache, self.salt = cache, ""
        self.list: list[Row] = []
        self._owned: set[int] = set()

    def new_id(self) -> int:
        """Owned before its sequence exists, so that no interrupt can lose one."""
        self._owned.add(seq_id := next(_IDS))
        return seq_id

    def fork(self, row: Row) -> Row:
        self.cache.fork_sequence(row.seq_id, child := self.new_id())
        return Row(child, row.length, list(row.tokens))

    def keep_only(self, rows: list[Row]) -> None:
        self.list = rows
        for seq_id in self._owned - {row.seq_id for row in rows}:
            with contextlib.suppress(KeyError):  # the user may have cleared the cache
                self.cache.remove_sequence(seq_id)
            self._owned.discard(seq_id)

    def publish(self, through: PrefixStore | None = None) -> None:
        for row in self.list:
            if row.tokens and row.seq_id in self.cache:
                (through or self.cache).publish(row.seq_id, row.tokens, salt=self.salt)

    def end(self) -> None:
        try:
            self.publish()
        finally:
            self.keep_only([])


class _NoLayers(list[Any]):
    def __getitem__(self, index: Any) -> NoReturn:
        refuse(
            "it keeps no tensors by layer, as a sparse attention's indexer or a recurrence needs"
        )


class Batch(DynamicCache):  # type: ignore[misc]
    """Holds no tensors: `update` returns what it is given, and the attention function stores it.

    A *column* is a position in the padded batch, which is what transformers counts in.
    """

    rows: Rows
    real: torch.Tensor  # boolean [row, column]: which are no padding
    user_salt = ""

    @classmethod
    def adopt(cls, empty: Any, cache: PagedKVCache) -> Batch:
        """Converts a `DynamicCache` in place, since its owner expects to see it fill."""
        Cache.__init__(empty, layers=_NoLayers())
        empty.rows, empty.real = Rows(cache), torch.ones((0, 0), dtype=torch.bool)
        weakref.finalize(empty, empty.rows.end).atexit = False
        empty.__class__ = cls
        batch: Batch = empty
        return batch

    def __repr__(self) -> str:
        return f"<kvffi cache of {self.real.shape[0]} rows and {self.real.shape[1]} columns>"

    def __len__(self) -> int:
        return int(self.rows.cache.config["num_layers"])

    def __iter__(self) -> NoReturn:
        raise TypeError("this cache's keys and values are in kvffi's pool, not in tensors")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a cache of an attached model cannot be pickled; use attach(store=...)")

    def __deepcopy__(self, memo: object) -> Batch:
        copy = Batch.adopt(DynamicCache(), self.rows.cache)
        copy.rows.salt, copy.user_salt, copy.real = self.rows.salt, self.user_salt, self.real
        copy.rows.keep_only([copy.rows.fork(row) for row in self.rows.list])
        return copy

    is_compileable = False
    is_croppable = True

    @property
    def is_initialized(self) -> bool:
        return self.get_seq_length() > 0

    @property
    def batch_size(self) -> int:
        return len(self.rows.list) or -1

    def update(self, key_states: Any, value_states: Any, *args: Any, **options: Any) -> Any:
        if getattr(running.listener, "batch", None) is not self:
            raise RuntimeError("this cache works only in calls of the attached model that made it")
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return int(self.real.shape[1])

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def reset(self) -> None:
        self.real = self.real[:0, :0]
        self.rows.end()

    def crop(self, tokens_to_remove: int) -> None:
        """A positive number is the length to keep, as older releases of transformers have it."""
        width = self.get_seq_length()
        kept = int(tokens_to_remove) if tokens_to_remove > 0 else width + int(tokens_to_remove)
        kept = max(0, min(kept, width))
        # On forks, so that nothing changes if a window has freed what one of the rows would need.
        rows = []
        try:
            for row, length in zip(
                self.rows.list, self.real[:, :kept].sum(1).tolist(), strict=True
            ):
                self.rows.cache.fork_sequence(
                    row.seq_id, child := self.rows.new_id(), position=length
                )
                rows.append(Row(child, length, row.tokens[:length]))
            self.rows.list, self.real = rows, self.real[:, :kept]
        finally:
            self.rows.keep_only(self.rows.list)

    def _select(self, indices: Iterable[int]) -> None:
        order, used = list(indices), set()
        rows = []
        for index in order:
            row = self.rows.list[index]
            rows.append(self.rows.fork(row) if row.seq_id in used else row)
            used.add(row.seq_id)
        self.real = self.real[order]
        self.rows.keep_only(rows)

    def batch_select_indices(self, indices: Any) -> None:
        if self.rows.list:
            self._select(torch.arange(len(self.rows.list))[torch.as_tensor(indices).cpu()].tolist())

    def reorder_cache(self, beam_idx: Any) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(index for index in range(len(self.rows.list)) for _ in range(repeats))
