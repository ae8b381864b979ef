"""An image's tokens are reused, and its encoder skipped, only for the very same image."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

from hugging_face.families import (
    CACHE,
    HAS_HYBRIDS,
    IS_OLDEST,
    assert_close,
    assert_same,
    generate,
    is_kvffis,
    served,
)
from hugging_face.vision import TOKENS, encoded, image, shown, text, tiny_viewer
from kvffi.transformers import attach

USUAL = ["llava", "gemma3", "qwen2_vl", "qwen3_vl", "smolvlm", *["qwen3_5"] * HAS_HYBRIDS]
OTHERS = ["aya_vision", "gemma4", "idefics3", "internvl", "qwen2_5_vl", "qwen3_vl_moe"]
OTHERS += ["qwen3_5_moe"]
RULES, CAT, DOG = text(21), image(1), image(2)
FIRST, SECOND = text(9, 1), text(20, 2)
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOP_HALF = torch.arange(144).view(1, 1, 12, 12) < 72
AFTER_IMAGE = len(RULES) + TOKENS


def history(model, calls, run=generate, **options):
    """Compares each call with the plain model's. Returns the tokens reused and images encoded."""
    plain, found = copy.deepcopy(model), []
    with served(model, **options) as attached:
        for inputs, settings in (own if type(own) is tuple else (own, {}) for own in calls):
            expected, before = run(plain, inputs, **settings), attached.stats().reused_tokens
            with encoded() as counts:
                ours = run(model, inputs, **settings)
            assert_close(ours, expected)
            found.append((attached.stats().reused_tokens - before, sum(counts)))
        assert attached.stats().sequences == 0
    return found


