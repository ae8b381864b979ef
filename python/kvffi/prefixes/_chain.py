"""The keys under which a store has a prompt's entries. docs/formats.md specifies them.

A *place* counts a prompt's tokens in steps of one entry. At each place, the *main entry* has
the layers that free nothing. Each group that frees pages has a *window entry* too, but only at the
places before a checkpoint. Recurrent states are treated as one more such group, whose only layer is
`STATES`, and whose entry is at the last place before a checkpoint.
"""

from __future__ import annotations

import hashlib
import json
import struct
import time
from collections.abc import Iterator

from .. import _snapshot
from .._native import SequenceRef
from .._sequences import Part
from .._snapshot import STATES
from ..cache import PagedKVCache
from ..stores._prefix_keys import group_key, main_key, next_digest
from ..stores._ranks import RANK_STEP, ranked


def runs_of(spans: list[tuple[int, int]], step: int) -> Iterator[range]:
    """The places that bidirectional spans tie together, from the spans in order."""
    run = range(0)
    for start, end in spans:
        first, stop = start // step, (end - 1) // step + 1
        if run and first >= run.stop:
            yield run
        run = range(run.start if first < run.stop else first, stop)
    if run:
        yield run


class Chain:
    """One key for each place: a SHA-256 chain over all that its contents depend on.

    The keys are ranked as one use, at this moment.
    """

    def __init__(self, cache: PagedKVCache, tokens: list[int], salt: str) -> None:
        if not cache.model_id:
            raise ValueError("a store needs the cache's model_id, to keep models apart; set it")
        self.cache, self.tokens, self.salt = cache, tokens, salt
        identity = _snapshot.identity(cache)
        self.step = identity.entry_tokens
        groups = self._groups = list(identity.groups)
        layers = {key: [i for i, own in enumerate(groups) if own == key] for key in groups}
        self.full_layers = layers.pop(-1, [])
        self.windows = {own[0]: own for own in layers.values()}
        """The layers of each window group, by its first."""
        root: list[object] = ["kvffi prefix 1", self.step, identity.text, salt]
        if self.windows:
            root.append(list(self.windows.values()))
        if identity.has_states:  # which the identity's text names
            self.windows[STATES] = [STATES]
        digest, self._digests = hashlib.sha256(json.dumps(root).encode()).digest(), []
        packed, size = struct.pack(f"<{len(tokens)}q", *tokens), 8 * self.step
        for place in range(len(tokens) // self.step):
            matters = (place + 1) * self.step > identity.window_matters_after
            content = packed[place * size : (place + 1) * size]
            digest = next_digest(digest, content, identity.late_window if matters else None)
            self._digests.append(digest)
        self.used_at = time.time_ns() // RANK_STEP * RANK_STEP
        self.keys = [self._ranked(main_key(own), place) for place, own in enumerate(self._digests)]
        self.runs: list[range] = []

    def tokens_of(self, place: int) -> list[int]:
        return self.tokens[place * self.step : (place + 1) * self.step]

    def window_name(self, place: int, layer: int) -> str:
        """`window_key` without its rank."""
        return group_key(self.keys[place], None if layer == STATES else layer)

    def window_key(self, place: int, layer: int) -> str:
        return self._ranked(self.window_name(place, layer), place, -1)

    def run_key(self, place: int) -> str:
        """Its entry says how many places the run has that starts at this one."""
        return self._ranked(f"{main_key(self._digests[place])}/run", place, 1)

    def every_key(self, stop: int, first: int = 0) -> list[str]:
        """All that a store may have at these places, from the highest rank down."""
        keys, run_starts = [], {run.start for run in self.runs}
        for place in range(first, stop):
            keys += [self.run_key(place)] if place in run_starts else []
            keys += [self.keys[place], *(self.window_key(place, layer) for layer in self.windows)]
        return keys

    def tie(self, run: range) -> None:
        """A run's entries depend on its later tokens too, so they are named after its last."""
        self.runs.append(run)
        for place in run:
            self.keys[place] = self._ranked(main_key(self._digests[run[-1]], place), place)

    def places_of(self, part: Part) -> tuple[int, range]:
        """The first layer of the part's group, and the places that the part covers."""
        places = range(part.start // self.step, part.end // self.step)
        return self._groups.index(part.group) if part.group in self._groups else STATES, places

    def encode(self, sequence: SequenceRef, place: int, layer: int | None) -> memoryview:
        """The main entry, or that of the window group which `layer` leads."""
        layers = self.windows[layer] if layer is not None else self.full_layers
        start = place * self.step
        # With its key as its salt, an entry loads nowhere else, and does not show the real salt.
        return _snapshot.encode(
            self.cache,
            sequence,
            start,
            start + self.step,
            tokens=self.tokens_of(place),
            salt=str(self.keys[place]),
            layers=layers if self.windows else None,
        )

    def _ranked(self, key: str, place: int, above_main: int = 0) -> str:
        return ranked(key, self.used_at - (3 * place + 1 - above_main) * RANK_STEP)
