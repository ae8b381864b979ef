"""The shape of a Llama model, read from its ``config.json``, and how it is split among workers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from . import hugging_face

PREFILL_CHUNK = 512
"""The most tokens in one forward step of a compiled model."""

_LLAMA3_FIELDS = (
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
)
# What transformers is given. It would refuse the model for a flaw in a field that nothing uses.
_USED = (
    *hugging_face.COUNTS.values(),
    "model_type",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "rms_norm_eps",
    "tie_word_embeddings",
)
_UNSUPPORTED = (
    "attention_bias",
    "mlp_bias",
    "per_layer_config",
    "quantization_config",
    "rope_interleaved",
    "transformers_weights",
)


def _positive(fields: Mapping[str, Any], name: str) -> float:
    value = fields.get(name)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name!r} in config.json must be a positive number, not {value!r}")
    return float(value)


@dataclass(frozen=True)
class LlamaConfig:
    """Everything that the compiled code depends on.

    A model's id is a hash of these fields. Changing their names or types loses users' stores.
    """

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    intermediate: int
    vocab: int
    context: int
    norm_eps: float
    tied: bool
    rope_theta: float
    rope_scale: float = 1.0
    rope_scaling: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> LlamaConfig:
        """Read a Hugging Face config, refusing whatever the bundled model would get wrong."""
        _check_supported(fields)
        used = {name: fields[name] for name in _USED if fields.get(name) is not None}
        config = hugging_face.load_config(used)
        counts: dict[str, Any] = {
            ours: hugging_face.count(name, getattr(config, name))
            for ours, name in hugging_face.COUNTS.items()
        }
        hugging_face.kv_head_count(counts["kv_heads"], counts["heads"])
        if config.head_dim % 2:
            raise ValueError(f"RoPE needs an even head size, not {config.head_dim}")
        return cls(
            **counts,
            norm_eps=_positive(vars(config), "rms_norm_eps"),
            tied=bool(config.tie_word_embeddings),
            **_rope(config, fields),
        )

    def check_split(self, shards: int, stages: int) -> None:
        """Refuse a split that does not divide the model, naming the ones that do."""
        for name, count, total, parts in (
            (
                "shards",
                shards,
                math.gcd(self.kv_heads, self.intermediate),
                f"{self.kv_heads} KV heads and {self.intermediate} feed-forward channels",
            ),
            ("stages", stages, self.layers, f"{self.layers} layers"),
        ):
            valid = [n for n in range(1, total + 1) if total % n == 0]
            if count not in valid:
                raise ValueError(
                    f"{count} {name} do not divide this model's {parts}; "
                    f"use {', '.join(map(str, valid))}"
                )


def _check_supported(config: Mapping[str, Any]) -> None:
    architectures = config.get("architectures") or ["LlamaForCausalLM"]
    model_type = config.get("model_type")
    if model_type != "llama" or architectures != ["LlamaForCausalLM"]:
        raise ValueError(
            f"the bundled host runs only LlamaForCausalLM, but this model has model_type "
            f"{model_type!r} and architectures {config.get('architectures')!r}"
        )
    for name in _UNSUPPORTED:
        if config.get(name):
            raise ValueError(f"the bundled host does not run models with {name!r}")
    if config.get("is_causal") is False:
        raise ValueError("the bundled host runs only causal attention, but 'is_causal' is false")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"the bundled host runs only silu, not {config['hidden_act']!r}")


def _rope(config: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    with hugging_face.calling("transformers cannot read the RoPE settings in config.json"):
        config.standardize_rope_params()  # as its model does, which takes in top-level fields
        rope, newer = config.rope_parameters, dict(fields.get("rope_parameters") or {})
    theta, kind = _positive(rope, "rope_theta"), rope["rope_type"]
    if newer.get("rope_theta", theta) != theta:
        # Transformers drops "rope_parameters" for "rope_scaling", and its theta along with it.
        raise ValueError(
            f"config.json has a 'rope_theta' of {newer['rope_theta']} in 'rope_parameters', but "
            f"its 'rope_scaling' goes with {theta:g}; keep only 'rope_parameters'"
        )
    if kind == "default":
        return {"rope_theta": theta}
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise ValueError("the bundled host does not run models with 'partial_rotary_factor'")
    if kind == "linear":
        return {"rope_theta": theta, "rope_scale": 1 / _positive(rope, "factor")}
    if kind == "llama3":
        scaling = {name: _positive(rope, name) for name in _LLAMA3_FIELDS}
        return {"rope_theta": theta, "rope_scaling": {"rope_type": kind, **scaling}}
    raise ValueError(f"the bundled host knows linear and llama3 RoPE scaling, not {kind!r}")
