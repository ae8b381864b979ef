"""Finds a model's layers by running it, and checks that kvffi then gives eager attention's logits.

Configs differ by family and leave much to the code, so nothing here relies on them for a layer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import DynamicCache

from ..cache import PagedKVCache
from ..settings import Layer
from ._batch import Batch
from ._call import Positions
from ._hooks import switched
from ._masks import LazyMask, MaskCheck, refuse
from ._runner import Runner
from ._step import Attention

_LENGTH = 8
_STEPS = (slice(0, 5), slice(5, 6), slice(6, 8))
_RECURRENT = ("linear", "mamba", "conv", "hybrid", "recurrent")  # in the names of layer types


class _Recorder:
    """Listens to the attention function, and answers with zeros."""

    def __init__(self, runner: Runner, batch: Batch) -> None:
        self.batch, self._runner = batch, runner
        self.configs: list[Any] = []
        self._stored: list[tuple[Any, Any, Layer]] = []
        self._reaches: dict[LazyMask, dict[str, int]] = {}
        self._check = MaskCheck(torch.ones((1, _LENGTH), dtype=torch.bool), _LENGTH)

    def attend(self, module: Any, q: Any, k: Any, v: Any, mask: Any, rules: dict[str, Any]) -> Any:
        runner, number = self._runner, len(self._runner.attentions)
        if not isinstance(mask, LazyMask) or not q.shape[2] == k.shape[2] == _LENGTH:
            refuse(f"{type(module).__name__} has a mask or tokens of its own")
        if mask not in self._reaches:
            try:
                self._reaches[mask] = mask.reach()
            except IndexError:
                size, runner.checks_every_mask = mask.arguments.get("local_size"), True
                self._reaches[mask] = {"window": size} if size else {}
        sinks = rules.get("s_aux", rules.get("sinks"))
        layer = Layer(
            **self._reaches[mask],
            softcap=rules.get("softcap") or None,
            sink_logits=None if sinks is None else sinks.flatten().tolist(),
            rope=None,
            num_qo_heads=q.shape[1],
            num_kv_heads=k.shape[1],
            head_dim=k.shape[3],
            v_head_dim=v.shape[3],
        )
        self._check.check(mask, layer, number)
        if self._check.span_ends(mask).tolist() != [list(range(1, _LENGTH + 1))]:
            refuse("the model's attention is bidirectional; is its config's is_decoder set?")
        if runner.device not in (None, q.device):
            refuse(f"the model's layers are on both {runner.device} and {q.device}")
        runner.dtype, runner.device = runner.dtype or v.dtype, q.device
        same = (
            i
            for i, own in enumerate(self._stored)
            if own[0] is k and own[1] is v and own[2] == layer
        )
        index = next(same, len(self._stored))
        if stores := index == len(self._stored):
            self._stored.append((k, v, layer))
        runner.attentions.append(
            Attention(module, index, stores, layer, mask.arguments.get("local_size"))
        )
        self.configs += [getattr(module, "config", None), mask.arguments.get("config")]
        return v.new_zeros((1, _LENGTH, q.shape[1], v.shape[3]))


def new_cache(runner: Runner, **options: Any) -> PagedKVCache:
    first = runner.layers[0]
    sizes = {name: getattr(first, name) for name in ("num_qo_heads", "num_kv_heads", "head_dim")}
    return PagedKVCache(
        num_layers=len(runner.layers),
        **sizes,
        layers=runner.layers,
        dtype=runner.dtype,
        device=runner.device,
        **options,
    )


def probe(model: Any, forward: Callable[..., Any]) -> Runner:
    """Raises ValueError, which names the reason, for a model that kvffi cannot serve."""
    text = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        refuse(f"{type(model).__name__} is an encoder-decoder model")
    kinds = map(str, getattr(text, "layer_types", None) or ())
    if getattr(model, "_is_stateful", False) or any(
        word in kind for kind in kinds for word in _RECURRENT
    ):
        refuse(f"{type(model).__name__} has recurrent layers")
    configs = (getattr(module, "config", None) for module in model.modules())
    runner = Runner(forward, text, _distinct([text, *configs]))
    if not runner.cache_name:
        refuse(f"{type(model).__name__} takes no cache")
    if not type(model)._can_set_attn_implementation():
        refuse(f"{type(model).__name__} does not use transformers' attention interface")
    try:
        with _at_rest(model):
            _examine(model, runner)
    except Exception as error:
        is_refusal = str(error).startswith("kvffi")
        if is_refusal or isinstance(error, MemoryError | torch.OutOfMemoryError):
            raise
        raise ValueError(
            f"kvffi cannot run {type(model).__name__}, which failed in a trial with "
            f"{type(error).__name__}: {error}"
        ) from error
    return runner


def _distinct(configs: list[Any]) -> list[Any]:
    return list({id(own): own for own in configs if hasattr(own, "_attn_implementation")}.values())


@contextlib.contextmanager
def _at_rest(model: Any) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with (
            torch.no_grad(),
            torch.autocast(model.device.type, enabled=False),
            torch.random.fork_rng([]),
        ):
            yield
    finally:
        for module, training in modes:
            module.training = training


def _examine(model: Any, runner: Runner) -> None:
    first = model.get_input_embeddings().weight.shape[0] // 3  # special tokens lie at the ends
    ids = torch.arange(first, first + _LENGTH, device=model.device)[None]
    options = {"return_dict": True, "output_attentions": False}
    sizes: dict[str, Any] = dict.fromkeys(
        ("num_layers", "num_qo_heads", "num_kv_heads", "head_dim", "max_tokens"), 1
    )
    recorder = _Recorder(runner, Batch.adopt(DynamicCache(), PagedKVCache(**sizes)))
    with switched(runner.configs, None):
        expected = runner.forward(input_ids=ids, use_cache=False, **options)[0]
    with switched(runner.configs, recorder):
        runner.forward(
            input_ids=ids, use_cache=True, **options, **{runner.cache_name: recorder.batch}
        )
    if not runner.attentions:
        refuse(f"{type(model).__name__} does not use transformers' attention interface")
    is_limited = any(layer.window or layer.chunk for layer in runner.layers)
    if any(DynamicCache(config=runner.config).is_sliding) and not is_limited:
        refuse("transformers' own cache gives this model a window, but its mask has none")
    runner.configs = _distinct(recorder.configs)  # an image encoder keeps its own attention
    cache = new_cache(runner, max_tokens=64)

    def agrees(calls: list[dict[str, Any]]) -> bool:
        batch = Batch.adopt(DynamicCache(), cache)
        outputs = [runner.run(batch, arguments | options)[0] for arguments in calls]
        return _is_close(torch.cat(outputs, 1)[:, -_LENGTH:], expected, runner.dtype)

    if not agrees([{"input_ids": ids[:, own]} for own in _STEPS]):
        refuse(f"{type(model).__name__} mixes its tokens otherwise than by plain attention")
    padded = torch.cat([ids[:, :3], ids], 1)
    indices = torch.arange(-3, _LENGTH, device=ids.device)[None]
    call = {
        "input_ids": padded,
        "attention_mask": (indices >= 0).long(),
        "position_ids": indices.clamp(0),
    }
    are_indices = {"position_ids", "attention_mask"} <= set(runner.parameters) and agrees([call])
    runner.positions = dataclasses.replace(_limits(runner.config), are_indices=are_indices)


def _is_close(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    """In 16 bits, rounding may send a token or two to other experts."""
    found, expected = (x[0].float().nan_to_num(0, 0, 0).clamp(-1e4, 1e4) for x in (found, expected))
    errors = ((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(1e-20)).sort().values
    return bool(errors[-1] < 1e-3 if dtype == torch.float32 else errors[-3] < 0.1)


def _limits(config: Any) -> Positions:
    """What only long calls would show."""
    given = getattr(config, "rope_parameters", None) or {}
    ropes = [rope for rope in (given, *given.values()) if isinstance(rope, dict)]
    long = [
        rope["original_max_position_embeddings"]
        for rope in ropes
        if rope.get("rope_type") == "longrope"
    ]
    long_after, dynamic_from = min(long, default=math.inf), math.inf
    if any("dynamic" in str(rope.get("rope_type")) for rope in ropes):
        dynamic_from = config.max_position_embeddings
    elif len(set(long)) > 1:  # a salt tells of only one such length
        dynamic_from = long_after
    # Llama 4 scales its queries by their column.
    scales = getattr(config, "attn_temperature_tuning", False)
    return Positions(
        padded_limit=config.floor_scale if scales else math.inf,
        long_after=long_after,
        dynamic_from=dynamic_from,
    )
