"""MLA keeps latents where it can, and expanded keys elsewhere."""

import copy
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import kvffi
from hugging_face.families import (
    CACHE,
    assert_close,
    assert_same,
    generate,
    passes,
    prompts,
    served,
    tiny,
    tokens_in,
)
from kvffi.transformers import attach
from reference import relative_error

# What release 0.2.0 stored for `portable_model` and STORED_IDS, and the id that it gave the model.
STORE_OF_0_2 = Path(__file__).parents[1] / "compatibility" / "expanded_mla"
STORED_IDS = {"input_ids": torch.arange(3, 73)[None]}
PROMPT = prompts(70)


@pytest.fixture
def model():
    return tiny("deepseek_v3", kv_lora_rank=40, num_hidden_layers=2)


def portable_model():
    """Its weights depend neither on the processor nor on the release of transformers."""
    model = tiny("deepseek_v3", num_hidden_layers=2, first_k_dense_replace=2)
    random = np.random.RandomState(0)
    for _, weight in sorted(model.named_parameters()):
        if weight.ndim > 1:
            weight.data.copy_(torch.from_numpy(random.uniform(-0.3, 0.3, weight.shape)))
    return model


def keeps_latents(attached):
    return attached.cache.config["latent_dim"] > 0


def test_latents_take_what_transformers_own_cache_takes(model):
    layers = model(**PROMPT)[CACHE].layers
    plain = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers) // 70
    with attach(model, latents=True) as attached:
        assert attached.cache.stats().bytes_per_token == plain


@pytest.mark.parametrize("latents", [None, False])
def test_chunks_hits_and_passes_that_keep_their_shape(model, latents):
    padded = prompts(90, 50, 9)
    padded["position_ids"] = (padded["attention_mask"].cumsum(1) - 1).clamp(0)

    def history():
        whole = model(**padded, output_hidden_states=True).logits[:, -9:]
        return generate(model, PROMPT, prefill_chunk_size=24), generate(model, padded), whole

    expected = history()
    with served(model, latents=latents) as attached:
        assert_close(history(), expected)
        assert keeps_latents(attached) == (latents is None) and attached.stats().reused_tokens


@pytest.mark.parametrize("way", ["cast", "autocast", "kv_dtype"])
def test_16_bits(model, way):
    expected = model(**PROMPT).logits.numpy()
    model = model.bfloat16() if way == "cast" else model
    with served(model, kv_dtype="float16" if way == "kv_dtype" else None) as attached:
        with torch.autocast("cpu", enabled=way == "autocast"):
            cache = model(PROMPT["input_ids"][:, :40])[CACHE]
            found = model(PROMPT["input_ids"][:, 40:], **{CACHE: cache}).logits.float().numpy()
        assert keeps_latents(attached) and relative_error(found, expected[:, 40:]) < 0.1


@pytest.mark.parametrize(
    "options",
    [{"kv_dtype": "q8"}, {"kv_dtype": ("float32", "float16")}, {"retrieval": kvffi.Retrieval()}],
    ids=str,
)
def test_settings_that_need_expanded_keys(model, options):
    with attach(model, **options) as attached:
        assert not keeps_latents(attached)
    with pytest.raises(ValueError, match="can keep no latents: they need one float type"):
        attach(model, latents=True, **options)


@pytest.mark.parametrize("kv_dtype", ["bf16", "Float16", ("half", torch.float16)], ids=str)
def test_any_name_of_a_float_type_keeps_latents(model, kv_dtype):
    with attach(model, kv_dtype=kv_dtype, latents=True) as attached:
        assert keeps_latents(attached)


def test_latents_is_checked(model):
    with pytest.raises(TypeError, match="latents must be None, True or False"):
        attach(model, latents="yes")
    with pytest.raises(ValueError, match="the model has no MLA"):
        attach(tiny("llama"), latents=True)


@pytest.mark.parametrize("change", ["hook", "adapter", "method"])
def test_an_expansion_that_its_weight_does_not_describe_gets_expanded_keys(model, change):
    attention = model.model.layers[1].self_attn
    with attach(model) as attached:
        generate(model, PROMPT)
        if change == "hook":
            attention.kv_b_proj.register_forward_hook(lambda module, inputs, output: output.tanh())
        elif change == "adapter":
            settings = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False)
            peft.inject_adapter_in_model(settings, model).eval()
        else:
            expand = type(attention).expand_kv
            attention.expand_kv = lambda latent, shared: expand(attention, latent.abs(), shared)
        found = generate(model, PROMPT)
        assert not keeps_latents(attached)
    assert_same(found, generate(model, PROMPT))


def test_a_changed_expansion_is_seen(model):
    with served(model):
        generate(model, PROMPT)
        model.model.layers[0].self_attn.kv_b_proj.weight.data.neg_()
        assert_same(generate(model, PROMPT), generate(copy.deepcopy(model), PROMPT))


def test_latents_and_expanded_keys_share_a_store_but_no_entries(model, tmp_path):
    expected, computed = generate(model, PROMPT, max_new_tokens=1), []
    for latents in (True, False, True, False):
        with served(model, store=tmp_path, latents=latents), passes() as shapes:
            assert_same(generate(model, PROMPT, max_new_tokens=1), expected)
        computed.append(tokens_in(shapes))
    assert computed == [70, 70, 6, 6]


@pytest.mark.parametrize("latents", [False, None])
def test_expanded_keys_read_what_0_2_stored(latents, tmp_path):
    model, store = portable_model(), shutil.copytree(STORE_OF_0_2 / "store", tmp_path / "store")
    expected = generate(model, STORED_IDS)
    with served(model, store=store, latents=latents, frozen=True) as attached:
        # A config differs between releases of transformers, and the id with it.
        if transformers.__version__ != "5.27.1":
            attached.cache.model_id = (STORE_OF_0_2 / "model_id.txt").read_text().strip()
        assert_same(generate(model, STORED_IDS), expected)
        assert attached.stats().reused_tokens == (64 if latents is False else 0)