@pytest.mark.parametrize(
    "family", [*USUAL, *(pytest.param(own, marks=pytest.mark.families) for own in OTHERS)]
)
def test_a_second_question_skips_the_image_and_another_image_does_not(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks it")
    model, retouched = tiny_viewer(family), CAT.clone()
    retouched[400] += 0.01
    rows = [[CAT, FIRST], [CAT, SECOND], [retouched, SECOND], [CAT, FIRST, DOG, SECOND]]
    calls = [shown(model, [RULES, *row]) for row in rows]
    batch = shown(model, [RULES, CAT, text(3, 3)], [FIRST], [DOG, FIRST, image(3), text(2)])
    # Transformers 5.15 gives a row's beams the images of other rows.
    found = history(model, [*calls, (batch, {"num_beams": 1 if IS_OLDEST else 2})])
    # A hybrid has no checkpoint at the pages' edges before and after the image.
    before, after = (0, AFTER_IMAGE) if "3_5" in family else (16, 64)
    assert found == [(0, 1), (AFTER_IMAGE, 0), (before, 1), (after, 1), (AFTER_IMAGE, 2)]


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen2_vl", *["qwen3_5"] * HAS_HYBRIDS])
def test_a_store_has_the_image_after_a_restart(family, tmp_path):
    model = tiny_viewer(family)
    for spill in (False, True):
        options = {"store": tmp_path / str(spill), "spill": spill}
        assert history(model, [shown(model, [RULES, CAT, FIRST])], **options) == [(0, 1)]
        found = history(model, [shown(model, [RULES, CAT, SECOND])], **options)
        assert found == [(AFTER_IMAGE, 0)]


@pytest.mark.parametrize("family", ["llava", "qwen2_vl"])
def test_the_next_turn_reuses_the_answer_too(family):
    model = tiny_viewer(family)
    first = shown(model, [RULES, CAT, FIRST])
    answer = generate(model, first, max_new_tokens=40, suppress_tokens=[0, 198, 199])[0][0, -40:]
    second = shown(model, [RULES, CAT, FIRST, answer.tolist(), SECOND])
    calls = [(first, {"max_new_tokens": 40, "suppress_tokens": [0, 198, 199]}), second]
    is_text = family == "llava" or not IS_OLDEST  # there each step is given the image's grid
    assert history(model, calls) == [(0, 1), (96 if is_text else 64, 0)]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_ones_own_loop_goes_on_at_the_right_positions(family):
    def loop(model, inputs, **options):
        output = model(**inputs, **options)
        has_features = any(name.startswith("image_") for name in output)
        may_skip = "logits_to_keep" in options and is_kvffis(output[CACHE])
        assert IS_OLDEST or has_features != may_skip
        more = model(torch.tensor([SECOND]), **{CACHE: output[CACHE]})
        return output.logits, more.logits

    model = tiny_viewer(family)
    second = shown(model, [RULES, CAT, SECOND]), {"logits_to_keep": 2}
    calls = [shown(model, [RULES, CAT, FIRST]), shown(model, [DOG, FIRST]), second]
    assert history(model, calls, loop) == [(0, 1), (0, 1), (AFTER_IMAGE, 0)]


def test_text_that_is_shifted_is_no_prefix_of_text_that_is_not():
    model = tiny_viewer("qwen2_vl")
    inputs, ids = shown(model, [RULES, CAT, FIRST]), torch.tensor([RULES + text(40, 5)])
    expected = model(ids, logits_to_keep=1).logits
    with served(model, frozen=True) as attached:
        cache = model(**inputs, logits_to_keep=1)[CACHE]
        cache.crop(len(RULES) - cache.get_seq_length())
        shifted = {"position_ids": torch.arange(40)[None], "mm_token_type_ids": 0 * ids[:, 21:]}
        for column in range(40):
            step = {name: own[:, column : column + 1] for name, own in shifted.items()}
            model(ids[:, 21 + column : 22 + column], **step, **{CACHE: cache})
        del cache
        found = model(ids, mm_token_type_ids=0 * ids, logits_to_keep=1).logits
        assert attached.stats().reused_tokens == 16
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2_vl", lambda inputs: {"image_grid_thw": torch.tensor([[1, 18, 8]])}),
        ("smolvlm", lambda inputs: {"pixel_attention_mask": TOP_HALF}),
        ("llava", lambda inputs: {"vision_feature_layer": -2}),
        ("llava", lambda inputs: {"position_ids": torch.arange(66)[None] * 2}),
        ("gemma3", lambda inputs: {"token_type_ids": inputs["token_type_ids"].roll(2)}),
    ],
    ids=["size", "mask", "layer", "positions", "types"],
)
def test_the_same_pixels_with_other_processing_are_another_image(family, changes):
    model = tiny_viewer(family)
    inputs = shown(model, [RULES, CAT, FIRST])
    found = history(model, [inputs, inputs | changes(inputs), inputs])
    assert found[1][0] <= 16 and found[1][1] == 1 and found[2] == (64, 0)


def test_inputs_of_an_unknown_kind_are_not_reused():
    model = tiny_viewer("qwen2_vl")
    inputs = shown(model, [RULES, CAT, FIRST])
    film = {
        "input_ids": inputs["input_ids"] - inputs["mm_token_type_ids"],
        "mm_token_type_ids": 2 * inputs["mm_token_type_ids"],
        "pixel_values_videos": inputs["pixel_values"],
        "video_grid_thw": inputs["image_grid_thw"],
    }
    assert history(model, [film, film]) == [(0, 1), (0, 1)]


@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"output_attentions": True},
        {"prompt_lookup_num_tokens": 3},
        {"num_return_sequences": 2, "do_sample": True},
    ],
    ids=str,
)
def test_generate_has_its_images_whichever_way_it_runs(options):
    model = tiny_viewer("llava")
    inputs = shown(model, [RULES, CAT, FIRST, DOG, SECOND])
    expected = generate(model, inputs, **options)
    with attach(model):
        for _ in range(2):
            assert_same(generate(model, inputs, **options), expected)


