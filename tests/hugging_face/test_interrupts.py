"""After Ctrl-C at any line, the model works on every thread, and every cached prefix is true."""

import itertools
import threading

import pytest
import torch
from transformers import DynamicCache

from hugging_face.families import CACHE, HAS_HYBRIDS, assert_close, prompts, served, tiny
from hugging_face.interrupts import EVERYWHERE, interrupted
from hugging_face.vision import image, shown, text, tiny_viewer
from kvffi.transformers import attach
from kvffi.transformers._generation import generating

IDS = prompts(56)["input_ids"]


@pytest.fixture
def model():
    return tiny("llama", num_hidden_layers=1)


def each_point(call, prepare=lambda: None, modules=EVERYWHERE):
    """Interrupts `call` at one line after another, until it has no more."""
    for point in itertools.count():
        prepare()
        lines = interrupted(call, point, modules)
        yield
        if lines is not None and lines <= point:
            assert point > 50
            return


def assert_right(model, expected):
    """On another thread, which would wait for a lock or a step that was left open."""
    found = []
    run = torch.no_grad()(lambda: found.append(model(IDS, logits_to_keep=1).logits))
    thread = threading.Thread(target=run, daemon=True)
    thread.start(), thread.join(30)
    assert_close(found, [expected[:, -1:]])


@pytest.mark.slow
@pytest.mark.parametrize("start", [0, 20], ids=["first call", "later call"])
def test_a_call_on_a_held_cache(model, start):
    expected, caches = model(IDS).logits, [None]

    def prepare():
        caches[0] = DynamicCache()
        attached.cache.clear()
        if start:
            model(IDS[:, :start], **{CACHE: caches[0]})

    # The check of the model is interrupted in the next test.
    with served(model, frozen=not start) as attached:
        for _ in each_point(lambda: model(IDS[:, start:37], **{CACHE: caches[0]}), prepare):
            done = caches[0].get_seq_length()
            assert done in (start, 37)
            rest = model(IDS[:, done:], **{CACHE: caches[0]}).logits
            assert_close(rest, expected[:, done:])
            assert_right(model, expected)


@pytest.mark.slow
def test_the_check_of_a_model_that_then_changes_back(model):
    weight, expected = model.model.layers[0].self_attn.v_proj.weight.data, model(IDS).logits
    with served(model) as attached:
        other_id = (weight.neg_(), attached.refresh(), attached.cache.model_id)[-1]
        weight.neg_()
        for _ in each_point(lambda: model(IDS[:, :37]), weight.neg_):
            weight.neg_()
            assert_right(model, expected)
            assert attached.cache.model_id != other_id
            assert attached.cache.stats().sequences == 0


@pytest.mark.slow
def test_generate_with_beams_and_a_store(model):
    expected = model(IDS).logits
    options = {"max_new_tokens": 2, "num_beams": 2, "cache_salt": "a"}
    with served(model, store="memory://", frozen=True) as attached:
        for _ in each_point(lambda: model.generate(IDS[:, :33], **options), attached.cache.clear):
            found = model(IDS, logits_to_keep=1, cache_salt="a").logits
            assert_close(found, expected[:, -1:])
            assert generating.generation is None  # or later calls would get its salt
            assert attached.cache.stats().sequences == 0
        assert_right(model, expected)
    assert torch.equal(model(IDS).logits, expected)


@pytest.mark.slow
@pytest.mark.parametrize("is_hit", [False, True])
def test_generate_with_an_image(is_hit):
    """The other tests have the rest of its lines."""
    model = tiny_viewer("qwen2_vl")
    first, second = (shown(model, [text(5), image(), text(9, seed)]) for seed in (1, 2))
    expected = model(**second, logits_to_keep=1).logits
    modules = tuple(f"kvffi.transformers._{name}" for name in ("bookmarks", "rows", "attachment"))

    def prepare():
        attached.cache.clear()
        if is_hit:
            model(**second, logits_to_keep=1)

    with served(model, frozen=True) as attached:
        for _ in each_point(lambda: model.generate(**first, max_new_tokens=1), prepare, modules):
            found = model(**second, logits_to_keep=1).logits
            assert_close(found, expected)
            assert attached.cache.stats().sequences == 0


@pytest.mark.slow
@pytest.mark.skipif(not HAS_HYBRIDS, reason="this release's hybrids are refused")
@pytest.mark.parametrize("is_recording", [False, True])
def test_a_hybrids_call_and_its_crop(is_recording):
    kinds = ["linear_attention", "full_attention"]
    model, caches = tiny("qwen3_5_text", num_hidden_layers=2, layer_types=kinds), [None]
    expected = model(IDS).logits
    names = ("states", "delta_rule", "tape", "batch") + ("rows", "step") * is_recording
    modules = tuple(f"kvffi.transformers._{name}" for name in names)

    def prepare():
        caches[0] = model(IDS[:, :29])[CACHE]
        if is_recording:
            caches[0].activate_past_recording(recurrent_states_to_keep=2)

    def call():
        model(IDS[:, 29 : 34 if is_recording else 30], **{CACHE: caches[0]})
        caches[0].crop(-2 * is_recording)

    with served(model, frozen=True):
        for _ in each_point(call, prepare, modules):
            done = caches[0].get_seq_length()
            rest = model(IDS[:, done:], **{CACHE: caches[0]}).logits
            assert_close(rest, expected[:, done:])
        assert_right(model, expected)


def test_a_call_that_goes_to_the_plain_model_halfway(model):
    expected = model(IDS).logits
    with attach(model, frozen=True) as attached:
        for _ in each_point(lambda: model(IDS[:, :20], mystery=1)):
            assert_right(model, expected)
            assert attached.cache.stats().sequences == 0
    assert torch.equal(model(IDS).logits, expected)
