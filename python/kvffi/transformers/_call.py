"""The arguments of one call of a model, and what they allow to be reused."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from . import _names
from ._description import rewritten_by_rope
from ._image_formats import ImageFormat
from ._images import Image, ImagePrompt, find_images
from ._masks import as_boolean
from ._refusal import NO_WEIGHTS, refuse
from ._switch import PASSED_THROUGH

CACHE_NAMES = ("cache", "past_key_values")
LONG = "long"  # among a call's circumstances: longrope uses its long factors
_INPUTS = ("input_ids", "attention_mask", "position_ids")
_FOR_ALL_POSITIONS = ("labels", "output_hidden_states", "output_router_logits")
# Arguments that change what is returned, but no key or value.
_NEUTRAL = {*_FOR_ALL_POSITIONS, "use_cache", "return_dict", "logits_to_keep", "output_attentions"}
_NEUTRAL |= PASSED_THROUGH
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


@dataclasses.dataclass(frozen=True)
class Positions:
    """What else than a token's place in its row can change its keys, in one model."""

    are_indices: bool = True
    """Padding changes nothing, and no `position_ids` mean 0, 1, 2 and so on."""
    restart: bool = False
    """No `position_ids` mean 0, 1, 2 even after a past."""
    padded_limit: float = float("inf")
    """From this column on, padding matters all the same."""
    long_after: float = float("inf")
    """Longrope: a call that goes past this many positions rotates all its keys otherwise."""
    dynamic_from: float = float("inf")
    """Dynamic RoPE: from this many positions on, each call rotates in a way of its own."""
    shifters: tuple[Any, ...] = ()
    """Qwen-VL's modules that keep `rope_deltas`: what the last image adds to later positions."""
    dynamic_ropes: tuple[Any, ...] = ()
    """The modules that keep the frequencies of the longest call so far."""

    def forget_other_calls(self) -> None:
        """Keeps one user's length from reaching another's keys."""
        for module in self.dynamic_ropes:
            for name, original in rewritten_by_rope(module).items():
                setattr(module, name, getattr(module, original))

    def of_images(self, arguments: dict[str, Any]) -> torch.Tensor:
        """Qwen-VL's positions for a first call, which leave their mark on it as its own would."""
        names = ("input_ids", "mm_token_type_ids", "image_grid_thw", "attention_mask")
        owner = self.shifters[0]
        found, owner.rope_deltas = owner.get_rope_index(**{n: arguments.get(n) for n in names})
        return found

    def are_shifted(self) -> bool:
        return any(own.rope_deltas is not None and own.rope_deltas.any() for own in self.shifters)


