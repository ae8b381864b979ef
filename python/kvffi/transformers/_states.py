"""A hybrid model's recurrent states, which its layers read and write through their cache.

Transformers has two kinds. A *convolution's* state is its last inputs, [row, channel, token], which
a layer may also update in place. A *recurrent* one is any other tensor.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from ..cache import PagedKVCache
from ..settings import State
from ._delta_rule import CachedState, are_wrapped
from ._refusal import refuse
from ._tape import Record


class Place(NamedTuple):
    """How a layer names a state."""

    is_convolution: bool
    layer: int
    number: int


class States(Protocol):
    """What a pass gives the model's layers. Tensors are [row, ...]."""

    record: Record | None

    def get(self, place: Place) -> Any:
        """None at the start of a sequence."""

    def convolve(self, place: Place, inputs: torch.Tensor, width: int | None) -> torch.Tensor:
        """Keeps the last `width` inputs, and returns them all, behind those that it had."""

    def set(self, place: Place, value: Any) -> Any:
        """While recording, `value` may be a list with one for each of the last tokens."""


@dataclasses.dataclass
class StateLayout:
    """Learns a model's states from a first call, and then describes them."""

    states: list[State] = dataclasses.field(default_factory=list)
    indices: dict[Place, int] = dataclasses.field(default_factory=dict)
    """Into `states`."""
    fused_in: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """Set if the recurrent states are all the delta rule's: the files that have its functions."""
    record: Record | None = None

    def get(self, place: Place) -> None:
        return None

    def convolve(self, place: Place, inputs: torch.Tensor, width: int | None) -> torch.Tensor:
        width = width or inputs.shape[-1]
        self.set(place, (inputs := _padded(inputs, width))[..., -width:])
        return inputs

    def set(self, place: Place, value: Any) -> Any:
        if place in self.indices:
            refuse(f"layer {place.layer} writes a recurrent state twice in one call")
        self.indices[place] = len(self.states)
        self.states.append(State(tuple(value.shape[1:]), value.dtype))
        return value


def device_of(cache: PagedKVCache) -> torch.device:
    return torch.device(str(cache.device).replace("cpu:0", "cpu"))


def _padded(inputs: torch.Tensor, width: int) -> torch.Tensor:
    missing = width - inputs.shape[-1]
    return torch.nn.functional.pad(inputs, (missing, 0)) if missing > 0 else inputs


class StepStates:
    """The states of one step, whose sequences are the rows of the model's input.

    Args:
        lengths: Of the sequences, before the step. They are all 0, or none is.
        begin: Begins the cache's step, unless it has begun.
        has_padding: Whether the input has more tokens than the step.
    """

    def __init__(
        self,
        cache: PagedKVCache,
        layout: StateLayout,
        lengths: list[int],
        begin: Callable[[], None],
        has_padding: bool,
        record: Record | None,
    ) -> None:
        self._cache, self._layout, self._begin, self.record = cache, layout, begin, record
        self._size, self._is_first = len(lengths), not any(lengths)
        self._device = device_of(cache)
        self._fuses = not (has_padding or record) and are_wrapped(layout.fused_in)
        self._lent: dict[int, torch.Tensor] = {}  # the model may update these in place
        self._written: set[int] = set()

    def _index_of(self, place: Place) -> int:
        if place not in self._layout.indices:
            refuse(f"layer {place.layer} has a recurrent state that it lacked in a trial")
        self._begin()
        return self._layout.indices[place]

    def _read(self, index: int) -> torch.Tensor:
        if index not in self._lent:
            state = self._layout.states[index]
            value = torch.empty((self._size, *state.shape), dtype=state.dtype, device=self._device)
            self._cache.get_state(index, out=value)
            self._lent[index] = value
        return self._lent[index]

    def _write(self, index: int, value: torch.Tensor) -> None:
        value = value.detach().to(self._layout.states[index].dtype).contiguous()
        self._cache.set_state(index, value)
        self._lent.pop(index, None)
        self._written.add(index)

    def get(self, place: Place) -> Any:
        index = self._index_of(place)
        if self._fuses and not place.is_convolution:
            return CachedState(self._cache, index)
        if self.record and not place.is_convolution:
            self.record.values[index] = {self.record.start: self._read(index)[0].clone()}
        return None if self._is_first else self._read(index)

    def convolve(self, place: Place, inputs: torch.Tensor, width: int | None) -> torch.Tensor:
        index = self._index_of(place)
        state = self._read(index)
        joined = torch.cat([state.to(inputs.dtype), inputs], -1)
        self._write(index, joined[..., -state.shape[-1] :])
        if self.record:
            self.record.inputs[index] = joined[0].to(state.dtype, copy=True)
        return _padded(inputs, state.shape[-1]) if self._is_first else joined

    def set(self, place: Place, value: Any) -> Any:
        index = self._index_of(place)
        if isinstance(value, CachedState):
            self._written.add(index)
            return value
        values = [value] if isinstance(value, torch.Tensor) else value
        self._write(index, values[-1])
        if self.record:
            known = self.record.values.setdefault(index, {})
            for length, own in enumerate(values[:-1], self.record.end + 1 - len(values)):
                known[length] = own[0].to(self._layout.states[index].dtype)
        return values[-1]

    def finish(self) -> None:
        for index, value in self._lent.copy().items():
            if index not in self._written:
                self._write(index, value)
        if len(self._written) < len(self._layout.states):
            refuse("some of the model's recurrent layers did not run, in this call")
