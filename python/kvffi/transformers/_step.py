"""One call of the model as one step of the cache."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from .. import _ffi, _native, _streams
from ..cache import STEP_TICKETS
from ..settings import Layer
from ._batch import Batch
from ._latents import attend_to_latents
from ._masks import LazyMask, MaskCheck, spans_of
from ._refusal import refuse
from ._rows import Row
from ._states import StateLayout, States, StepStates, device_of
from ._tape import Record


@dataclasses.dataclass(frozen=True)
class Attention:
    """One use of the attention function. A model makes the same ones, in order, in every call."""

    module: Any
    layer: int  # of the cache
    stores: bool  # if not, it reads the keys of an earlier one
    rules: Layer
    mask_size: int | None  # what the mask says of its window or chunk
    keeps_latents: bool = False


def sinks_of(rules: dict[str, Any]) -> list[float] | None:
    sinks = rules.get("s_aux", rules.get("sinks"))
    return None if sinks is None else list(sinks.flatten().tolist())


class Step:
    """Listens to the attention function.

    The cache's step begins when the masks are known, or when a layer first asks for a state.

    Args:
        growths: The rows, as they are before the step, with how many tokens each gains. The
            model's tokens are theirs, in this order.
        shape: The [row, column] sizes of the model's input.
        computed: Boolean, of that shape: the tokens to append, if not all are.
        copies: For each row of the input, an earlier one that it repeats, or else itself.
        check: None if the masks are known to be the layers' own. It needs a growth for each row.
        hybrid: The model's states, if it has any. They need a growth for each row too.
        recorded: How many of its last tokens `crop` may take back, if the batch's tape records it.
    """

    given: tuple[Any, Any]
    states: States | None = None

    def __init__(
        self,
        batch: Batch,
        attentions: list[Attention],
        growths: list[tuple[Row, int]],
        first_column: int,
        shape: tuple[int, ...],
        computed: torch.Tensor | None = None,
        copies: list[int] | None = None,
        check: MaskCheck | None = None,
        *,
        hybrid: StateLayout | None,
        recorded: int | None = None,
    ) -> None:
        self.batch, self.first_column, self.has_spans = batch, first_column, False
        self._attentions, self._growths, self._check = attentions, growths, check
        self._cache, self._shape, self._computed = batch.rows.cache, shape, computed
        self._growing = [(row, count) for row, count in growths if count]
        self._tokens = sum(count for _, count in growths)
        self._ticket, self._done, self._is_ending = next(STEP_TICKETS), 0, False
        self._dtype = getattr(torch, self._cache.config["dtype"])
        self._append_and_attend = _ffi.get("kvffi.cache.attention")
        self._taken: Any = None
        self._sources: Any = None
        if computed is not None:
            device = device_of(self._cache)
            # For each of the call's tokens its row of the output, where row 0 is zeros.
            sources = computed.flatten().cumsum(0).view_as(computed) * computed
            self._taken = tuple(index.to(device) for index in computed.nonzero(as_tuple=True))
            self._sources = (sources if copies is None else sources[copies]).to(device)
        self._has_begun, self._record = False, None
        if hybrid is not None:
            if len(self._growing) != shape[0]:
                refuse("a row has nothing but padding, which would enter its recurrent states")
            lengths = [row.length for row, _ in growths]
            if recorded is not None:
                self._record = Record(lengths[0], lengths[0] + self._tokens, recorded)
            has_padding = computed is not None
            self.states = StepStates(
                self._cache, hybrid, lengths, self._begin, has_padding, self._record
            )

    def _call(self, function: Callable[..., None], *arguments: object) -> None:
        _streams.call(function, self._cache, self._cache, *arguments)

    def _find_spans(self, mask: Any) -> list[int]:
        edges: list[int] = []
        if self._check is not None:
            first = 0
            for i, (row, count) in enumerate(self._growths):
                ends = self._check.span_ends(mask)[i]
                ends = ends if self._computed is None else ends[self._computed[i]]
                edges += [first + n for span in spans_of(ends.tolist(), row.length) for n in span]
                first += count
        self.has_spans = bool(edges)
        if edges and self._has_begun:
            refuse("tokens see later ones, after a recurrent layer has run")
        return edges

    def _begin(self, edges: list[int] | None = None) -> None:
        if self._growing and not self._has_begun:
            self._has_begun = True
            batch = [row.seq_id for row, _ in self._growing], [n for _, n in self._growing]
            self._call(_native.begin_step, *batch, None, self._ticket, edges or None)

    def end(self) -> None:
        if self._done < len(self._attentions):
            refuse("some of the model's layers did not attend through it, in this call")
        if isinstance(self.states, StepStates):
            self.states.finish()
        if self._record and self.batch.rows.tape:
            self.batch.rows.tape = self.batch.rows.tape.with_record(self._record)
        self._is_ending = True
        if self._growing:
            self._call(_native.end_step, self._ticket)

    def undo_unless_ended(self) -> bool:
        """Returns whether it has ended. After an interrupt in `end`, only the cache knows."""
        self._call(_native.abort_step, self._ticket)
        self.states = None  # it refers to this step, and the cycle would keep the batch's pages
        if not self._is_ending or not self._growing:
            return self._is_ending
        row, count = self._growing[0]
        return self._cache.length(row.seq_id) == row.length + count

    def _next(self, module: Any, q: Any, k: Any, mask: Any, rules: dict[str, Any]) -> Attention:
        known = self._attentions[self._done] if self._done < len(self._attentions) else None
        if known is None or module is not known.module or k.shape[2] != self._shape[1]:
            refuse(f"{type(module).__name__} attends to something else than the text, in this call")
        if q.shape[2] < k.shape[2] and (known.stores or not isinstance(mask, LazyMask)):
            refuse(f"{type(module).__name__} has fewer queries than keys")
        is_lazy = not self._check and isinstance(mask, LazyMask)
        if (
            (is_lazy and mask.arguments.get("local_size") != known.mask_size)
            or (rules.get("softcap") or None) != known.rules.softcap
            or sinks_of(rules) != known.rules.sink_logits
        ):
            refuse("the model's window, soft cap or sinks have changed since its cache was made")
        if self._check:
            self._check.check(mask, known.rules, self._done)
        elif not isinstance(mask, LazyMask):
            refuse("the model has made an attention mask of its own")
        return known

    def attend(self, module: Any, q: Any, k: Any, v: Any, mask: Any, rules: dict[str, Any]) -> Any:
        known = self._next(module, q, k, mask, rules)
        if self._done == 0:
            self._begin(self._find_spans(mask))
        self._done += 1
        if missing := k.shape[2] - q.shape[2]:  # only the last tokens' outputs are wanted
            q = torch.nn.functional.pad(q, (0, 0, missing, 0))
        skipped, scale = self._sources is not None, rules.get("scaling")
        out = q.new_empty((skipped + self._tokens, q.shape[1], v.shape[3]), dtype=self._dtype)
        if self._tokens:
            own, queries = out[1:] if skipped else out, self._by_token(q)
            scale = None if scale is None else float(scale)
            if known.keeps_latents:
                self._attend_mla(known, queries, k, v, scale, own)
            elif known.stores:
                k, v = self._by_token(k), self._by_token(v)
                self._append_and_attend(self._cache, known.layer, queries, k, v, scale, own)
            else:
                found = self._cache.cross_attention(
                    known.layer, queries, scale=scale, include_step=True
                )
                own.copy_(torch.from_dlpack(found[0]))
        if skipped:
            out[0] = 0
        out = out[self._sources] if skipped else out.view(*self._shape, *out.shape[1:])
        out = out[:, missing:] if missing else out
        return out if out.dtype == q.dtype else out.to(q.dtype)

    def _attend_mla(
        self, known: Attention, queries: Any, k: Any, v: Any, scale: float | None, out: Any
    ) -> None:
        stored = self._by_token(torch.cat(self.given, 3))
        scale = queries.shape[2] ** -0.5 if scale is None else scale
        if any(row.length for row, _ in self._growing):
            attend_to_latents(self._cache, known.layer, known.module, queries, stored, scale, out)
            return
        # With nothing cached, the model has just expanded all keys, and those take less arithmetic.
        self._cache.append(known.layer, stored)
        k, v = self._by_token(k), self._by_token(v)
        found = self._cache.self_attention(known.layer, queries, k, v, scale=scale)
        out.copy_(torch.from_dlpack(found[0]))

    def _by_token(self, tensor: torch.Tensor) -> torch.Tensor:
        """[batch, head, column, dim] as [token, head, dim], which is a view where it can be."""
        if self._taken is not None:
            rows = tensor.transpose(1, 2)[self._taken]
        elif tensor.shape[2] == 1:
            rows = tensor.select(2, 0)
        elif tensor.shape[0] == 1:
            rows = tensor[0].transpose(0, 1)
        else:
            rows = tensor.transpose(1, 2).flatten(0, 1)
        rows = rows if rows.dtype == self._dtype else rows.to(self._dtype)
        return rows if rows.stride(2) == 1 else rows.contiguous()
