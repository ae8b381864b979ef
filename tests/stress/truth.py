"""What a sequence must hold, worked out from its tokens alone."""

import dataclasses
import zlib

import numpy as np

from reference import rotate

LAYERS, HEADS, KV_HEADS, DIM = 2, 4, 2, 32
_PRIME = 4093
# As in a real model, a token's queries, keys and values depend on every token before it.
_ROWS = np.random.default_rng(0).uniform(-1, 1, (_PRIME, LAYERS, HEADS + 2 * KV_HEADS, DIM))
_ROWS = _ROWS.astype(np.float16)


@dataclasses.dataclass(frozen=True)
class Truth:
    salt: str
    tokens: tuple = ()
    states: tuple = ()  # for each token, a hash of the salt and the tokens so far
    held: tuple = ()  # the positions that a window has not dropped
    window: tuple | None = None  # size and sinks

    def extended(self, tokens):
        states, state = [], self.states[-1] if self.states else zlib.crc32(self.salt.encode())
        for token in tokens:
            state = zlib.crc32(b"%d" % token, state)
            states.append(state)
        new = range(len(self.tokens), len(self.tokens) + len(states))
        return dataclasses.replace(
            self,
            tokens=(*self.tokens, *tokens),
            states=(*self.states, *states),
            held=(*self.held, *new),
        )

    def slid(self):
        if self.window is None or len(self.held) <= self.window[0]:
            return self
        size, sinks = self.window
        return dataclasses.replace(self, held=self.held[:sinks] + self.held[sinks - size :])

    def cut(self, length):
        return Truth(self.salt).extended(self.tokens[:length])

    def inputs(self, positions):
        """q, k and v, each [layer, token, head, dim]."""
        rows = _ROWS[[self.states[i] % _PRIME for i in positions]].swapaxes(0, 1)
        return np.split(rows, [HEADS, HEADS + KV_HEADS], axis=2)

    def rotated(self, positions):
        """The same in float64, after RoPE."""
        q, k, v = self.inputs(positions)
        q, k = (np.stack([rotate(layer, positions) for layer in x]) for x in (q, k))
        return q, k, v.astype(np.float64)