@pytest.mark.parametrize("change", ["hook", "wrapper", "training"])
def test_others_who_see_the_call_see_its_images(change):
    model, seen = tiny_viewer("llava"), []
    inputs = shown(model, [RULES, CAT, FIRST])
    expected = generate(model, inputs, num_beams=2)

    def look(module, args, options):
        seen.append(options.get("pixel_values") is not None or "mm_encoder_outputs" in options)

    with attach(model):
        if change == "hook":
            model.register_forward_pre_hook(look, with_kwargs=True)
        elif change == "wrapper":
            forward = model.forward
            model.forward = functools.wraps(forward)(
                lambda **options: look(model, (), options) or forward(**options)
            )
        else:  # only the check of the prompt finds this, and sends the call to the plain model
            model.model.language_model.layers[0].self_attn.train()
        assert_same(generate(model, inputs, num_beams=2), expected)
    assert all(seen[:1])


def test_images_that_do_not_fit_their_placeholders_raise_as_without_kvffi():
    model = tiny_viewer("llava")
    inputs = shown(model, [RULES, CAT, FIRST])
    with served(model) as attached:
        generate(model, inputs)
        twice = shown(model, [RULES, CAT, CAT, FIRST]) | {"pixel_values": inputs["pixel_values"]}
        with pytest.raises(ValueError, match="do not match"):
            generate(model, twice)
        assert attached.stats().sequences == 0


@pytest.mark.skipif(IS_OLDEST, reason="its own chunks cut three-axis positions on the wrong axis")
def test_chunks_end_between_images_and_rows_encode_a_shared_image_once():
    model = tiny_viewer("qwen3_vl")
    rows = [[RULES, CAT, text(5), DOG, question] for question in (FIRST, SECOND)]
    inputs = shown(model, *rows)
    expected = generate(model, inputs)
    with served(model), encoded() as counts:
        assert_same(generate(model, inputs, prefill_chunk_size=30), expected)
    assert counts == [1, 1]


def test_quantized_storage_and_a_model_that_keeps_its_shape():
    class Own(torch.nn.Identity):
        pass

    model = tiny_viewer("gemma3")
    model.model.extra = Own().eval()
    calls = [shown(model, [RULES, CAT, question]) for question in (FIRST, SECOND)]
    assert history(model, calls) == [(0, 1), (AFTER_IMAGE, 0)]
    expected = model(**calls[1], logits_to_keep=1).logits
    with served(model, kv_dtype="q8") as attached:
        found = [model(**inputs, logits_to_keep=1).logits for inputs in calls]
        assert attached.stats().reused_tokens == AFTER_IMAGE
    assert (found[1] - expected).norm() < 0.1 * expected.norm()


def test_threads_with_their_own_images_share_a_small_pool():
    model = tiny_viewer("qwen2_vl")
    calls = [shown(model, [RULES[n:], image(n % 3), text(5 + n, n)]) for n in range(6)] * 2
    options = {"max_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True}

    def answer(inputs):
        return torch.stack(model.generate(**inputs, **options).logits)

    expected = list(map(answer, calls))
    with served(model, max_tokens=320) as attached:
        with ThreadPoolExecutor(len(calls)) as threads:
            found = list(threads.map(answer, calls))
        assert attached.stats().sequences == 0
        assert IS_OLDEST or attached.stats().mean_batch > 1  # there each step has the image's grid
    assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.skipif(IS_OLDEST, reason="its image processor needs torchvision")
def test_smolvlm_gives_the_same_text():
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    pixels = np.full((96, 96, 3), 255, np.uint8)
    pixels[24:72, 24:72, 1:] = 0

    def answer(question):
        content = [{"type": "image"}, {"type": "text", "text": question}]
        chat = [{"role": "user", "content": content}]
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=prompt, images=[pixels], return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=10, do_sample=False)
        return processor.decode(tokens[0, inputs["input_ids"].shape[1] :])

    questions = ["Describe the image.", "What color is the square?"]
    expected = list(map(answer, questions))
    with served(model) as attached:
        assert answer(questions[0]) == expected[0]
        with encoded() as counts:
            assert answer(questions[1]) == expected[1]
        assert not counts and attached.stats().reused_tokens > 64
    assert "red" in expected[1].lower()
