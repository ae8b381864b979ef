"""Tiny random models of any family of transformers, and their comparison with eager attention."""

import contextlib
import copy
import hashlib
import inspect
import json
import logging

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import kvffi

ALL = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
CACHE = (
    "cache"
    if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters
    else "past_key_values"
)
IS_OLDEST = transformers.__version__.startswith("5.15.")
HAS_HYBRIDS = hasattr(transformers.Cache, "get_conv_state")
VOCABULARY, LAYERS = 200, 4
CLOSE = {"atol": 1e-3, "rtol": 1e-3}
# Each size under all the names that families have for it.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    64: "hidden_size d_model n_embd n_embed embed_dim word_embed_proj_dim embedding_size emb_dim",
    48: "intermediate_size ffn_dim n_inner d_ff dff ffn_hidden_size decoder_ffn_dim "
    "encoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp "
    "shared_intermediate_size expert_ffn_hidden_size dense_intermediate_size "
    "moe_shared_expert_intermediate_size",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "num_local_experts num_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads linear_num_heads",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k num_kv_shared_layers "
    "linear_num_key_heads attn_layer_period",
    1: "n_group topk_group first_k_dense_replace attn_layer_offset n_groups",
    16: "head_dim v_head_dim kv_lora_rank q_lora_rank hidden_size_per_layer_input "
    "linear_key_head_dim linear_head_dim mamba_head_dim mamba_chunk_size",
    24: "linear_value_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state "
    "ssm_state_size",
    32: "global_head_dim",
    20: "sliding_window attention_chunk_size",
    512: "max_position_embeddings n_positions",
}
# What else it takes for a family to run at those sizes.
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 1e4}
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 64, "rope_theta": 1e4}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [5.0] * 8}
MIXED = ["linear_attention", "full_attention"] * 2
SPECIAL = {
    "BambaConfig": {"attn_layer_indices": [1, 3]},
    "FalconH1Config": {"mamba_d_ssm": 128},
    "GraniteMoeHybridConfig": {"layer_types": MIXED},
    "Lfm2Config": {"layer_types": ["conv", "full_attention"] * 2},
    "NemotronHConfig": {
        "layers_block_type": [*MIXED[:2], "mlp", MIXED[0], "moe"],
        "chunk_size": 16,
    },
    "ZayaConfig": {"num_experts_per_tok": 1},
    "Zamba2Config": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "chunk_size": 16},
    "ZambaConfig": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "CohereCompassTextConfig": {"rope_parameters": {"full_attention": PLAIN_ROPE}},
    "DbrxAttentionConfig": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "DoryConfig": {
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 2,
        "num_hidden_layers": 6,
        "layer_types": [
            "sliding_attention",
            "mlp",
            "full_attention",
            "mlp",
            "sliding_attention",
            "mlp",
        ],
    },
    "Dots1Config": {"n_shared_experts": 1},
    "Dots3NoteAudioConfig": {"adapter_input_size": 64, "adapter_out_dim": 64},
    "Dots3NoteVisionConfig": {"adapter_in_dim": 64, "adapter_out_dim": 64},
    "Kolibri1_1Config": {
        "index_num_heads": 2,
        "index_layers": [1, 3],
        "kv_source_layers": [0, 1, 2, 3],
    },
    "Lfm2MoeConfig": {"layer_types": ["conv", "full_attention"] * 2},
    "Qwen4ExpTextConfig": {
        "indexer_budget": 32,
        "indexer_compress_ratio": 4,
        "indexer_head_dim": 16,
        "indexer_kv_heads": 1,
        "indexer_n_heads": 4,
    },
    "ReformerConfig": {"axial_pos_embds": False},
    "SiglipVisionConfig": {"image_size": 32},
    "XmodConfig": {"default_language": "en_XX"},
}


def tiny_config(kind, **changes):
    usual = kind()
    fields = {*vars(usual), *inspect.signature(kind.__init__).parameters}
    settings = {
        name: size for size, names in SIZES.items() for name in names.split() if name in fields
    }
    for name in ("sliding_window", "attention_chunk_size", "num_kv_shared_layers", "rotary_dim"):
        if not vars(usual).get(name):
            settings.pop(name, None)
    if vars(usual).get("kv_lora_rank"):
        settings |= {
            "num_key_value_heads": 4,
            **({"head_dim": 8} if "head_dim" in settings else {}),
        }
    for name, value in vars(usual).items():
        if name.endswith(("token_id", "token_index")) and value is not None:
            settings[name] = (
                0 if name.startswith("pad") else 1 if name[:3] in ("bos", "eos") else VOCABULARY - 1
            )
        elif name.endswith("layer_types") and value:
            kinds = sorted(set(value), reverse=True)
            settings[name] = (kinds * LAYERS)[:LAYERS]
        elif isinstance(value, transformers.PreTrainedConfig):
            settings[name] = tiny_config(type(value)).to_dict()
    settings |= SPECIAL.get(kind.__name__, {})
    if "is_decoder" in fields:
        settings["is_decoder"] = True
    return kind(**settings | changes)


