"""What worked without kvffi still works: a call that it cannot compute goes to the plain model."""

import copy
import io
import pickle
import threading

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache

from hugging_face.families import (
    CACHE,
    assert_close,
    assert_same,
    generate,
    is_kvffis,
    logged,
    prompts,
    served,
    tiny,
)
from kvffi.transformers import attach

IDS = prompts(30)["input_ids"]
PADDED = prompts(30, 20)
HOLE = torch.ones((1, 30), dtype=int).index_fill(1, torch.tensor([5]), 0)
# What the log says, and a function that makes the call's arguments.
CALLS = [
    ("use_cache is False", lambda model: {"use_cache": False}),
    ("output_attentions", lambda model: {"output_attentions": True}),
    ("StaticCache", lambda model: {CACHE: transformers.StaticCache(model.config, 64)}),
    ("computed without it", lambda model: {CACHE: type(model).forward(model, IDS[:, :9])[CACHE]}),
    ("mask of layer 0", lambda model: {"attention_mask": HOLE}),  # its window counts the hole
    ("mask of layer 0", lambda model: {"attention_mask": torch.zeros((1, 1, 30, 30))}),
    ("bias", lambda model: {"attention_mask": torch.full((1, 1, 30, 30), -0.5)}),
    ("'mystery' is unknown", lambda model: {"mystery": 1, CACHE: DynamicCache()}),
    ("packed", lambda model: {"position_ids": torch.arange(30)[None] % 17}),
    ("no loss over padded rows", lambda model: PADDED | {"labels": PADDED["input_ids"]}),
    (
        "pad on the left",
        lambda model: {name: own.flip(1) for name, own in PADDED.items()} | {"logits_to_keep": 1},
    ),
]


@pytest.fixture
def model():
    return tiny("gemma2")


def tensors(output):
    return [own for own in tree_leaves(output) if torch.is_tensor(own)]


@pytest.mark.parametrize(("reason", "arguments"), CALLS, ids=[call[0] for call in CALLS])
def test_a_first_call_gives_the_plain_models_output(model, reason, arguments):
    expected = model(**{"input_ids": IDS} | arguments(model))
    with logged() as messages, attach(model) as attached:
        for _ in range(2):
            given = {"input_ids": IDS} | arguments(model)
            found = model(**given, cache_salt="a")
            torch.testing.assert_close(tensors(found), tensors(expected), atol=0, rtol=0)
            assert found.keys() == expected.keys()
            assert type(found.get(CACHE)) is type(expected.get(CACHE))
            assert CACHE not in given or found[CACHE] is given[CACHE]
        assert attached.cache.stats().used_pages == 0
    assert len(messages) == 1 and reason in messages[0]


@pytest.mark.parametrize(
    "options",
    [{"use_cache": False}, {"output_attentions": True}, {"cache_implementation": "static"}],
    ids=str,
)
def test_a_whole_generate(model, options):
    expected = generate(model, PADDED, **options)
    with logged() as messages, attach(model, max_tokens=16):
        assert_same(generate(model, PADDED, **options), expected)
    assert len(messages) == 1


@pytest.mark.parametrize("reason", ["gradients", "training mode", "output_attentions"])
def test_a_call_that_continues_a_kvffi_cache_raises_and_leaves_it_whole(model, reason):
    expected = model(IDS).logits[:, 20:]
    with attach(model):
        cache = model(IDS[:, :20])[CACHE]
        model.train(reason == "training mode")
        with torch.set_grad_enabled(reason == "gradients"), pytest.raises(ValueError, match=reason):
            model(IDS[:, 20:], output_attentions=reason == "output_attentions", **{CACHE: cache})
        found = model.eval()(IDS[:, 20:], **{CACHE: cache}).logits
    assert_close(found, expected)


def test_a_reason_is_logged_once_whatever_its_sizes(model):
    ids = torch.tensor([[5]])
    with logged() as messages, attach(model):
        for width in (2, 3):
            model(ids, attention_mask=torch.ones(1, width, dtype=torch.long))
    assert len(messages) == 1 and "attention_mask must cover" in messages[0]


def test_an_emptied_cache_can_go_to_the_plain_model(model):
    with attach(model):
        cache = model(IDS)[CACHE]
        cache.reset()
        model(IDS, output_attentions=True, **{CACHE: cache})
    assert type(cache) is DynamicCache and cache.get_seq_length() == 30


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_loop_that_trains_and_generates(model, checkpointing):
    def loop(model):
        if checkpointing:
            model.gradient_checkpointing_enable()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for _ in range(3):
            with torch.enable_grad():
                model.train()(IDS, labels=IDS).loss.backward()
            optimizer.step(), optimizer.zero_grad()
            yield [generate(model.eval(), prompts(40)) for _ in range(2)]

    expected = list(loop(copy.deepcopy(model)))
    with logged() as messages, attach(model) as attached:
        assert_close(list(loop(model)), expected)
        assert attached.cache.stats().prefix_hits == 3
    assert len(messages) == 1


