"""A tokenizer.json, through either interface of `tokenizers`: 1.0 needs Python 3.11."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers

_BEFORE_1 = tokenizers.__version__.startswith("0.")


class Tokenizer:
    """Never pads or truncates, whatever the file asks for."""

    def __init__(self, path: Path) -> None:
        try:
            read: Any = tokenizers.Tokenizer.from_file(str(path))
            self._inner = read if _BEFORE_1 else read.compile()
        except Exception as error:  # before 1.0, it raises nothing narrower
            raise ValueError(f"cannot read the tokenizer {path}: {error}") from None
        if _BEFORE_1:
            read.no_padding()
            read.no_truncation()
        added = read.get_added_tokens_decoder() if _BEFORE_1 else self._inner.added_tokens
        self.special_names: list[str] = [t.content for t in added.values() if t.special]

    def vocabulary(self) -> dict[str, int]:
        return dict(self._inner.get_vocab())

    def find(self, name: str) -> int | None:
        token: int | None = self._inner.token_to_id(name)
        return token

    def encode(self, text: str, *, markup: bool, start: bool) -> list[int]:
        options: dict[str, Any] = {"add_special_tokens": start}
        if _BEFORE_1:
            self._inner.encode_special_tokens = not markup
        else:
            options.update(encode_special_tokens=not markup, padding=None, truncation=None)
        return list(self._inner.encode(text, **options).ids)

    def decoder(self) -> Callable[[int], str | None]:
        """Takes tokens in turn, and returns the text that each completes."""
        step: Callable[[int], str | None]
        if _BEFORE_1:
            decoders: Any = tokenizers.decoders
            stream = decoders.DecodeStream(skip_special_tokens=True)
            step = functools.partial(stream.step, self._inner)
        else:
            step = self._inner.decode_stream(skip_special_tokens=True).step
        return step
