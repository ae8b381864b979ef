"""The sequences of one batch, and what is known of their tokens."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import itertools
import json
import operator
from collections.abc import Callable, Sequence

import torch

from .. import _native, _snapshot
from ..cache import PagedKVCache
from ..prefixes import PrefixStore
from ._interrupts import Turns, run_then
from ._tape import Tape

_IDS = itertools.count(1 << 62)  # far from any that users choose
_PARKED = -1  # in place of a sequence's id
_COMPOSED = "\0"  # leads a salt that has more in it than the user's


@dataclasses.dataclass(frozen=True)
class Row:
    seq_id: int
    length: int = 0
    tokens: tuple[int, ...] = ()
    """The names of its leading tokens, as far as they alone decided their keys."""
    origins: tuple[int, ...] = ()
    """A number for each leading token, which rows have in common as far as they are forks."""
    snapshots: tuple[memoryview, ...] = ()
    """The parts of a parked row that its tokens would not bring back. It may end before they do."""
    states: list[torch.Tensor] | None = None
    """The recurrent states of a parked row that ends before its snapshots do."""

    @property
    def is_parked(self) -> bool:
        """Whether it has given up its pages for other calls."""
        return self.seq_id == _PARKED

    def grown(self, count: int, ids: Sequence[int] | None) -> Row:
        """With `count` more tokens. `ids` ends with them, unless more than ids decided them."""
        added = ids[len(ids) - count :] if ids and len(self.tokens) == self.length else ()
        length = self.length + count
        origins = self.origins + (next(_IDS),) * (length - len(self.origins))
        return Row(self.seq_id, length, (*self.tokens, *added), origins)


class Rows:
    """The rows of a `Batch`, to which it must not refer: the batch's finalizer holds it.

    A *column* is a position in the padded batch, which is what transformers counts in.

    Another thread may park the rows. It holds the scheduler's turn and `lock` to do so, so either
    of them keeps the sequences in place.
    """

    def __init__(self, cache: PagedKVCache) -> None:
        self.cache, self.lock = cache, Turns()
        self.list: list[Row] = []
        self.has_states = bool(cache.states)
        self.tape: Tape | None = None
        """Set while a hybrid's cache is recording. Only a batch of one row gets records."""
        self.bookmarks: list[Row] = []
        """Forks at the ends of images, which are kept until they have been published."""
        self.real = torch.ones((0, 0), dtype=torch.bool, device="cpu")
        """Boolean [row, column]: which are no padding."""
        self.model: object = None
        """The state of the model in the first call."""
        self.key: list[str] = []
        """The user's salt, the adapters and the autocast type of the first call."""
        self.circumstances: list[str] | None = None
        """What else decided the first call's keys, as `Call.circumstances` gives it."""
        self.may_publish = self.can_recompute = False
        self.unchecked_by: object = None
        """The call that added tokens, and has yet to check that the model stayed the same."""
        self._owned: set[int] = set()

    @property
    def salt(self) -> str:
        """Store keys depend on this form."""
        parts = [*self.key, *(self.circumstances or ())]
        is_plain = len(parts) == 1 and not parts[0].startswith(_COMPOSED)
        return parts[0] if is_plain else _COMPOSED + json.dumps(parts)

    @property
    def holds_pages(self) -> bool:
        return bool(self._owned)

    def _new_id(self) -> int:
        """Owned before its sequence exists, so that no interrupt can lose one."""
        self._owned.add(seq_id := next(_IDS))
        return seq_id

    def start(self, prompt: Sequence[int] | None, prefixes: PrefixStore | None) -> Row:
        """An unlisted row, on the prompt's longest cached prefix short of its last token."""
        seq_id = self._new_id()
        if prompt is None or not (self.may_publish or self.can_recompute):
            return Row(seq_id, self.cache.add_sequence(seq_id))
        length = (prefixes or self.cache).add_sequence(seq_id, tokens=prompt, salt=self.salt)
        return Row(seq_id, length, tuple(prompt[:length]))

    def look_up(self, head: Sequence[int], prefixes: PrefixStore | None) -> Row:
        """As `start`, but the prefix may be all of `head`, since one more token is put after it."""
        return self.start((*head, 0), prefixes)

    def fork(self, row: Row, length: int | None = None) -> Row:
        """An unlisted row. `row` may be another batch's."""
        child = _PARKED if row.is_parked else self._new_id()
        if not row.is_parked:
            self.cache.fork_sequence(row.seq_id, child, position=length)
        kept = row.length if length is None else length
        states = row.states if kept == row.length else None
        return Row(child, kept, row.tokens[:kept], row.origins[:kept], row.snapshots, states)

    def cut(self, row: Row, length: int) -> Row:
        """As `fork`, but a hybrid's row takes its states from the tape if that has them."""
        states = self.tape.states_at(length) if self.tape and 0 < length < row.length else None
        return self._fork_with(row, length, states)

    def _fork_with(self, row: Row, length: int, states: builtins.list[torch.Tensor] | None) -> Row:
        if states is None:
            return self.fork(row, length)
        if row.is_parked:
            return dataclasses.replace(self.fork(row, length), states=states)
        child = self.fork(row).seq_id
        self.cache._cut_with_states(child, states, length)
        return Row(child, length, row.tokens[:length], row.origins[:length])

    def erase_tape(self, length: int) -> None:
        self.tape = self.tape and self.tape.before(length)

    def replace(
        self, make_rows: Callable[[], builtins.list[Row]], real: torch.Tensor | None = None
    ) -> None:
        """Changes the rows and the columns together or not at all, and drops all unlisted rows."""

        def make() -> None:
            self.list, self.real = make_rows(), self.real if real is None else real

        self.lock.take(lambda: run_then(make, self._remove_unlisted))

    def _remove_unlisted(self) -> None:
        for seq_id in self._owned - {row.seq_id for row in (*self.list, *self.bookmarks)}:
            with contextlib.suppress(KeyError):  # the user may have cleared the cache
                self.cache.remove_sequence(seq_id)
            self._owned.discard(seq_id)

    def drop_unlisted(self) -> None:
        self.lock.take(self._remove_unlisted)

    def copy_from(self, other: Rows) -> None:
        self.model, self.key, self.circumstances = other.model, other.key, other.circumstances
        self.may_publish = other.may_publish and other.unchecked_by is None
        self.can_recompute, self.tape = other.can_recompute, other.tape
        other.lock.take(lambda: self.replace(lambda: [*map(self.fork, other.list)], other.real))

    def park(self) -> None:
        """Gives up all pages. What its tokens would not bring back is copied out first."""
        parts: dict[tuple[object, ...], memoryview] = {}

        def part(row: Row, start: int, end: int) -> memoryview:
            key = row.origins[end - 1 : end] or row.seq_id, start, end
            if key not in parts:
                parts[key] = _snapshot.encode(self.cache, row.seq_id, start, end)
            return parts[key]

        def parked(row: Row) -> Row:
            if row.is_parked or (self.can_recompute and len(row.tokens) == row.length):
                return dataclasses.replace(row, seq_id=_PARKED)
            if edges := self._partings(row):
                ranges = itertools.pairwise([0, *edges, row.length])
                snapshots = tuple(part(row, *own) for own in ranges)
            else:
                snapshots = (_snapshot.encode(self.cache, row.seq_id),)
            return dataclasses.replace(row, seq_id=_PARKED, snapshots=snapshots)

        self.bookmarks = []
        self.replace(lambda: [*map(parked, self.list)])

    def _partings(self, row: Row) -> builtins.list[int]:
        """The edges of the last pages that the row shares with each of the others."""
        stats = self.cache.stats()
        if stats.window_bytes_per_token or self.has_states:  # too little is kept to load in parts
            return []
        spans = _native.describe_sequence(self.cache, row.seq_id)["spans"]
        others = (own for own in self.list if own is not row)
        shared = (min(shared_length(row.origins, own.origins), row.length - 1) for own in others)
        edges = {length - length % stats.page_size for length in shared}
        return sorted(edge for edge in edges if edge >= max([1, *spans]))

    def load(self, parked: Sequence[Row]) -> builtins.list[Row]:
        """Unlisted rows for those that have snapshots. They share pages as they did before."""
        ends: dict[int, int] = {}  # by the id of a snapshot, a sequence that ends with it
        loaded = []
        for row in filter(operator.attrgetter("snapshots"), parked):
            last = self.start(None, None).seq_id
            for snapshot in row.snapshots:
                if id(snapshot) not in ends:
                    self.cache.fork_sequence(last, seq_id := self._new_id())
                    _snapshot.append(self.cache, seq_id, snapshot)
                    ends[id(snapshot)] = seq_id
                last = ends[id(snapshot)]
            whole = dataclasses.replace(row, seq_id=last, snapshots=(), states=None)
            loaded.append(self._fork_with(whole, row.length, row.states))
        return loaded

    def publish(self, through: PrefixStore | None = None) -> None:
        """With `through`, its stores get the tokens too."""

        def publish_all() -> None:
            for row in (*self.bookmarks, *self.list):
                own = row
                if row.is_parked and through:  # the pool may still have its first pages
                    own = self.look_up(row.tokens, None)
                if own.tokens and not own.is_parked and own.seq_id in self.cache:
                    (through or self.cache).publish(own.seq_id, own.tokens, salt=self.salt)

        if self.may_publish and self.unchecked_by is None:
            self.lock.take(lambda: run_then(publish_all, self._remove_unlisted))

    def end(self) -> None:
        """The columns stay, so that the batch is never mistaken for an empty one."""

        def drop_all() -> None:
            self.bookmarks = []
            self.replace(list)

        run_then(self.publish, drop_all)


def checked_salt(salt: object) -> str:
    if not isinstance(salt, str):
        raise TypeError(f"a salt must be a str, but is {type(salt).__name__}")
    return salt


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    differences = itertools.compress(itertools.count(), map(operator.ne, one, other))
    return next(differences, min(len(one), len(other)))
