"""Prefixes are reused, but only if their tokens are what this call would compute."""

import copy
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.modeling_outputs import CausalLMOutputWithPast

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
)
from kvffi.transformers import attach

PROMPT = prompts(70)
IDS = PROMPT["input_ids"]


@pytest.fixture
def model():
    return tiny("llama")


def reused(attached):
    return attached.cache.stats().reused_tokens


@pytest.mark.parametrize("frozen", [False, True])
def test_a_second_call_computes_only_the_rest_and_reuses_the_answer(model, frozen):
    with attach(model, frozen=frozen) as attached, passes() as shapes:
        answer = model.generate(IDS, max_new_tokens=30)
        model.generate(torch.cat([answer, IDS[:, :5]], 1), max_new_tokens=1)
        assert reused(attached) == 96
    assert (shapes[0][1], shapes[-1][1]) == (70, 105 - 96)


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
    def call():
        outputs = model(IDS, **arguments, return_dict=False)
        return [own for own in outputs if not isinstance(own, transformers.Cache)]

    expected = call()
    with served(model) as attached:
        generate(model, PROMPT)
        assert_close(call(), expected)
        assert reused(attached) == hit


class WithHiddenStates(transformers.LlamaForCausalLM):
    def forward(self, input_ids, logits_to_keep=0, past_key_values=None, **options):
        inner = self.model(input_ids, **{CACHE: past_key_values}, **options)
        logits = self.lm_head(inner[0][:, -logits_to_keep:])
        return CausalLMOutputWithPast(logits=logits, hidden_states=(inner[0],))


@pytest.mark.parametrize(
    "kind", [transformers.LlamaForTokenClassification, transformers.LlamaModel, WithHiddenStates]
)
def test_a_hit_changes_no_shape_where_logits_to_keep_does_not_cut_every_output(model, kind):
    def call():
        return [own for own in tree_leaves(model(IDS, logits_to_keep=1)) if torch.is_tensor(own)]

    model = kind(model.config).eval()
    expected = call()
    with served(model, frozen=True):  # which vouches for a `forward` of our own
        for _ in range(2):
            assert_close(call(), expected)


@pytest.mark.parametrize("source", ["call", "attach"])
def test_an_assistant_takes_the_salt_of_the_call_that_it_helps(model, source):
    assistant, hits = tiny("llama", 1), []
    with attach(assistant) as drafts:
        for salt in ("a", "b", "a"):
            with attach(model, **({"salt": salt} if source == "attach" else {})):
                given = {"cache_salt": salt} if source == "call" else {}
                model.generate(IDS, assistant_model=assistant, max_new_tokens=4, **given)
            hits.append(reused(drafts))
    assert hits == [0, 0, 64]


@pytest.mark.parametrize("frozen", [False, True])
def test_the_steps_of_ones_own_loop_are_published_only_if_the_model_is_frozen(model, frozen):
    with served(model, frozen=frozen) as attached:
        cache = model(IDS[:, :20])[CACHE]
        for column in range(20, 70):
            model(IDS[:, column : column + 1], **{CACHE: cache})
        del cache
        generate(model, PROMPT)
        assert reused(attached) == (64 if frozen else 16)


def test_a_second_turn_on_a_held_cache_is_published(model):
    with served(model) as attached:
        model(IDS[:, 20:], **{CACHE: model(IDS[:, :20])[CACHE]})
        generate(model, PROMPT)
        assert reused(attached) == 64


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
        model = tiny("gemma2", seed)
        inputs = {"input_ids": torch.cat([prompts(200)["input_ids"], IDS[:, :10]], 1)}
        expected = generate(model, inputs)
        with attach(model, store=tmp_path), passes() as shapes:
            assert_same(generate(model, inputs), expected)
        assert shapes[0][1] == computed


def test_a_spill_gets_the_prefixes_with_their_salt(model):
    expected, memory = generate(model, PROMPT), kvffi.open_store("memory://")
    with attach(model, salt="mine") as attached:
        prefixes = kvffi.PrefixStore(attached.cache, memory, spill=True)
        generate(model, PROMPT)
        assert prefixes.flush()
    for salt, computed in [("mine", 70 - 64), ("yours", 70)]:
        with attach(model, salt=salt, store=memory), passes() as shapes:
            assert_same(generate(model, PROMPT), expected)
        assert shapes[0][1] == computed
