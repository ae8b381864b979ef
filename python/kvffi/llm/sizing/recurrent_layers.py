"""The recurrent states that a hybrid model keeps for each sequence, by its family."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from ..files.hugging_face import count
from .cache_layers import RECURRENT, language_model, layer_types

_LOG = logging.getLogger("kvffi.llm")


def _sizes(text: Any, *names: str) -> list[int]:
    return [count(name, getattr(text, name, None)) for name in names]


# Each of these gives the entries of one layer's convolution inputs, and of its recurrent matrices.


def _gated_delta(text: Any) -> tuple[int, int]:
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    k_heads, v_heads, k_dim, v_dim, kernel = _sizes(text, *(f"linear_{name}" for name in names))
    return (2 * k_heads * k_dim + v_heads * v_dim) * kernel, v_heads * k_dim * v_dim


def _kimi_delta(text: Any) -> tuple[int, int]:
    heads, dim, kernel = _sizes(
        text, "linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"
    )
    return 3 * heads * dim * kernel, heads * dim * dim


def _mamba(text: Any) -> tuple[int, int]:
    """Mamba 2 also convolves what each group writes to the state and reads from it."""
    state, kernel, hidden = _sizes(text, "mamba_d_state", "mamba_d_conv", "hidden_size")
    width = getattr(text, "mamba_d_ssm", None) or int(text.mamba_expand * hidden)
    groups = getattr(text, "mamba_n_groups", 0) or getattr(text, "mamba_ngroups", 0)
    return (width + 2 * groups * state) * kernel, width * state


def _nemotron(text: Any) -> tuple[int, int]:
    names = "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"
    heads, dim, groups, state, kernel = _sizes(text, *names)
    return (heads * dim + 2 * groups * state) * kernel, heads * dim * state


def _short_convolution(text: Any) -> tuple[int, int]:
    hidden, kernel = _sizes(text, "hidden_size", "conv_L_cache")
    return hidden * kernel, 0


_FAMILIES: dict[str, Callable[[Any], tuple[int, int]]] = {
    **dict.fromkeys(
        ["olmo_hybrid", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"], _gated_delta
    ),
    **dict.fromkeys(["bailing_hybrid", "glm5_next_text", "kimi_linear"], _kimi_delta),
    **dict.fromkeys(["bamba", "falcon_h1", "granitemoehybrid", "jamba", "zamba", "zamba2"], _mamba),
    **dict.fromkeys(["lfm2", "lfm2_moe"], _short_convolution),
    "nemotron_h": _nemotron,
}


def state_bytes(config: Any) -> int:
    """One set of states, with convolution inputs in 16 bits and matrices in float32."""
    text, usual = language_model(config)
    layers = sum(kind in RECURRENT for kind in layer_types(text, usual))
    if layers == 0:
        return 0
    if text.model_type not in _FAMILIES:
        _LOG.warning("plan does not count the recurrent states of %s", text.model_type)
        return 0
    inputs, matrices = _FAMILIES[text.model_type](text)
    return layers * (2 * inputs + 4 * matrices)
