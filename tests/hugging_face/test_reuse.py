"""Prefixes are reused, but only if their tokens are what this call would compute."""

import copy
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch

import kvffi
from hugging_face.families import assert_same, generate, prompts, tiny
from kvffi.transformers import attach

PROMPT = prompts(70)
IDS = PROMPT["input_ids"]


@pytest.fixture
def model():
    return tiny("llama")


def reused(attached):
    return attached.cache.stats().reused_tokens


def test_a_second_call_computes_only_the_rest_and_reuses_the_answer(model):
    widths = []
    with attach(model):
        model.model.embed_tokens.register_forward_hook(
            lambda _, ids, out: widths.append(out.shape[1])
        )
        answer = model.generate(IDS, max_new_tokens=30)
        model.generate(torch.cat([answer, IDS[:, :5]], 1), max_new_tokens=1)
    assert (widths[0], widths[-1]) == (70, 105 - 96)


def test_salts_keep_users_apart(model):
    with attach(model, salt="a") as attached:
        hits = []
        for salt in (None, "b", "a", "b", "\0", '\0["a"]'):
            before = reused(attached)
            generate(model, PROMPT, cache_salt=salt)
            hits.append(reused(attached) - before)
    assert hits == [0, 0, 64, 64, 0, 0]


@pytest.mark.parametrize(
    "name", ["inputs_embeds", "position_ids", "hole", "4D", "prefix", "autocast"]
)
def test_other_inputs_neither_hit_nor_publish(model, name):
    causal = torch.ones((1, 1, 70, 70), dtype=bool).tril()
    prefix = causal.clone()
    prefix[..., :20, :20] = True
    arguments = {"input_ids": IDS, "logits_to_keep": 1} | {
        "inputs_embeds": {"input_ids": None, "inputs_embeds": torch.randn(1, 70, 64)},
        "position_ids": {"position_ids": torch.arange(70)[None] * 2},
        "hole": {"attention_mask": (torch.arange(70) != 3)[None]},
        "4D": {"attention_mask": torch.where(causal, 0, -torch.inf)},
        "prefix": {"attention_mask": torch.where(prefix, 0, -torch.inf)},
        "autocast": {},
    }[name]

    def call():
        with torch.autocast("cpu", enabled=name == "autocast"):
            return model(**arguments).logits.float()

    expected, tolerance = call(), 0.1 if name == "autocast" else 1e-4
    with attach(model) as attached:
        call(), generate(model, PROMPT)
        assert reused(attached) == 0
        assert (call() - expected).norm() < tolerance * expected.norm()
        assert reused(attached) == (64 if name == "autocast" else 0)


@pytest.mark.parametrize(
    ("arguments", "hit"),
    [
        ({}, 0),
        ({"logits_to_keep": 30}, 32),
        ({"logits_to_keep": torch.tensor([3, 69])}, 0),
        ({"labels": IDS}, 0),
        ({"logits_to_keep": 1, "output_hidden_states": True}, 0),
    ],
)
def test_a_hit_leaves_the_positions_that_the_caller_wants(model, arguments, hit):
    arguments = {**arguments, "use_cache": False, "return_dict": False}
    expected = model(IDS, **arguments)
    with attach(model) as attached:
        generate(model, PROMPT)
        torch.testing.assert_close(model(IDS, **arguments), expected, atol=1e-3, rtol=1e-3)
        assert reused(attached) == hit


@pytest.mark.parametrize("change", ["load_state_dict", "in place", "parameter", "sinks", "raw"])
def test_other_weights_never_hit(change):
    model = tiny("gpt_oss")
    attention = model.model.layers[0].self_attn
    with attach(model) as attached:
        generate(model, PROMPT)
        if change == "load_state_dict":
            model.load_state_dict(tiny("gpt_oss", 1).state_dict())
        elif change == "parameter":
            attention.k_proj.weight = torch.nn.Parameter(attention.k_proj.weight * 2)
        elif change == "raw":
            attention.k_proj.weight.data[0, 0] += 1
            attached.refresh()
        else:
            (attention.sinks if change == "sinks" else attention.k_proj.weight[0]).add_(1)
        assert_same(generate(model, PROMPT), generate(copy.deepcopy(model), PROMPT))
        assert reused(attached) == 0


def test_adapters_that_are_switched_or_merged(model):
    settings = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)

    def history(model, look):
        yield generate(model, PROMPT)
        wrapped = peft.get_peft_model(model, copy.deepcopy(settings), "first").eval()
        wrapped.add_adapter("second", copy.deepcopy(settings))
        for name in ("first", "second", "first"):
            wrapped.set_adapter(name), wrapped.eval()
            yield generate(wrapped, PROMPT)
        look()
        yield generate(wrapped, PROMPT, adapter_names=["second"])
        with wrapped.disable_adapter():
            yield generate(wrapped, PROMPT)
        wrapped.merge_adapter()
        yield generate(wrapped, PROMPT)
        yield generate(wrapped.merge_and_unload(), PROMPT)
        yield generate(
            peft.get_peft_model(model, copy.deepcopy(settings)).merge_and_unload().eval(), PROMPT
        )

    expected, hits = list(history(copy.deepcopy(model), list)), []
    with attach(model) as attached:
        for ours, theirs in zip(
            history(model, lambda: hits.append(reused(attached))), expected, strict=True
        ):
            assert_same(ours, theirs)
    assert hits == [64]  # on coming back to the first


def test_a_store_serves_another_process_with_the_same_weights(tmp_path):
    program = f"""
import kvffi
from hugging_face.families import *
model = tiny("gemma2")
with kvffi.transformers.attach(model, store={str(tmp_path)!r}):
    generate(model, prompts(200))
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[1])
    for seed, computed in [(0, 210 - 192), (1, 210)]:
        model, widths = tiny("gemma2", seed), []
        inputs = {"input_ids": torch.cat([prompts(200)["input_ids"], IDS[:, :10]], 1)}
        expected = generate(model, inputs)
        with attach(model, store=tmp_path):
            model.model.norm.register_forward_hook(
                lambda *args, to=widths: to.append(args[2].shape[1])
            )
            assert_same(generate(model, inputs), expected)
        assert widths[0] == computed


def test_a_spill_gets_the_prefixes_with_their_salt(model):
    expected, widths, memory = generate(model, PROMPT), [], kvffi.open_store("memory://")
    with attach(model, salt="mine") as attached:
        prefixes = kvffi.PrefixStore(attached.cache, memory, spill=True)
        generate(model, PROMPT)
        assert prefixes.flush()
    model.model.norm.register_forward_hook(lambda *args: widths.append(args[2].shape[1]))
    for salt, computed in [("mine", 70 - 64), ("yours", 70)]:
        with attach(model, salt=salt, store=memory):
            widths.clear()
            assert_same(generate(model, PROMPT), expected)
        assert widths[0] == computed
