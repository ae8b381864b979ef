"""Each family gives eager attention's logits, or is refused."""

import copy
from pathlib import Path

import pytest
import torch
import transformers

import kvffi
from hugging_face.families import (
    ALL,
    CACHE,
    LONGROPE,
    assert_close,
    assert_same,
    compare,
    generate,
    model_id_in_0_2,
    prompts,
    served,
    tiny,
    tiny_config,
)
from llm.models import SMOL

WELL_KNOWN = "qwen3 llama olmo2 granite mistral gemma2 gemma3_text starcoder2 phi3 gpt_oss"
# Chunks, unlike values, MLA, shared keys, learned positions and a text model inside another.
UNUSUAL = "llama4_text mimo_v2_flash deepseek_v3 gemma3n_text gemma4_text gpt2 gemma3"
# No tiny model of these runs under transformers itself: they need other inputs or other packages.
UNTESTED = "blt gemma3n gemma4_assistant gemma4_unified_assistant musicgen musicgen_melody"
# The families whose attention runs on kvffi's cache. All others must be refused.
SERVED = (Path(__file__).parent / "served.txt").read_text().split()


@pytest.mark.parametrize("family", [*WELL_KNOWN.split(), *UNUSUAL.split()])
def test_a_family(family):
    if family in UNUSUAL and family not in ALL:
        pytest.skip("this release of transformers lacks it")
    assert compare(tiny(family)) > 150


@pytest.mark.slow
@pytest.mark.families
@pytest.mark.parametrize("family", [name for name in ALL if name not in UNTESTED.split()])
def test_every_family(family):
    try:
        model = tiny(family)
    except Exception:  # then it must be refused from its config alone
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.CONFIG_MAPPING[family]()
            )
    if family in SERVED:
        return print("served, and reused", compare(model))
    with pytest.raises(ValueError, match="^kvffi cannot") as refusal:
        kvffi.transformers.attach(model)
    assert model.device.type != "meta" or "trial" not in str(refusal.value)
    print("refused:", refusal.value)


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("mamba", "recurrent layers"),
        ("jamba", "recurrent layers"),
        ("bloom", "attention interface"),
        ("moshi", "window|mask"),
    ],
)
def test_a_refused_model_is_left_as_it_was(family, reason):
    model = tiny(family)
    with pytest.raises(ValueError, match=reason):
        kvffi.transformers.attach(model)
    assert "forward" not in vars(model) and model.config._attn_implementation == "eager"


def test_an_encoder_decoder_model_is_refused():
    with pytest.raises(ValueError, match="encoder-decoder"):
        kvffi.transformers.attach(tiny("bart", auto=transformers.AutoModelForSeq2SeqLM))


@pytest.mark.parametrize("head", ["SequenceClassification", "QuestionAnswering"])
def test_a_model_with_no_use_for_a_cache_is_told_so(head):
    with pytest.raises(ValueError, match="no vector for each token"):
        kvffi.transformers.attach(tiny("llama", auto=getattr(transformers, f"AutoModelFor{head}")))


def test_layers_come_from_the_model():
    with kvffi.transformers.attach(tiny("gemma3n_text")) as attached:
        stats = attached.cache.stats()
        assert attached.cache.config["num_layers"] == 2  # the other two share their keys
        assert 2 * stats.window_bytes_per_token == stats.bytes_per_token


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 64},
    ],
    ids=["longrope", "dynamic"],
)
def test_a_short_prompt_is_no_prefix_of_one_that_rotates_otherwise(changes):
    family = "phi3" if "original_max_position_embeddings" in changes else "llama"
    # The second call crosses the original length. There the Phi-3 of transformers 5.15 drops its
    # cache and goes on with one token, which kvffi refuses.
    crosses = family == "llama" or not transformers.__version__.startswith("5.15.")
    second = 62 if crosses else 56
    model, calls = tiny(family, **changes), [prompts(n) for n in (50, second, 100, 110, 40)]
    expected = [generate(model, inputs) for inputs in calls]
    with served(model) as attached:
        for inputs, theirs in zip(calls, expected, strict=True):
            assert_same(generate(model, inputs), theirs)
        assert attached.cache.stats().prefix_hits == ((3 + crosses) if family == "phi3" else 2)


