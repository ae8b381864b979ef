"""Has a model's layers call kvffi for their attention, but only while one call runs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from ._masks import NO_WEIGHTS, LazyMask, refuse

NAME = "kvffi"
_FIELD = "_attn_implementation_internal"
_RULES = {"scaling", "softcap", "s_aux", "sinks"}
# These reach the attention function, but do not change what eager attention computes.
_IGNORED = {
    *("sliding_window", "position_ids", "cache_position", "use_cache", "return_dict"),
    *("output_hidden_states", "output_router_logits", "num_items_in_batch", "logits_to_keep"),
    *("labels", "shift_labels", "token_type_ids", "mm_token_type_ids"),
}


class Listener(Protocol):
    def attend(self, module: Any, q: Any, k: Any, v: Any, mask: Any, rules: dict[str, Any]) -> Any:
        """Tensors are [batch, head, token, dim], and the result is [batch, token, head, dim]."""


class _Running(threading.local):
    listener: Listener | None = None


running = _Running()
_switching = threading.Lock()
_switched: dict[int, list[Any]] = {}  # by a config's id: its calls, and its own implementation


def _attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any
) -> tuple[torch.Tensor, None]:
    if running.listener is None:
        raise RuntimeError("this model shares its config with one that runs on kvffi; copy it")
    if query.requires_grad or key.requires_grad or value.requires_grad:
        refuse("no gradients flow through its cache; call the model under torch.no_grad()")
    for name, option in options.items():
        if name in _RULES or name in _IGNORED or option is None:
            continue
        if name == "output_attentions" and option:
            refuse(NO_WEIGHTS)
        if name == "dropout" and option:
            refuse("it has no attention dropout; call model.eval()")
        if name not in ("output_attentions", "dropout") and not (name == "is_causal" and option):
            refuse(f"the attention keyword {name!r} is unknown to it")
    return running.listener.attend(module, query, key, value, attention_mask, options), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, LazyMask)


@contextlib.contextmanager
def switched(configs: Iterable[Any], listener: Listener | None) -> Iterator[None]:
    """Sends attention to `listener`, or with None makes it eager. Models may share a config."""
    outer, entered = running.listener, []
    try:
        running.listener = listener
        with _switching:
            for config in configs:
                entry = _switched.setdefault(id(config), [0, vars(config).get(_FIELD)])
                entered.append((config, entry))
                entry[0] += 1
                vars(config)[_FIELD] = NAME if listener else "eager"
        yield
    finally:
        running.listener = outer
        with _switching:
            for config, entry in entered:
                entry[0] -= 1
                vars(config)[_FIELD] = NAME if entry[0] else _switched.pop(id(config))[1]
