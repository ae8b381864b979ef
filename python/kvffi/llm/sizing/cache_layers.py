"""What each layer of a model keeps for a token, for the families that transformers knows.

Transformers fills in a family's defaults and gives most fields one name. What is left here is
what only a family's PyTorch code says. tests/llm/test_plan_families.py runs that code to check it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..files.hugging_face import calling, count, kv_head_count

# Layer types, in the spellings of every version. A hybrid layer has recurrent state as well.
_FULL = {
    "attention",
    "deepseek_sparse_attention",
    "full_attention",
    "global",
    "hybrid",
    "indexed_attention",
    "minimax_m3_sparse",
    "qwen_sparse_attention",
    "reference_sliding_attention",  # slides over the answer, but keeps the whole prompt
}
_SLIDING = {"hybrid_sliding", "local", "sliding_attention"}
_ONLY_STATES = {"conv", "linear_attention", "mamba", "recurrent"}
_NO_KEYS = _ONLY_STATES | {"mlp", "moe"}
RECURRENT = _ONLY_STATES | {kind for kind in _FULL | _SLIDING if kind.startswith("hybrid")}

_HEADS = ("decoder_attention_heads", "num_decoder_attention_heads", "num_attention_heads")

_REFUSED = {
    "blt": "its layers cache bytes and patches of bytes, at rates that depend on the text",
    "cpmant": "it caches a learned prompt along with the tokens",
    "diffusion_gemma_text": "it does not write token by token",
    "gemma4_assistant": "it reads the cache of the model that it drafts for",
    "gemma4_unified_assistant": "it reads the cache of the model that it drafts for",
    "reformer": "it caches hidden states, not keys and values",
}
# These have a cache, though their config has no `use_cache`.
_ALWAYS_CACHING = {"inkling_text"}
# These have a `sliding_window` in their config that their attention ignores.
_NEVER_SLIDING = {"kyutai_speech_to_text", "moshi", "qwen3_omni_moe_text", "qwen3_vl_moe_text"}
# These have grouped heads, and still ignore a `head_dim` in the file.
_NO_HEAD_DIM = {"dbrx", "glm4v_text", "gpt_bigcode", "whisper"}


@dataclass(frozen=True)
class CacheLayer:
    """A layer with keys and values of its own."""

    kv_heads: int
    head_dim: int
    v_head_dim: int
    latent: bool = False
    """With latent attention (MLA), the value is the key's first channels and takes no room."""
    reach: int | None = None
    """The size of its window or chunk."""


def _first(config: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None))), None)


def _refusal(config: Any, text: Any, usual: Any) -> str | None:
    with calling("cannot list the families of transformers"):
        from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if reason := _REFUSED.get(config.model_type) or _REFUSED.get(text.model_type):
        return reason
    if _first(config, "is_encoder_decoder") or _first(text, "add_cross_attention"):
        return "it is an encoder-decoder, whose cache depends on the lengths of two texts"
    decoder = _first(text, "is_decoder", "causal")
    if text.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not decoder:
        return "it is an encoder, which has no KV cache"
    if not (decoder or hasattr(usual, "use_cache") or text.model_type in _ALWAYS_CACHING):
        return "its config shows no KV cache"
    return None


def layer_types(text: Any, usual: Any) -> list[str]:
    """Of each layer, given what `language_model` returns."""
    depth = _first(text, "decoder_layers", "num_decoder_layers", "num_hidden_layers")
    depth = count("num_hidden_layers", depth)
    if not any(hasattr(usual, name) for name in _HEADS):
        return ["recurrent"] * depth
    types = _first(text, "layer_types", "layers_block_type", "attention_layers")
    if types is None:
        return ["attention" if text.model_type in _NEVER_SLIDING else "sliding_attention"] * depth
    if not isinstance(types, list | tuple) or len(types) < depth:
        raise ValueError(f"the model's config must give a type for each of its {depth} layers")
    if text.model_type in ("minimax", "recurrent_gemma"):  # the window is every layer's
        types = [kind if kind in _NO_KEYS else "sliding_attention" for kind in types]
    return [str(kind) for kind in types[:depth]]


def _passes(text: Any, index: int) -> int:
    """How many times a layer stores each token: not if it borrows keys, and often in a loop."""
    if modes := _first(text, "kv_sharing_modes"):
        return 0 if str(modes[index]).startswith("reuse") else 1
    if shared := _first(text, "num_kv_shared_layers"):
        return int(index < text.num_hidden_layers - shared)
    if index in (_first(text, "cross_attention_layers") or ()):  # its keys are an image's
        return 0
    if text.model_type == "dory" and text.recurrent_kv_cache_mode == "per_loop":
        looped = 0 <= index - text.n_input_layers < text.n_recurrent_layers
        return int(text.n_recurrent_loops) if looped else 1
    if text.model_type == "inkling2_loop_text":
        looped = text.loop_layer_index_start <= index < text.loop_layer_index_end
        return int(text.loop_num_passes) if looped else 1
    return 1


