"""What the calls of a model need to know of the `generate` that makes them."""

from __future__ import annotations

import dataclasses
import functools
import threading
from typing import Any

import torch
from transformers import DynamicCache

from ._batch import Batch
from ._call import CACHE_NAMES, TOKEN_TYPES
from ._image_formats import PIXELS, ImageFormat, Inputs
from ._images import Image, find_images
from ._methods import ReplacedMethod
from ._monitor import Finding

_LIMITS = ("max_new_tokens", "max_length")
_DEFAULT_LIMIT = 20  # that of transformers
_DRAFT_TOKENS = 32  # that a step may have beyond the longest answer
_FEATURES = "mm_encoder_outputs"
# With these, `generate` wants more than logits of the prompt, or does not run on kvffi.
_NEED_WHOLE_PROMPT = {"cache_implementation", "output_attentions", "output_hidden_states"}
# With these, it needs the images' features itself.
_NEED_FEATURES = {"assistant_model", "assistant_early_exit", "custom_generate", "token_healing"}
_BESIDE_IMAGES = {"input_ids", "attention_mask", "position_ids", "use_cache", "logits_to_keep"}
_BESIDE_IMAGES |= {*TOKEN_TYPES, *CACHE_NAMES}


@dataclasses.dataclass(frozen=True)
class HeldImages:
    """Kept from `generate`, which would encode them before kvffi has looked for a prefix."""

    form: ImageFormat
    rows: list[list[Image]]
    inputs: Inputs

    def restore(self, arguments: dict[str, Any]) -> dict[str, Any] | None:
        """The arguments of the prompt's call with its images, or None if this is another call."""
        ids = arguments.get("input_ids")
        if ids is None or not (ids == self.form.placeholder).any():
            return None
        inputs = self.inputs
        if (repeats := len(ids) // len(self.rows)) > 1:  # for beams, or several answers
            images = (image for row in self.rows for image in row * repeats)
            inputs = self.form.join(part for image in images for part in image.parts)
        others = {name: own for name, own in arguments.items() if name != _FEATURES}
        device = ids.device  # `generate` moves the inputs that it has to the model
        return others | {name: own.to(device) for name, own in inputs.items()}


@dataclasses.dataclass(eq=False)
class Generation:
    attachment: object
    outer: Generation | None
    """The run that this one is part of, as an assistant's is."""
    salt: str
    tokens_to_come: int
    """The most that it may add to each row."""
    chunk_tokens: int | None = None
    """Its `prefill_chunk_size`, if kvffi cuts the chunks in place of transformers."""
    images: HeldImages | None = None
    """Until its first call takes them."""
    batch: Any = None
    """That of its first call. Any other belongs to a callback, such as a logits processor."""
    is_checked: bool = False
    """Whether it will end with a check of the model, and so may publish its answer."""
    reused_tokens: int = 0
    """How many of its prompt's tokens were cached."""

    def notice_restart(self, arguments: dict[str, Any], long_after: float) -> None:
        """Lets the batch go if a call without it starts over, as Phi-3's does for long factors."""
        ids = arguments.get("input_ids")
        if isinstance(self.batch, Batch) and isinstance(ids, torch.Tensor):
            width = self.batch.get_seq_length()
            if width <= long_after < ids.shape[-1] == width + 1:
                self.batch.rows.park()
                self.batch = None


class _Thread(threading.local):
    generation: Generation | None = None


generating = _Thread()


def most_new_tokens(model: Any, arguments: dict[str, Any]) -> int:
    """How many tokens a `generate` with these arguments may add to a row, drafts included."""
    settings = [arguments.get("generation_config"), model.generation_config]
    limits = [arguments.get(name) for name in _LIMITS]
    limits += [getattr(own, name, None) for own in settings for name in _LIMITS]
    return int(next(filter(None, limits), _DEFAULT_LIMIT)) + _DRAFT_TOKENS


def _setting(model: Any, arguments: dict[str, Any], name: str) -> Any:
    settings = [arguments.get("generation_config"), model.generation_config]
    found = [arguments.get(name), *(getattr(own, name, None) for own in settings)]
    return next((own for own in found if own is not None), None)


def _prompt_of(args: tuple[Any, ...], arguments: dict[str, Any]) -> Any:
    return args[0] if args else arguments.get("input_ids", arguments.get("inputs"))


def take_images(
    model: Any, finding: Finding, args: tuple[Any, ...], arguments: dict[str, Any]
) -> HeldImages | None:
    """Takes the pixels out of the arguments, if nothing but kvffi will see the first call."""
    form, setting = finding.runner.image_format, functools.partial(_setting, model, arguments)
    # In releases without that argument, `generate` leaves the encoding to the first call.
    if not form or arguments.get(PIXELS) is None or _FEATURES not in finding.runner.parameters:
        return None
    given = {name for name, own in arguments.items() if own is not None}
    caches = [arguments[name] for name in CACHE_NAMES if name in given]
    if (
        len(args) > 1
        or finding.refusal
        or finding.doubt
        or not _is_called_directly(model)
        or given & set(finding.runner.parameters) - {*_BESIDE_IMAGES, *form.names}
        or any(type(own) is not DynamicCache or own.get_seq_length() for own in caches)
        or any(map(setting, _NEED_WHOLE_PROMPT | _NEED_FEATURES))
        or setting("use_cache") is False
        or (setting("prefill_chunk_size") and not finding.runner.chunk_tokens)
        or not (rows := find_images(form, _prompt_of(args, arguments), arguments))
    ):
        return None
    inputs = {name: arguments[name] for name in form.names if name in given}
    del arguments[PIXELS]
    return HeldImages(form, rows, inputs)


def _is_called_directly(model: Any) -> bool:
    return isinstance(model.forward, ReplacedMethod) and not (
        model._forward_pre_hooks
        or model._forward_hooks
        or model._compiled_call_impl
        or model.training
        or torch.compiler.is_compiling()
    )


def take_chunk_size(
    model: Any,
    finding: Finding,
    args: tuple[Any, ...],
    arguments: dict[str, Any],
    images: HeldImages | None,
) -> int | None:
    """Turns `prefill_chunk_size` off in the arguments and returns it, if kvffi can cut the chunks.

    Transformers would show kvffi only the first chunk, in which to look for a cached prefix.
    """
    setting = functools.partial(_setting, model, arguments)
    size = setting("prefill_chunk_size")
    if not size or len(args) > 1 or finding.refusal or finding.doubt or model.training:
        return None
    ids = _prompt_of(args, arguments)
    tensors = {name for name, own in arguments.items() if isinstance(own, torch.Tensor)}
    positions = finding.runner.positions
    if not images and (
        not finding.runner.chunk_tokens
        or not isinstance(ids, torch.Tensor)
        or ids.shape[-1] >= min(positions.long_after, positions.dynamic_from)
        or tensors - {"inputs", "input_ids", "attention_mask"}
        or any(arguments.get(name) is not None for name in CACHE_NAMES)
        or any(map(setting, _NEED_WHOLE_PROMPT))
    ):
        return None
    arguments["prefill_chunk_size"] = None
    return int(size)
