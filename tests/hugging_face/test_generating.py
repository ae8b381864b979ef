"""Each way of generating gives what it gives without kvffi, and leaves nothing behind."""

import copy
import gc
import re
import threading

import pytest
import tokenizers
import torch
import transformers
from transformers import DynamicCache

import kvffi
from hugging_face.families import CACHE, assert_close, assert_same, generate, prompts, served, tiny
from kvffi.transformers import attach


@pytest.fixture
def model():
    return tiny("gemma2")


def both(model, run, **options):
    """Returns the cache's statistics."""
    expected = run()
    with served(model, **options) as attached:
        for _ in range(2):
            assert_close(run(), expected)
        assert attached.cache.stats().sequences == 0
        return attached.cache.stats()


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 20},
        {"prefill_chunk_size": 32},
        {"guidance_scale": 1.5},
    ],
    ids=str,
)
def test_options_of_generate(model, options):
    inputs = prompts(60, 60) if "guidance_scale" in options else prompts(60, 35)
    assert both(model, lambda: generate(model, inputs, **options)).prefix_hits > 0


def test_repeated_rows_share_their_pages(model):
    both(
        model,
        lambda: generate(model, prompts(200), do_sample=True, num_return_sequences=8),
        max_tokens=400,
    )


@pytest.mark.parametrize("drafts", ["lookup", "assistant", "attached assistant"])
def test_drafts_are_popped(model, drafts):
    inputs, assistant = {"input_ids": prompts(20)["input_ids"].repeat(1, 4)}, tiny("gemma2", 1)
    options = (
        {"prompt_lookup_num_tokens": 5} if drafts == "lookup" else {"assistant_model": assistant}
    )
    expected = generate(model, inputs, max_new_tokens=30)
    other = attach(assistant) if drafts == "attached assistant" else None
    with attach(model) as attached:
        for _ in range(2):
            assert_same(generate(model, inputs, max_new_tokens=30, **options), expected)
        assert attached.cache.stats().sequences == 0 < attached.cache.stats().reused_tokens
        assert other is None or other.cache.stats().sequences == 0


@pytest.mark.parametrize("held", ["returned", "given", "copied"])
def test_a_chat_passes_its_cache_on(model, held):
    def chat():
        cache, ids = None if held == "returned" else DynamicCache(), prompts(30)["input_ids"]
        for turn in range(3):
            result = model.generate(
                ids, max_new_tokens=5, return_dict_in_generate=True, **{CACHE: cache}
            )
            cache = (
                result[CACHE]
                if held == "returned"
                else copy.deepcopy(cache)
                if held == "copied"
                else cache
            )
            assert cache.get_seq_length() == result.sequences.shape[1] - 1
            ids = torch.cat([result.sequences, prompts(9, seed=turn)["input_ids"]], 1)
        return ids

    both(model, chat)


@pytest.mark.parametrize("padding", ["left", "right", "between turns"])
def test_a_loop_with_padding_and_no_positions(padding):
    model, inputs = tiny("llama"), prompts(40, 25)
    mask = inputs["attention_mask"]
    mask = {"left": mask, "right": mask.flip(1), "between turns": mask.roll(10, 1)}[padding]

    def loop():
        first = model(inputs["input_ids"], mask, return_dict=False)
        longer = torch.cat([mask, torch.ones((2, 3), dtype=int)], 1)
        second = model(inputs["input_ids"][:, -3:], longer, **{CACHE: first[1]})
        second[CACHE].crop(-2), second[CACHE].batch_select_indices(torch.tensor([1]))
        third = model(inputs["input_ids"][:1, -2:], longer[1:], **{CACHE: second[CACHE]})
        return first[0][mask.bool()], second.logits, third.logits

    both(model, loop)


def test_a_streamer_on_another_thread(model):
    class Streamer:
        def __init__(self):
            self.tokens, self.ended = [], threading.Event()
            self.put, self.end = self.tokens.append, self.ended.set

    def stream():
        streamer = Streamer()
        thread = threading.Thread(
            target=generate, args=(model, prompts(40)), kwargs={"streamer": streamer}
        )
        thread.start(), thread.join()
        assert streamer.ended.is_set()
        return streamer.tokens

    both(model, stream)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_cache_follows_the_models_type(model, dtype):
    with attach(model) as attached:
        generate(model, prompts(40))
        reference = copy.deepcopy(model.to(dtype))
        found, expected = (own(**prompts(40)).logits.float() for own in (model, reference))
        assert attached.cache.config["dtype"] == str(dtype).removeprefix("torch.")
    assert (found - expected).norm() < 0.05 * expected.norm()