def test_an_images_tokens_see_one_another():
    model = tiny("gemma3", mm_tokens_per_image=4)
    inputs, side = prompts(70, 60), model.config.vision_config.image_size
    inputs["input_ids"][:, 30:34] = model.config.image_token_id
    inputs["token_type_ids"] = (inputs["input_ids"] == model.config.image_token_id).long()
    calls = [inputs | {"pixel_values": torch.randn(2, 3, side, side)} for _ in range(2)]
    expected = [generate(model, inputs) for inputs in calls]
    with served(model) as attached:
        for inputs, theirs in zip(calls, expected, strict=True):
            assert_same(generate(model, inputs), theirs)
        before = attached.stats().reused_tokens
        for _ in range(2):  # text, as the processor gives it
            generate(model, prompts(70) | {"token_type_ids": torch.zeros((1, 70), dtype=int)})
        assert attached.stats().reused_tokens - before == 16 + 64


@pytest.mark.parametrize("kept", [1, 3, 0])
def test_gemma_4_computes_its_last_layers_only_for_the_logits_that_are_kept(kept):
    model, inputs = tiny("gemma4_text", num_kv_shared_layers=2), prompts(70, 40)
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(0)
    expected = model(**inputs, logits_to_keep=kept).logits[:, -40:]
    with served(model) as attached:
        for _ in range(2):
            found = model(**inputs, logits_to_keep=kept).logits[:, -40:]
            assert_close(found, expected)
        assert attached.cache.config["num_layers"] == 2
        assert (attached.cache.stats().reused_tokens > 0) == (kept > 0)


def test_gemma_4s_images_are_bidirectional_in_its_window_layers_only():
    text = tiny_config(transformers.Gemma4TextConfig, use_bidirectional_attention="vision")
    vision = tiny_config(transformers.Gemma4VisionConfig, patch_size=2, pooling_kernel_size=2)
    changes = {"text_config": text.to_dict(), "vision_config": vision.to_dict()}
    model, inputs = tiny("gemma4", **changes, video_token_id=198, audio_token_id=197), prompts(50)
    inputs["input_ids"][:, 40:44] = model.config.image_token_id
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == model.config.image_token_id).long()
    inputs["pixel_values"] = torch.rand(1, 16, 12)
    inputs["image_position_ids"] = torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
    expected = generate(model, inputs)
    with served(model):
        assert_same(generate(model, inputs), expected)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
def test_qwen_vl_after_an_image_has_shifted_its_positions(family):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    kinds = transformers.CONFIG_MAPPING[family].sub_configs
    text = tiny_config(kinds["text_config"], rope_parameters=rope)
    sizes = {"depth": 1, "patch_size": 2, "temporal_patch_size": 1}
    sizes |= {"out_hidden_size": 64, "deepstack_visual_indexes": [0]} if "3" in family else {}
    changes = {
        "text_config": text.to_dict(),
        "vision_config": tiny_config(kinds["vision_config"], **sizes).to_dict(),
    }
    model = tiny(
        family, auto=transformers.AutoModelForImageTextToText, **changes, video_token_id=198
    )
    shown, ids = prompts(30), prompts(70)["input_ids"]
    shown["input_ids"][:, 4:20] = model.config.image_token_id
    shown["mm_token_type_ids"] = (shown["input_ids"] == model.config.image_token_id).long()
    shown |= {"pixel_values": torch.randn(64, 12), "image_grid_thw": torch.tensor([[1, 8, 8]])}

    def history(model):
        answer = generate(model, shown)
        shifted = model(ids[:, 20:], **{CACHE: model(ids[:, :20])[CACHE]}).logits
        return answer, shifted, model(ids, logits_to_keep=1).logits, generate(model, prompts(70))

    expected = history(copy.deepcopy(model))
    generate(model, shown)
    assert model.model.rope_deltas.any()
    with served(model) as attached:
        assert_close(history(model), expected)
        assert attached.cache.stats().reused_tokens == 16 + 64


def test_smollm2_gives_the_same_text_in_a_pipeline_and_in_a_loop():
    chat = transformers.pipeline("text-generation", SMOL, dtype=torch.float32)
    messages = [{"role": "user", "content": "What is a KV cache?"}]
    options = {"max_new_tokens": 24, "do_sample": False}
    expected = chat(messages, **options)
    with kvffi.transformers.attach(chat.model) as attached:
        assert chat(messages, **options) == chat(messages, **options) == expected
        assert attached.cache.stats().reused_tokens == 32
        assert attached.cache.model_id == model_id_in_0_2(chat.model)
        ids = chat.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        answer, cache = [], None
        for _ in range(24):
            output = chat.model(ids, **{CACHE: cache})
            ids, cache = output.logits[:, -1:].argmax(-1), output[CACHE]
            answer.append(int(ids))
    assert chat.tokenizer.decode(answer) == expected[0]["generated_text"][-1]["content"]