class Call:
    """`arguments` are by name, without the cache. `past` is the `real` of the cache's `Rows`."""

    def __init__(self, arguments: dict[str, Any], past: torch.Tensor | None, config: Any) -> None:
        past = torch.ones((0, 0), dtype=torch.bool, device="cpu") if past is None else past
        self.arguments, self._config, self._past = arguments, config, past.shape[1]
        ids, embeddings = arguments.get("input_ids"), arguments.get("inputs_embeds")
        given = ids if embeddings is None else embeddings
        if not isinstance(given, torch.Tensor) or given.ndim < 2 or 0 in given.shape:
            refuse("it needs input_ids or inputs_embeds, of [batch, token]")
        self.size, self.width = given.shape[:2]
        if self._past and self.size != len(past):
            raise ValueError(f"the cache has {len(past)} rows, but the input has {self.size}")
        if self._wants("output_attentions"):
            refuse(NO_WEIGHTS)
        self.real = self._read_mask(past if self._past else past.new_ones((self.size, 0)))
        """Boolean [row, column] of the past and this call: which are no padding."""
        self.extras = sorted(
            name
            for name, value in arguments.items()
            if name not in _NEUTRAL and name not in _INPUTS and not _is_absent(value)
        )
        mask = arguments.get("attention_mask")
        self.is_left_padded = (mask is None or mask.ndim == 2) and not (
            self.real[:, :-1] > self.real[:, 1:]
        ).any()
        self.prompts: list[ImagePrompt] = []
        """Each row, once `read_images` has found images that can be reused."""
        self._is_image = self.real.new_zeros((1, 1))
        self._lags: torch.Tensor | None = None  # [row, column]: each index less its position
        if not self._past:
            self._check_rows()

    def _check_rows(self) -> None:
        """Refuses a first call that has several documents in a row, or depends on its padding."""
        positions, keep = self.arguments.get("position_ids"), self.arguments.get("logits_to_keep")
        if positions is not None and positions.ndim == 3 and len(positions) == 4:
            positions = positions[0]  # Qwen-VL's: the text's, and then three for images
        if positions is not None and positions.shape in ((1, self.width), self.real.shape):
            restarts = (positions[:, 1:] < positions[:, :-1]).cpu()
            if (restarts & self.real[:, 1:] & self.real[:, :-1]).any():
                refuse("a row has several documents packed into it")
        # kvffi computes nothing for padding, but a loss or the next token could be taken from it.
        if not self.real.all() and self.arguments.get("labels") is not None:
            refuse("it computes no loss over padded rows")
        if isinstance(keep, int) and keep > 0 and (self.real.any(1) > self.real[:, -1]).any():
            refuse("the last logits are those of padding; pad on the left")

    def _wants(self, name: str) -> bool:
        given = self.arguments.get(name)
        return not _is_absent(getattr(self._config, name, None) if given is None else given)

    def _read_mask(self, past: torch.Tensor) -> torch.Tensor:
        mask, total = self.arguments.get("attention_mask"), self._past + self.width
        if mask is not None and getattr(mask, "ndim", 0) != 2:
            new = as_boolean(mask, total)[:, :, self._past :].diagonal(0, 1, 2)
            return torch.cat([past, new.expand(self.size, -1)], 1)
        if mask is not None and tuple(mask.shape) != (self.size, total):
            refuse(
                f"attention_mask must cover the cache's {self._past} tokens and the {self.width} "
                f"new ones of {self.size} rows, but has the shape {tuple(mask.shape)}"
            )
        real = past.new_ones((self.size, total)) if mask is None else mask.cpu() != 0
        if not torch.equal(real[:, : self._past], past):
            refuse("the attention mask differs from the one that the cached tokens were given")
        return real

    @property
    def wants_only_logits(self) -> bool:
        """Whether the caller gets just the logits of each row's last columns, and the cache."""
        keep = self.arguments.get("logits_to_keep", 0)
        is_count = isinstance(keep, int) and keep >= 0
        more = [
            getattr(self._config, name, None) for name in (*_FOR_ALL_POSITIONS, "output_attentions")
        ]
        more += map(self.arguments.get, _FOR_ALL_POSITIONS)
        return is_count and all(map(_is_absent, more)) and bool(self.real[:, -1].all())

    def wanted_columns(self) -> int:
        """How many of the last positions the caller gets anything of."""
        keep = self.arguments.get("logits_to_keep")
        if not isinstance(keep, int) or keep <= 0 or any(map(self._wants, _FOR_ALL_POSITIONS)):
            return int(self.width)
        return int(min(keep, self.width))

    def read_images(self, form: ImageFormat, positions: Positions) -> None:
        """Takes a first call apart into `prompts`, if it has nothing but text and known images."""
        arguments, ids = self.arguments, self.arguments.get("input_ids")
        if self._past or not self.is_left_padded or {*self.extras} - {*form.names, *TOKEN_TYPES}:
            return
        if (rows := find_images(form, ids, arguments)) is None:
            return
        is_image = (arguments["input_ids"] == form.placeholder).cpu()
        types = {name: arguments[name] for name in TOKEN_TYPES if name in self.extras}
        if (is_image > self.real).any() or not all(
            torch.equal(own.cpu().long(), is_image.long()) for own in types.values()
        ):
            return
        if positions.shifters and arguments.get("position_ids") is None:
            if "mm_token_type_ids" not in types:
                return
            arguments["position_ids"] = positions.of_images(arguments)
        given = arguments.get("position_ids")
        if given is None:
            given = torch.arange(self.width, device=arguments["input_ids"].device)[None]
        if given.shape[-2:] not in ((1, self.width), self.real.shape):
            return
        by_token = {"input_ids": ids, "position_ids": given, **types}
        self.prompts = [
            ImagePrompt(
                form,
                [Image(own.start - first, own.end - first, own.parts) for own in images],
                {name: _row_of(own, row)[..., first:] for name, own in by_token.items()},
            )
            for row, (images, first) in enumerate(
                zip(rows, (~self.real).sum(1).tolist(), strict=True)
            )
        ]
        self._is_image = is_image

    def circumstances(self, positions: Positions) -> list[str] | None:
        """What beside the tokens decides their keys, for the salt. None if no salt can say it."""
        found, total = [name for name in self.extras if name in TOKEN_TYPES], self.real.shape[1]
        is_text = found == self.extras and not any(self.arguments[name].any() for name in found)
        if not self.is_left_padded or not (is_text or self.prompts):
            return None
        given = self.arguments.get("position_ids")
        is_padded = not self.real.all()
        if is_padded and (
            given is None or not positions.are_indices or total >= positions.padded_limit
        ):
            return None
        ids = self.arguments["input_ids"]
        if positions.shifters and ((ids < 0) | (ids.long() > _names.MOST_ID)).any():
            return None  # they would be mistaken for names, where the model raises
        if given is None and positions.restart and self._past:
            return None
        if given is None and positions.are_shifted() and (self._past or not positions.are_indices):
            return None
        if given is not None:
            if given.shape[-1] != self.width or not self._read_lags(given.cpu(), positions):
                return None
            total = int(given.max()) + 1
            found += [] if positions.are_indices else ["position_ids"]
        if total >= positions.dynamic_from:
            return None
        return found + [LONG] * (total > positions.long_after)

    def _read_lags(self, given: torch.Tensor, positions: Positions) -> bool:
        """Whether the tokens' names can tell these positions."""
        lags = (self.real.cumsum(1)[:, self._past :] - 1 - given) * self.real[:, self._past :]
        if not positions.shifters or not (self._past or self.prompts):
            return not lags.any()
        if lags.ndim == 3 and len(lags) == 4:  # the first axis is for the mask
            if lags[0].any():
                return False
            lags = lags[1:]
        axes = lags.reshape(-1, self.size, self.width) * ~self._is_image
        self._lags = axes[0]
        return bool(((axes == axes[0]) & (axes >= 0) & (axes <= _names.MOST_LAG)).all())

    def tokens(self) -> list[list[int]]:
        """The names of each row's new tokens, without padding. It needs `circumstances` first."""
        ids, real = self.arguments["input_ids"].cpu(), self.real[:, self._past :]
        ids = ids if self._lags is None else _names.lagging(ids.long(), self._lags)
        rows = [row[own].tolist() for row, own in zip(ids, real, strict=True)]
        for names, prompt in zip(rows, self.prompts, strict=False):
            for image in prompt.images:
                names[image.start : image.end] = prompt.names_of(image)
        return rows

    def without_first(self, columns: int, give_positions: bool) -> dict[str, Any]:
        """The arguments without the first columns, which the cache has."""
        arguments = dict(self.arguments)
        if give_positions and arguments.get("position_ids") is None:
            device = arguments["input_ids"].device
            arguments["position_ids"] = torch.arange(self.width, device=device)[None]
        for name in ("input_ids", "position_ids", *TOKEN_TYPES):
            if arguments.get(name) is not None:
                arguments[name] = arguments[name][..., columns:]
        return arguments


def _row_of(tensor: torch.Tensor, row: int) -> torch.Tensor:
    """Of [..., row, column], where one row may stand for all."""
    return tensor if tensor.shape[-2] == 1 else tensor[..., row : row + 1, :]


def _is_absent(value: object) -> bool:
    return value is None or value is False or (isinstance(value, dict) and not value)