def _declared(layer: Any, usual: Any, *names: str) -> Any:
    """The first value among those of these fields that the family reads."""
    return _first(layer, *(name for name in names if hasattr(usual, name)))


def _reach(layer: Any, usual: Any, kind: str) -> int | None:
    size = None
    if kind == "chunked_attention":
        size = _declared(layer, usual, "attention_chunk_size")
    elif kind in _SLIDING:
        size = _declared(layer, usual, "sliding_window", "attention_window_size", "window_size")
    return None if size in (None, -1) else count("sliding_window", size)


def _kv_heads(layer: Any, usual: Any, heads: int, sliding: bool) -> Any:
    if layer.model_type == "falcon" and layer.new_decoder_architecture:
        return layer.num_kv_heads
    if hasattr(usual, "multi_query"):
        return 1 if layer.multi_query else heads
    if layer.model_type == "dbrx":
        return layer.attn_config.kv_n_heads
    if not hasattr(usual, "num_key_value_heads") or layer.model_type == "whisper":
        return heads
    if layer.model_type == "mimo_v2_flash" and sliding:
        return 2 * layer.num_key_value_heads
    if sliding and hasattr(usual, "swa_num_key_value_heads"):
        return layer.swa_num_key_value_heads
    if not sliding and hasattr(usual, "global_head_dim") and layer.attention_k_eq_v:
        return _first(layer, "num_global_key_value_heads", "num_key_value_heads")
    return layer.num_key_value_heads


def _head_dim(layer: Any, usual: Any, heads: int, sliding: bool) -> Any:
    own = "swa_head_dim" if sliding else "global_head_dim"
    size = _declared(layer, usual, own, "attention_head_dim", "head_dim")
    # The families with grouped heads look for a `head_dim` even if they do not declare one.
    if hasattr(usual, "num_key_value_heads") and layer.model_type not in _NO_HEAD_DIM:
        size = size or _first(layer, "head_dim")
    return size or count("hidden_size", _first(layer, "hidden_size")) // heads


def _cache_layer(layer: Any, usual: Any, kind: str, index: int) -> CacheLayer:
    reach, sliding = _reach(layer, usual, kind), kind in _SLIDING
    if rank := _first(layer, "kv_lora_rank"):
        rotated = getattr(layer, "qk_rope_head_dim", None)
        if not isinstance(rotated, int):
            raise ValueError("a config with latent attention (MLA) must give 'qk_rope_head_dim'")
        if layer.model_type == "mistral_large4_text" and not layer.no_rope_layers[index]:
            rotated = 0
        return CacheLayer(1, count("kv_lora_rank", rank) + rotated, rank, latent=True, reach=reach)
    heads = count("num_attention_heads", _declared(layer, usual, *_HEADS))
    head_dim = count("head_dim", _head_dim(layer, usual, heads, sliding))
    return CacheLayer(
        kv_head_count(_kv_heads(layer, usual, heads, sliding), heads),
        head_dim,
        count("v_head_dim", layer.v_head_dim) if hasattr(usual, "v_head_dim") else head_dim,
        reach=reach,
    )


def language_model(config: Any) -> tuple[Any, Any]:
    """The config of the language model within a transformers config, and its family's defaults."""
    with calling("transformers cannot find the language model in the config"):
        text = config.get_text_config(decoder=True)
        # A config also carries fields of the file that its family never reads. This has none.
        usual = type(text)()
        usual = usual.per_layer_config[0] if getattr(usual, "is_heterogeneous", False) else usual
    return text, usual


def cache_layers(config: Any) -> list[CacheLayer]:
    """The layers that store keys and values, in the language model of a transformers config."""
    text, usual = language_model(config)
    if reason := _refusal(config, text, usual):
        raise ValueError(f"plan does not size {config.model_type}: {reason}")
    own_configs = getattr(text, "is_heterogeneous", False)
    layers = []
    for index, kind in enumerate(layer_types(text, usual)):
        if kind in _NO_KEYS:
            continue
        if kind not in {*_FULL, *_SLIDING, "chunked_attention"}:
            raise ValueError(f"plan does not size {config.model_type}'s layers of type {kind!r}")
        layer = text.per_layer_config[index] if own_configs else text
        layers += [_cache_layer(layer, usual, kind, index)] * _passes(text, index)
    if not layers:
        raise ValueError(f"plan does not size {config.model_type}: it has no KV cache")
    return layers
