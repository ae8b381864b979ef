"""The object that transformers takes for a cache: a batch whose rows are sequences of kvffi's."""

from __future__ import annotations

import weakref
from typing import Any, NoReturn

import torch
from transformers import Cache, DynamicCache

from ..cache import PagedKVCache
from ._refusal import refuse
from ._rows import Row, Rows
from ._states import Place, States
from ._switch import Listener, this_thread
from ._tape import Tape

# A finalizer ends the rows of a batch that is gone. This finds them if that was interrupted.
_OPEN: dict[Rows, weakref.ref[Batch]] = {}


def _end(rows: Rows) -> None:
    rows.end()
    _OPEN.pop(rows, None)


def end_rows_in(cache: PagedKVCache) -> None:
    for rows in _OPEN.copy():
        if rows.cache.same_as(cache):
            _end(rows)


class _NoLayers(list[Any]):
    def __getitem__(self, index: Any) -> NoReturn:
        refuse("it keeps no tensors by layer, which a sparse attention's indexer needs, for one")


class Batch(DynamicCache):  # type: ignore[misc]
    """Holds no tensors: `update` returns what it is given, and the attention function stores it."""

    rows: Rows
    _as_adopted: dict[str, Any]

    @classmethod
    def adopt(cls, empty: Any, cache: PagedKVCache) -> Batch:
        """Converts a `DynamicCache` in place, since its owner expects to see it fill."""
        for rows, owner in _OPEN.copy().items():
            if owner() is None:
                _end(rows)
        fields = vars(Cache(layers=_NoLayers())) | {"rows": Rows(cache), "_as_adopted": vars(empty)}
        is_recording = any(getattr(own, "record_past", False) for own in empty.layers)
        if is_recording and fields["rows"].has_states:
            fields["rows"].tape = Tape(empty.get_recurrent_states_to_keep())
        _OPEN[fields["rows"]] = weakref.ref(empty)
        weakref.finalize(empty, _end, fields["rows"]).atexit = False
        empty.__dict__, empty.__class__ = vars(empty) | fields, cls
        batch: Batch = empty
        return batch

    def give_back(self) -> None:
        """Makes it the empty `DynamicCache` that it was."""
        _end(self.rows)
        self.__dict__, self.__class__ = self._as_adopted, DynamicCache

    def __repr__(self) -> str:
        return f"<kvffi cache of {len(self.rows.real)} rows and {self.get_seq_length()} columns>"

    def __len__(self) -> int:
        return int(self.rows.cache.config["num_layers"])

    def __iter__(self) -> NoReturn:
        raise TypeError("this cache's keys and values are in kvffi's pool, not in tensors")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a cache of an attached model cannot be pickled; use attach(store=...)")

    def __deepcopy__(self, memo: object) -> Batch:
        copy = Batch.adopt(DynamicCache(), self.rows.cache)
        copy.rows.copy_from(self.rows)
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
        self._listener().given = key_states, value_states
        return key_states, value_states

    def _maybe_listener(self) -> Listener | None:
        """That of the pass which this thread is running on this batch, if there is one."""
        listener = this_thread.switch.listener
        return listener if listener is not None and listener.batch is self else None

    def _listener(self) -> Listener:
        if (listener := self._maybe_listener()) is None:
            raise RuntimeError("this cache works only in calls of the attached model that made it")
        return listener

    def _states(self) -> States:
        return self._listener().states or refuse("the model has states that it lacked in a trial")

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Any:
        return self._states().get(Place(True, layer_idx, state_idx))

    def update_conv_state(
        self, conv_states: Any, layer_idx: int, state_idx: int = 0, **options: Any
    ) -> Any:
        place = Place(True, layer_idx, state_idx)
        return self._states().convolve(place, conv_states, options.get("conv_kernel_size"))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Any:
        return self._states().get(Place(False, layer_idx, state_idx))

    def update_recurrent_state(
        self, recurrent_states: Any, layer_idx: int, state_idx: int = 0, **options: Any
    ) -> Any:
        return self._states().set(Place(False, layer_idx, state_idx), recurrent_states)

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        pass

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **options: Any) -> None:
        if self.rows.has_states:
            self.rows.tape = Tape(recurrent_states_to_keep)

    def is_recording_past(self, layer_idx: int) -> bool:
        return self._recorded_tokens() is not None

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return self._recorded_tokens() or 0

    def _recorded_tokens(self) -> int | None:
        """How many last tokens `crop` may take back: in this pass if there is one, or in any."""
        if listener := self._maybe_listener():
            record = listener.states.record if listener.states else None
            return record.last_tokens if record else None
        return self.rows.tape.last_tokens if self.rows.tape else None

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Within a pass, the columns that come before the pass's own."""
        listener = self._maybe_listener()
        return listener.first_column if listener else int(self.rows.real.shape[1])

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def reset(self) -> None:
        self.rows.end()
        self.rows.replace(list, self.rows.real[:0, :0])

    def crop(self, tokens_to_remove: int) -> None:
        """A positive number is the length to keep, as older releases of transformers have it."""
        width = self.get_seq_length()
        kept = int(tokens_to_remove) if tokens_to_remove > 0 else width + int(tokens_to_remove)
        real = self.rows.real[:, : max(0, kept)]
        lengths = real.sum(1).tolist()
        # On forks, so that nothing changes if a window has freed what one of the rows would need.
        self.rows.replace(lambda: [*map(self.rows.cut, self.rows.list, lengths)], real)
        self.rows.erase_tape(0)

    def _select(self, order: list[int]) -> None:
        def chosen() -> list[Row]:
            rows = [self.rows.list[index] for index in order]
            keepers = {index: place for place, index in enumerate(order)}
            return [
                row if keepers[order[place]] == place else self.rows.fork(row)
                for place, row in enumerate(rows)
            ]

        self.rows.erase_tape(0)
        self.rows.replace(chosen, self.rows.real[order])

    def batch_select_indices(self, indices: Any) -> None:
        if self.rows.list:
            rows = torch.arange(len(self.rows.list), device="cpu")
            self._select(rows[torch.as_tensor(indices, device="cpu")].tolist())

    def reorder_cache(self, beam_idx: Any) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select([index for index in range(len(self.rows.list)) for _ in range(repeats)])
