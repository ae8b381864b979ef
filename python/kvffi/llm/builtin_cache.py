"""Any cache that follows TVM's protocol, behind the methods of `kvffi.PagedKVCache`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tvm_ffi import Shape

from .._steps import step
from ..function_table import FunctionTable


class BuiltinCache:
    """Drives a cache through ``vm.builtin.*`` alone, so it reuses no prefixes."""

    def __init__(self, table: FunctionTable, state: Any) -> None:
        self._table, self._state = table, state

    def add_sequence(self, sequence: int, *, tokens: Sequence[int] | None = None) -> int:
        """Start an empty sequence."""
        self._table["kv_state_add_sequence"](self._state, sequence)
        return 0

    def publish(self, sequence: int, tokens: Sequence[int]) -> None:
        """The protocol has no prefix index to offer pages to."""

    def remove_sequence(self, sequence: int) -> None:
        """Free a sequence."""
        self._table["kv_state_remove_sequence"](self._state, sequence)

    def pop(self, sequence: int, count: int) -> None:
        """Drop a sequence's last tokens."""
        self._table["kv_state_popn"](self._state, sequence, count)

    @step
    def forward(
        self, sequences: Sequence[int], lengths: Sequence[int], *, tree: Sequence[int] | None = None
    ) -> Iterator[None]:
        """One step. The protocol cannot undo it, so after an error, remove its sequences."""
        if tree is not None:
            raise ValueError("TVM's own cache cannot run a tree of tokens on a CPU")
        shapes = Shape(tuple(sequences)), Shape(tuple(lengths))
        try:
            self._table["kv_state_begin_forward"](self._state, *shapes)
            yield
        finally:
            self._table["kv_state_end_forward"](self._state)
