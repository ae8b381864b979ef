"""Each family gives eager attention's logits, or is refused."""

import pytest
import torch
import transformers

import kvffi
from hugging_face.families import ALL, CACHE, assert_same, compare, generate, prompts, tiny
from llm.models import SMOL

WELL_KNOWN = "qwen3 llama olmo2 granite mistral gemma2 gemma3_text starcoder2 phi3 gpt_oss"
# Chunks, unlike values, MLA, shared keys, learned positions and a text model inside another.
UNUSUAL = "llama4_text mimo_v2_flash deepseek_v3 gemma3n_text gpt2 gemma3"
# No tiny model of these runs under transformers itself: they need other inputs or other packages.
UNTESTED = "blt gemma3n gemma4_assistant gemma4_unified_assistant musicgen musicgen_melody"
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 64, "rope_theta": 1e4}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [5.0] * 8}


@pytest.mark.parametrize("family", [*WELL_KNOWN.split(), *UNUSUAL.split()])
def test_a_family(family):
    if family in UNUSUAL and family not in ALL:
        pytest.skip("this release of transformers lacks it")
    assert compare(tiny(family)) > 150


@pytest.mark.slow
@pytest.mark.families
@pytest.mark.parametrize("family", [name for name in ALL if name not in UNTESTED.split()])
def test_every_family(family, record_property):
    try:
        model = tiny(family)
    except Exception:  # then it must be refused from its config alone
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.CONFIG_MAPPING[family]()
            )
    try:
        kvffi.transformers.attach(model).detach()
    except ValueError as error:
        assert str(error).startswith("kvffi cannot")
        assert model.device.type != "meta" or "trial" not in str(error)
        return print("refused:", error)
    print("served, and reused", compare(model))


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("mamba", "recurrent layers"),
        ("qwen3_next", "recurrent layers"),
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
    with kvffi.transformers.attach(model) as attached:
        for inputs, theirs in zip(calls, expected, strict=True):
            assert_same(generate(model, inputs), theirs)
        assert attached.cache.stats().prefix_hits == ((3 + crosses) if family == "phi3" else 2)


def test_an_images_tokens_see_one_another_and_are_not_reused():
    model = tiny("gemma3", mm_tokens_per_image=4)
    inputs, side = prompts(70, 60), model.config.vision_config.image_size
    inputs["input_ids"][:, 30:34] = model.config.image_token_id
    inputs["token_type_ids"] = (inputs["input_ids"] == model.config.image_token_id).long()
    calls = [inputs | {"pixel_values": torch.randn(2, 3, side, side)} for _ in range(2)]
    expected = [generate(model, inputs) for inputs in calls]
    with kvffi.transformers.attach(model) as attached:
        for inputs, theirs in zip(calls, expected, strict=True):
            assert_same(generate(model, inputs), theirs)
        assert attached.cache.stats().cached_pages == 0
        for _ in range(2):  # text, as the processor gives it
            generate(model, prompts(70) | {"token_type_ids": torch.zeros((1, 70), dtype=int)})
        assert attached.cache.stats().reused_tokens == 64


def test_smollm2_gives_the_same_text_in_a_pipeline_and_in_a_loop():
    chat = transformers.pipeline("text-generation", SMOL, dtype=torch.float32)
    messages = [{"role": "user", "content": "What is a KV cache?"}]
    options = {"max_new_tokens": 24, "do_sample": False}
    expected = chat(messages, **options)
    with kvffi.transformers.attach(chat.model) as attached:
        assert chat(messages, **options) == chat(messages, **options) == expected
        assert attached.cache.stats().reused_tokens == 32
        ids = chat.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        answer, cache = [], None
        for _ in range(24):
            output = chat.model(ids, **{CACHE: cache})
            ids, cache = output.logits[:, -1:].argmax(-1), output[CACHE]
            answer.append(int(ids))
    assert chat.tokenizer.decode(answer) == expected[0]["generated_text"][-1]["content"]
