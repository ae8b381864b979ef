"""The workspace of speculative decoding."""

from __future__ import annotations

from typing import Any, NamedTuple

import tvm_ffi

from . import _ffi
from ._arrays import DtypeLike, device_or_cpu, dtype_name
from ._numbers import Integers, integer, integers, maybe_integers
from .function_table import FunctionTable


class DraftWorkspace(NamedTuple):
    """The tensors that a manager's slots are rows of."""

    draft_probs: tvm_ffi.Tensor
    """float32 ``[max_num_tokens, vocab_size]``, to gather one step's rows into."""
    draft_probs_storage: tvm_ffi.Tensor
    """float32 ``[max_num_tokens, vocab_size]``, by slot."""
    draft_hidden_states_storage: Any
    """``[max_num_tokens, hidden_size]`` by slot, on the function table's workers; or None."""


@tvm_ffi.register_object("kvffi.DraftTokenWorkspaceManager")
class DraftTokenWorkspaceManager(tvm_ffi.Object):
    """Hands out the rows ("slots") that keep draft tokens' probabilities until they are verified.

    A call that raises changes nothing. Hidden states are allocated through `function_table`, which
    the manager keeps alive.
    """

    def __init__(
        self,
        max_num_tokens: int,
        vocab_size: int,
        hidden_size: int,
        hidden_states_dtype: DtypeLike = "float16",
        device: tvm_ffi.Device | str | None = None,
        function_table: FunctionTable | None = None,
    ) -> None:
        _ffi.construct(
            self,
            "kvffi.draft.create",
            integer("max_num_tokens", max_num_tokens),
            integer("vocab_size", vocab_size),
            integer("hidden_size", hidden_size),
            tvm_ffi.dtype(dtype_name(hidden_states_dtype)),
            device_or_cpu(device),
            function_table,
        )

    def _call(self, method: str, *args: Any) -> Any:
        return _ffi.get(f"kvffi.draft.{method}")(self, *args)

    def alloc_workspace(self, require_hidden_states: bool = False) -> DraftWorkspace:
        """Allocate a new set of tensors. On a CPU, only the rows that are written use memory."""
        return DraftWorkspace(*self._call("alloc_workspace", bool(require_hidden_states)))

    def alloc_slots(self, num_slots: int, initial_ref_count: Integers | None = None) -> list[int]:
        """Take slots, each with one reference or with its entry of `initial_ref_count`.

        Raises `kvffi.CacheFullError` if too few are free.
        """
        references = maybe_integers("initial_ref_count", initial_ref_count)
        return list(self._call("alloc_slots", integer("num_slots", num_slots), references))

    def free_slots(self, slots: Integers) -> None:
        """Drop one reference for each mention of a slot. A slot with none left is free."""
        self._call("free_slots", integers("slots", slots))

    def clear(self) -> None:
        """Free every slot, whatever its references."""
        self._call("clear")

    @property
    def num_free_slots(self) -> int:
        """How many slots `alloc_slots` can hand out."""
        return int(self._call("num_free_slots"))