def test_quantized_storage_and_retrieval():
    model, retrieval = tiny("llama"), kvffi.Retrieval(budget=64, latest=16, dense_layers=3)
    expected = generate(model, prompts(150), max_new_tokens=2)[1]
    for options, most in [
        ({"kv_dtype": "q8"}, 0.05),
        ({"kv_dtype": "r4"}, 0.3),
        ({"retrieval": retrieval}, 0.5),
    ]:
        with attach(model, **options):
            found = generate(model, prompts(150), max_new_tokens=2)[1]
        assert 1e-4 < (found - expected).norm() / expected.norm() < most


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("calls", [0, 3])
def test_a_call_that_fails_leaves_no_sequence(model, error, calls):
    def fail(*_):
        if next(count) == calls:
            raise error

    expected, count = generate(model, prompts(40, 30), num_beams=2), iter(range(99))
    with attach(model) as attached:
        model.model.layers[2].register_forward_hook(fail)
        with pytest.raises(error) as _traceback:
            generate(model, prompts(40, 30), num_beams=2)
        assert attached.cache.stats().sequences == 0
        assert_same(generate(model, prompts(40, 30), num_beams=2), expected)


def test_a_held_cache_survives_a_failed_call_and_goes_with_its_last_reference(model):
    ids = prompts(40)["input_ids"]
    expected = model(ids).logits[:, 30:]
    with attach(model) as attached:
        cache = model(ids[:, :30])[CACHE]
        with pytest.raises(ValueError, match="'mystery' is unknown"):
            model(ids[:, 30:], mystery=1, **{CACHE: cache})
        assert_close(model(ids[:, 30:], **{CACHE: cache}).logits, expected)
        assert attached.cache.stats().sequences == 1
        gc.disable()
        del cache
        assert attached.cache.stats().sequences == 0
        gc.enable()


def test_detaching_leaves_the_model_as_it_was(model):
    before = set(vars(model)), copy.deepcopy(vars(model.config))
    attached = attach(model)
    with pytest.raises(RuntimeError, match="attached already"):
        attach(model)
    cache = model(**prompts(20))[CACHE]
    attached.detach(), attached.detach()
    assert (set(vars(model)), vars(model.config)) == before
    assert attached.cache.stats().sequences == 0
    with pytest.raises(RuntimeError, match="only in calls of the attached model"):
        model(prompts(1)["input_ids"], **{CACHE: cache})


def test_two_models_with_one_config_on_two_threads(model):
    models = [model, type(model)(model.config).eval()]
    expected, found = [generate(own, prompts(50), max_new_tokens=20) for own in models], {}

    def run(index):
        found[index] = generate(models[index], prompts(50), max_new_tokens=20)

    with attach(models[0]), attach(models[1]):
        threads = [threading.Thread(target=run, args=[index]) for index in range(2)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        with pytest.raises(ValueError, match="another model's"):
            models[1](prompts(1)["input_ids"], **{CACHE: models[0](**prompts(9))[CACHE]})
    for index in range(2):
        assert_same(found[index], expected[index])
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=str)
@pytest.mark.parametrize("max_tokens", [32, 128])
def test_a_full_cache_says_what_would_do(model, options, max_tokens):
    options = {"max_new_tokens": 60, **options}
    with attach(model, max_tokens=max_tokens) as attached:
        with pytest.raises(kvffi.CacheFullError) as error:
            generate(model, prompts(60, 30), **options)
        assert attached.cache.stats().sequences == 0
    with attach(model, max_tokens=int(re.search(r"max_tokens=(\d+)", str(error.value))[1])):
        assert len(generate(model, prompts(60, 30), **options)[1]) == 60


def test_stop_strings_and_the_tokenizer_that_comes_with_them(model):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({chr(i): i for i in range(200)}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split("", "isolated")
    words.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    stop = chr(generate(model, prompts(40))[0][0, 42])

    def run():
        found = generate(model, prompts(40), stop_strings=[stop], tokenizer=tokenizer)
        assert len(found[1]) <= 3
        return found

    assert both(model, run).reused_tokens == 32


def test_a_logits_processor_may_keep_a_cache_of_its_own_and_throw_others_away(model):
    ids = prompts(40)["input_ids"]

    def run():
        own = DynamicCache()

        def guide(tokens, scores):
            model(torch.randint(3, 190, (1, 40)))
            return scores + model(tokens[:, -1:], **{CACHE: own}).logits[:, -1]

        return [model.generate(ids, max_new_tokens=12, logits_processor=[guide]) for _ in range(2)]

    both(model, run, max_tokens=256)


def test_kernels_on_several_of_pytorchs_threads(model):
    before, ids = torch.get_num_threads(), torch.arange(400)[None] % 199 + 1
    torch.set_num_threads(2)
    try:
        both(model, lambda: model(ids, logits_to_keep=1).logits)
    finally:
        torch.set_num_threads(before)
