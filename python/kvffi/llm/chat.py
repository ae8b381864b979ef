"""Text to tokens and back, with the model's chat template."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from .checkpoint import read_json
from .tokenizer import Tokenizer

_PLACEHOLDER = "\ue000kvffi\ue000"


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8-sig")
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template}.get("default")
    return template if isinstance(template, str) else None


class Chat:
    """A checkpoint's tokenizer, chat template and stop tokens."""

    def __init__(self, folder: Path) -> None:
        self.tokenizer = Tokenizer(folder / "tokenizer.json")
        settings = _optional_json(folder / "tokenizer_config.json")
        self._template = _template(folder, settings)
        self._names = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        self.stop_tokens: set[int] = set()
        for name in ("config.json", "generation_config.json"):
            stops = _optional_json(folder / name).get("eos_token_id")
            stops = stops if isinstance(stops, list) else [stops]
            self.stop_tokens.update(token for token in stops if isinstance(token, int))
        if (token := self.tokenizer.find(self._names.get("eos_token") or "")) is not None:
            self.stop_tokens.add(token)

    def _render(self, template: str, message: str) -> str:
        # A template is code from a stranger, hence the sandbox.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            return environment.from_string(template).render(
                messages=[{"role": "user", "content": message}],
                add_generation_prompt=True,
                raise_exception=_refuse,
                strftime_now=time.strftime,
                **self._names,
            )
        except Exception as error:
            raise ValueError(f"the model's chat template failed: {error}") from None

    def encode(self, text: str, *, markup: bool = False, start: bool = False) -> list[int]:
        """Tokens of `text`. Only with `markup` do special tokens' names stand for those tokens."""
        return self.tokenizer.encode(text, markup=markup, start=start)

    def prompt(self, message: str) -> list[int]:
        """The tokens that ask the model to answer `message`, or without a template continue it."""
        if self._template is None:
            return self.encode(message, start=True)
        if not any(name in message for name in self.tokenizer.special_names):
            return self.encode(self._render(self._template, message), markup=True)
        # The message must not be able to end its own turn.
        before, _, after = self._render(self._template, _PLACEHOLDER).partition(_PLACEHOLDER)
        parts = ((before, True), (message, False), (after, True))
        return [token for text, markup in parts for token in self.encode(text, markup=markup)]

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text of `tokens`, piece by piece, never splitting a character."""
        decode = self.tokenizer.decoder()
        for token in tokens:
            if piece := decode(token):
                yield piece
