"""The shape of a Llama model, read from its ``config.json``, and how it is split among workers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

PREFILL_CHUNK = 512
"""The most tokens in one forward step of a compiled model."""

_LLAMA3_FIELDS = (
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
)


def _positive(config: Mapping[str, Any], name: str, default: float | None = None) -> float:
    value = config.get(name)
    if value is None:
        value = default
    if value is None:
        raise ValueError(f"config.json has no {name!r}")
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name!r} in config.json must be a positive number, not {value!r}")
    return float(value)


def _count(config: Mapping[str, Any], name: str, default: int | None = None) -> int:
    value = _positive(config, name, default)
    if not value.is_integer():
        raise ValueError(f"{name!r} in config.json must be a whole number, not {value!r}")
    return int(value)


@dataclass(frozen=True)
class Geometry:
    """What decides the size of a model's KV cache."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> Geometry:
        """Read the fields that most transformer configs share."""
        heads = _count(config, "num_attention_heads")
        kv_heads = _count(config, "num_key_value_heads", heads)
        if heads % kv_heads:
            raise ValueError(f"config.json has {kv_heads} KV heads, which do not divide {heads}")
        usual = None if config.get("head_dim") else _count(config, "hidden_size") // heads
        head_dim = _count(config, "head_dim", usual)
        return cls(_count(config, "num_hidden_layers"), heads, kv_heads, head_dim)


@dataclass(frozen=True)
class LlamaConfig(Geometry):
    """Everything that the compiled code depends on."""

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
    def parse(cls, config: Mapping[str, Any]) -> LlamaConfig:
        """Read a Hugging Face config, refusing whatever the bundled model would get wrong."""
        _check_supported(config)
        geometry = Geometry.parse(config)
        if geometry.head_dim % 2:
            raise ValueError(f"RoPE needs an even head size, not {geometry.head_dim}")
        return cls(
            **vars(geometry),
            hidden=_count(config, "hidden_size"),
            intermediate=_count(config, "intermediate_size"),
            vocab=_count(config, "vocab_size"),
            context=_count(config, "max_position_embeddings", 2048),
            norm_eps=_positive(config, "rms_norm_eps", 1e-6),
            tied=bool(config.get("tie_word_embeddings", False)),
            **_parse_rope(config),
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
    for name in ("attention_bias", "mlp_bias", "quantization_config", "rope_interleaved"):
        if config.get(name):
            raise ValueError(f"the bundled host does not run models with {name!r}")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"the bundled host runs only silu, not {config['hidden_act']!r}")


def _parse_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    # Transformers 5 moved theta and the scaling into "rope_parameters".
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(rope, Mapping):
        raise ValueError(f"the RoPE scaling in config.json must be an object, not {rope!r}")
    theta = _positive(rope, "rope_theta", _positive(config, "rope_theta", 10000))
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return {"rope_theta": theta}
    if kind == "linear":
        return {"rope_theta": theta, "rope_scale": 1 / _positive(rope, "factor")}
    if kind == "llama3":
        scaling = {name: _positive(rope, name) for name in _LLAMA3_FIELDS}
        return {"rope_theta": theta, "rope_scaling": {"rope_type": kind, **scaling}}
    raise ValueError(f"the bundled host knows linear and llama3 RoPE scaling, not {kind!r}")
