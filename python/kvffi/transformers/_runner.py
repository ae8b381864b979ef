"""Runs a model's `forward` on a batch: finds its prefix, makes the step, and notes its tokens."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import json
from collections.abc import Callable
from typing import Any

import torch

from .. import _ffi
from ..errors import CacheFullError
from ..settings import Layer
from ..stores import PrefixStore
from ._batch import Batch, Row
from ._call import CACHE_NAMES, Call, Positions
from ._hooks import switched
from ._masks import MaskCheck
from ._step import Attention, Step

_COMPOSED = "\0"  # leads a salt that has more in it than the user's


@dataclasses.dataclass
class Runner:
    """What is known of a model. `probe` finds it out."""

    forward: Callable[..., Any]
    config: Any
    configs: list[Any]
    """Those that choose the attention of its text layers."""
    attentions: list[Attention] = dataclasses.field(default_factory=list)
    checks_every_mask: bool = False
    """Whether its windows are only guessed."""
    dtype: Any = None
    device: Any = None
    positions: Positions = dataclasses.field(default_factory=Positions)

    def __post_init__(self) -> None:
        self.parameters = inspect.signature(self.forward).parameters
        self.cache_name = next((name for name in CACHE_NAMES if name in self.parameters), "")

    @property
    def layers(self) -> list[Layer]:
        return [attention.rules for attention in self.attentions if attention.stores]

    def run(
        self,
        batch: Batch,
        arguments: dict[str, Any],
        key: list[Any] | None = None,
        prefixes: PrefixStore | None = None,
        tokens_to_come: int = 0,
    ) -> Any:
        """Returns the model's output. If it raises, the batch is as it was.

        Args:
            key: The user's salt, and whatever else must agree for tokens to be shared. With None,
                they are not.
            tokens_to_come: How many each row may yet add, for the advice of a full cache.
        """
        call, before = Call(arguments, batch.real, self.config), batch.real
        is_new = batch.get_seq_length() == 0
        salt = _salt_of(key, call.circumstances(self.positions))
        tokens = call.tokens() if salt is not None and (is_new or salt == batch.rows.salt) else None
        try:
            copies = list(range(call.size))
            if is_new:
                copies = self._start(batch, call, tokens, salt or "", prefixes)
            output, step = self._step(batch, call, copies)
            self._note(batch, step, copies, None if step.has_spans else tokens, is_new)
            batch.real = call.real
        except BaseException as error:
            advice = (
                self._advice(batch, call, tokens_to_come)
                if isinstance(error, CacheFullError)
                else ""
            )
            if is_new:
                batch.real = before
                batch.rows.keep_only([])
            if advice:
                raise CacheFullError(advice) from None
            raise
        return output

    def _start(
        self,
        batch: Batch,
        call: Call,
        tokens: list[list[int]] | None,
        salt: str,
        prefixes: PrefixStore | None,
    ) -> list[int]:
        """Gives each row a sequence, on its cached prefix. Returns the row that each repeats."""
        rows, copies = batch.rows, list(range(call.size))
        rows.keep_only([])
        rows.salt = salt
        for index in range(call.size):
            row = Row(rows.new_id())
            if tokens is None:
                rows.cache.add_sequence(row.seq_id)
            elif (first := tokens.index(tokens[index])) < index:
                copies[index] = first  # as beams start: it becomes a fork when the step has ended
                row = dataclasses.replace(rows.list[first], seq_id=row.seq_id)
            else:
                prompt = tokens[index][: max(0, len(tokens[index]) + 1 - call.wanted_columns())]
                row.length = (prefixes or rows.cache).add_sequence(
                    row.seq_id, tokens=prompt, salt=salt
                )
                row.tokens = prompt[: row.length]
            rows.list.append(row)
        if any(row.length for row in rows.list):
            to_compute = call.real.sum(1) - torch.tensor([row.length for row in rows.list])
            skipped = call.width - max(int(to_compute.max()), call.wanted_columns())
            call.skip(skipped, self.positions.are_indices and "position_ids" in self.parameters)
            batch.real = call.real[:, :skipped]
        return copies

    def _step(self, batch: Batch, call: Call, copies: list[int]) -> tuple[Any, Step]:
        # A row whose hit is longer than another's has the rest of it left out, as padding is.
        held = torch.tensor([[row.length] for row in batch.rows.list])
        computed = (call.real & (call.real.cumsum(1) > held))[:, batch.get_seq_length() :]
        if len(set(copies)) < len(copies):
            computed &= (torch.tensor(copies) == torch.arange(len(copies)))[:, None]
        is_usual = call.is_left_padded and not call.extras and not self.checks_every_mask
        check = None if is_usual else MaskCheck(call.real, computed.shape[1])
        arguments = {**call.arguments, self.cache_name: batch, "use_cache": True}
        with contextlib.ExitStack() as exits:
            step = Step(batch, self.attentions, computed, copies, check, exits)
            borrow = _ffi.get("kvffi._borrow_torch_threads")
            exits.callback(borrow, 0)
            borrow(torch.get_num_threads())
            with switched(self.configs, step):
                return self.forward(**arguments), step

    @staticmethod
    def _note(
        batch: Batch, step: Step, copies: list[int], tokens: list[list[int]] | None, is_new: bool
    ) -> None:
        rows = batch.rows.list
        for index, (row, count) in enumerate(zip(rows, step.counts, strict=True)):
            if copies[index] != index:
                rows[index] = batch.rows.fork(rows[copies[index]])
                continue
            if tokens is not None and len(row.tokens) == row.length:
                row.tokens += tokens[index][row.length if is_new else 0 :]
            row.length += count

    def _advice(self, batch: Batch, call: Call, tokens_to_come: int) -> str:
        """It counts the batch's rows as if they shared nothing."""
        stats = batch.rows.cache.stats()
        own = sum(row.length // stats.page_size for row in batch.rows.list)
        pages = max(0, stats.used_pages - own) if stats.sequences <= call.size else stats.used_pages
        pages += sum(
            (length + tokens_to_come) // stats.page_size + 2 for length in call.real.sum(1).tolist()
        )
        return (
            f"the cache of {stats.total_pages * stats.page_size} tokens is too full for this call; "
            f"attach(model, max_tokens={pages * stats.page_size}) would do, with no window_tokens"
        )


def _salt_of(key: list[Any] | None, circumstances: list[str] | None) -> str | None:
    if key is None or circumstances is None:
        return None
    salt, others = key[0], key[1:] + circumstances
    return (
        _COMPOSED + json.dumps([salt, *others])
        if others or salt.startswith(_COMPOSED)
        else str(salt)
    )