def tiny(family, seed=0, auto=transformers.AutoModelForCausalLM, **changes):
    """Its attention is far from uniform, and it never stops of itself."""
    config = tiny_config(transformers.CONFIG_MAPPING[family], **changes)
    with torch.device("meta"):
        size = auto.from_config(copy.deepcopy(config), attn_implementation="eager").num_parameters()
    assert size < 1e8, f"{size} parameters"
    torch.manual_seed(seed)
    model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # so that a recurrent state lasts for many tokens
                weight.normal_(-4, 1)
            elif name.endswith("dt_bias"):
                weight.normal_(-1, 0.5)
            elif weight.ndim > 1:
                weight.normal_(0, 1.5 / weight.shape[-1] ** 0.5)
            elif "sink" in name:
                weight.normal_(1, 1)
    if model.can_generate():
        model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return model


def prompts(*lengths, seed=0):
    """Left-padded rows that all start with the same tokens."""
    text = torch.randint(
        3, VOCABULARY - 3, (max(lengths),), generator=torch.Generator().manual_seed(seed)
    )
    ids, mask = torch.zeros((2, len(lengths), len(text)), dtype=torch.long)
    for row, length in enumerate(lengths):
        ids[row, -length:], mask[row, -length:] = text[:length], 1
        ids[row, -1] = 3 + row
    return {"input_ids": ids, "attention_mask": mask}


def generate(model, inputs, **options):
    options = {
        "max_new_tokens": 6,
        "output_logits": True,
        "return_dict_in_generate": True,
        **options,
    }
    torch.manual_seed(0)
    result = model.generate(**inputs, **options)
    return result.sequences, torch.stack(result.logits)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, **CLOSE)


def assert_same(ours, theirs):
    assert ours[0].tolist() == theirs[0].tolist()
    assert_close(ours[1], theirs[1])


@contextlib.contextmanager
def logged():
    """Collects what kvffi logs."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("kvffi").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("kvffi").removeHandler(handler)


@contextlib.contextmanager
def served(model, **options):
    """As `attach`, but fails if a call goes to the plain model, or is kept from reuse."""
    with logged() as messages, kvffi.transformers.attach(model, **options) as attached:
        yield attached
    assert not messages


def is_kvffis(cache):
    return type(cache).__module__.startswith("kvffi")


@contextlib.contextmanager
def passes():
    """Collects the shape of the ids in each pass of a Llama or its like, with no hook on it."""
    shapes, embed = [], torch.embedding
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch, "embedding", lambda *args: shapes.append(args[1].shape) or embed(*args)
        )
        yield shapes


def tokens_in(shapes):
    return sum(shape.numel() for shape in shapes)


def model_id_in_0_2(model):
    """The id that release 0.2.0 gave a model, and under which its users' stores hold prefixes."""

    def essence(config):
        incidental = ["_name_or_path", "transformers_version", "use_cache", "dtype"]
        return [
            [name, essence(value) if isinstance(value, dict) else value]
            for name, value in sorted(config.items(), key=lambda item: str(item[0]))
            if name not in [*incidental, "architectures"] and not str(name).startswith("output_")
        ]

    digests = []
    for module in model.modules():
        for name, own in (module._parameters | module._buffers).items():
            if own is not None and name not in module._non_persistent_buffers_set:
                data = own.detach().flatten().contiguous().view(torch.uint8).numpy()
                digests.append(f"{own.dtype} {list(own.shape)} {hashlib.sha256(data).hexdigest()}")
    facts = [type(model).__name__, essence(model.config.to_dict()), digests]
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()


def compare(model):
    """With padding and beams, on a first call and on ones that hit. Returns the tokens reused."""
    calls = [(prompts(70, 40), {}), (prompts(90, 50, 9), {"num_beams": 2}), (prompts(75), {})]
    calls = [(inputs, options | {"use_cache": True}) for inputs, options in calls]
    expected = [generate(model, inputs, **options) for inputs, options in calls]
    with served(model) as attached:
        for (inputs, options), theirs in zip(calls, expected, strict=True):
            assert_same(generate(model, inputs, **options), theirs)
        assert attached.cache.stats().sequences == 0
        assert attached.cache.model_id == model_id_in_0_2(model)
        return attached.stats().reused_tokens