def test_gradients_for_the_input_of_a_model_whose_weights_want_none(model):
    embeddings = torch.randn(1, 9, 64, requires_grad=True)

    def gradient():
        with torch.enable_grad():
            return torch.autograd.grad(model(inputs_embeds=embeddings).logits.sum(), embeddings)

    expected = gradient()
    with attach(model.requires_grad_(False)):
        torch.testing.assert_close(gradient(), expected)


def test_a_hook_that_reads_the_mask_or_calls_the_model(model):
    def hook(module, args, options):
        if args[0].shape[1] == 30:
            seen.append((options["attention_mask"].shape, model(IDS[:, :3]).logits))

    seen = []
    model.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)
    expected = model(IDS).logits
    with attach(model):
        assert torch.equal(model(IDS).logits, expected)
    assert_close(seen[1], seen[0])


@pytest.mark.parametrize("kind", ["registered", "patched", "hook"])
def test_an_attention_of_the_users_own_is_not_replaced(model, kind, monkeypatch):
    def halved(*args, **options):
        out, weights = eager(*args, **options)
        return out / 2, weights

    file = transformers.models.gemma2.modeling_gemma2
    eager = file.eager_attention_forward
    model.set_attn_implementation("eager")
    with logged() as messages, attach(model):
        if kind == "registered":
            monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "own", halved)
            model.set_attn_implementation("own")
        elif kind == "patched":
            monkeypatch.setattr(file, "eager_attention_forward", halved)
        else:
            attention = model.model.layers[0].self_attn
            attention.register_forward_hook(lambda _, args, out: (out[0] * out[1].mean(), None))
        assert torch.equal(model(IDS).logits, type(model).forward(model, IDS).logits)
    assert "runs a call without kvffi" in messages[0] and "attention" in messages[0]


def test_during_a_pass_other_threads_copies_and_pickles_find_the_plain_model(model):
    def look_around():
        with torch.enable_grad():
            found["thread"] = model(IDS).logits.detach()
        found["config"] = model.config._attn_implementation

    def hook(*_):
        handle.remove()
        thread = threading.Thread(target=look_around)
        thread.start(), thread.join()
        found["copy"], found["pickle"] = copy.deepcopy(model), pickle.dumps(model)
        assert vars(model.config) == config

    expected, config, found = model(IDS).logits, copy.deepcopy(vars(model.config)), {}
    with attach(model):
        handle = model.model.layers[1].register_forward_hook(hook)
        assert is_kvffis(model(IDS)[CACHE])
        assert b"kvffi" not in found["pickle"] and found["config"] == "eager"
        assert torch.equal(found["thread"], expected)
        for own in (found["copy"], pickle.loads(found["pickle"])):
            assert torch.equal(own(IDS).logits, expected) and own.forward.__self__ is own


def test_a_saved_model_can_be_attached_in_turn(model):
    with attach(model) as attached:
        torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with served(loaded) as other:
        assert is_kvffis(loaded(IDS)[CACHE])
    assert other.cache.model_id == attached.cache.model_id


@pytest.mark.slow
@pytest.mark.parametrize("what", ["forward", "model", "before attach", "layer", "mlp"])
def test_torch_compile(what):
    model, options = tiny("llama", num_hidden_layers=1), {"backend": "eager", "fullgraph": True}
    expected, logits = generate(model, prompts(40), max_new_tokens=2), model(IDS).logits
    torch.compiler.reset()
    if what == "before attach":
        model.forward = torch.compile(model.forward, **options)
    with attach(model) as attached:
        if what == "forward":
            model.forward = torch.compile(model.forward, **options)
        elif what in ("layer", "mlp"):
            model.model.layers[0].get_submodule("mlp" * (what == "mlp")).compile(**options)
        outer = torch.compile(model, **options) if what == "model" else model
        assert_close(outer(IDS).logits, logits)
        assert_same(generate(outer, prompts(40), max_new_tokens=2), expected)
        assert (attached.cache.stats().prefix_hits > 0) == (what in ("before attach", "mlp"))


def test_a_compiled_call_may_continue_a_kvffi_cache(model):
    expected = model(IDS).logits[:, 20:]
    with served(model):
        cache = model(IDS[:, :20])[CACHE]
        found = torch.compile(model.forward, backend="eager")(IDS[:, 20:], **{CACHE: cache}).logits
    assert_close(found, expected)


def test_whatever_pytorchs_default_device_is(model):
    inputs, order = prompts(70, 70), torch.tensor([1, 1])
    last = model(**inputs, logits_to_keep=1).logits
    with torch.device("meta"), served(model) as attached:
        for _ in range(2):
            found = model(**inputs, logits_to_keep=1)
            assert_close(found.logits, last)
        found[CACHE].reorder_cache(order), found[CACHE].crop(-1)
        again = model(inputs["input_ids"][:, -1:], **{CACHE: found[CACHE]}).logits
        assert_close(again, last)
        assert attached.cache.stats().prefix_hits > 1
