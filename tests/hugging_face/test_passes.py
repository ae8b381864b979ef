"""The adapter plans its own passes, so the shape of a call does not decide what is computed."""

import random

import pytest
import torch

from hugging_face.families import (
    CACHE,
    LONGROPE,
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

pytestmark = pytest.mark.usefixtures("short_chunks")


@pytest.fixture(params=["llama", "gemma2"])
def model(request):
    return tiny(request.param)


def random_ids(*shape):
    return torch.randint(3, 190, shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_rows_with_one_prompt_prefill_it_once_in_chunks(model):
    options = {"do_sample": True, "num_return_sequences": 8, "max_new_tokens": 2}
    expected = generate(model, prompts(400), **options)
    with served(model), passes() as shapes:
        assert_same(generate(model, prompts(400), **options), expected)
    assert shapes == [(1, 48)] * 8 + [(1, 16), (8, 1)]


def test_each_row_keeps_its_own_hit_and_padding_costs_nothing(model):
    ids, mask = random_ids(4, 410), torch.ones((4, 410), dtype=int)
    ids[:2, :400], mask[3, :380] = ids[0, :400].clone(), 0
    inputs = {"input_ids": ids, "attention_mask": mask}
    expected = generate(model, inputs, max_new_tokens=1)
    with served(model) as attached:
        model.generate(ids[:1], max_new_tokens=1)
        with passes() as shapes:
            assert_same(generate(model, inputs, max_new_tokens=1), expected)
        assert tokens_in(shapes) == 10 + 10 + 410 + 30
        assert (attached.stats().prefix_hits, attached.stats().reused_tokens) == (2, 800)


@pytest.mark.parametrize("where", ["call", "model"])
def test_prefill_chunk_size_bounds_the_passes_and_loses_no_hit(model, where):
    options = {"prefill_chunk_size": 32} if where == "call" else {}
    model.generation_config.prefill_chunk_size = None if options else 32
    expected = generate(model, prompts(300), max_new_tokens=1, **options)
    with served(model), passes() as shapes:
        for _ in range(2):
            assert_same(generate(model, prompts(300), max_new_tokens=1, **options), expected)
    assert shapes == [(1, 32)] * 9 + [(1, 12)] * 2


def test_scoring_continuations_computes_their_context_once(model):
    ids = torch.cat([random_ids(1, 400).expand(6, -1), random_ids(6, 5)], 1)
    expected = model(ids, logits_to_keep=6).logits
    with served(model), passes() as shapes:
        assert_close(model(ids, logits_to_keep=6).logits, expected)
        assert tokens_in(shapes) == 405 + 5 * (405 - 384)
        assert_close(model(ids[3:4], logits_to_keep=6).logits, expected[3:4])
        assert shapes[-1] == (1, 405 - 384)


@pytest.mark.parametrize("seed", range(6))
def test_any_batch_of_prompts_that_share_some_of_their_tokens(model, seed):
    rng, rows = random.Random(seed), []
    for _ in range(rng.randint(1, 6)):
        head = rng.choice([[], *rows])
        row = head[: rng.choice([len(head), rng.randint(0, len(head))])]
        rows.append(
            row + [rng.randrange(3, 190) for _ in range(rng.choice([0, 1, 30, 330]))] or [5]
        )
    width, kept = max(map(len, rows)), rng.choice([0, 1, 7, 60])
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
    ids = torch.zeros_like(mask).masked_scatter(mask.bool(), torch.cat([*map(torch.tensor, rows)]))
    more = random_ids(len(rows), rng.choice([1, 5, 70]))
    mask = torch.cat([mask, torch.ones_like(more)], 1)
    positions = (mask.cumsum(1) - 1).clamp(0)

    def calls():
        first = model(ids, mask[:, :width], positions[:, :width], logits_to_keep=kept)
        second = model(more, mask, positions[:, width:], **{CACHE: first[CACHE]})
        real = mask[:, :width][:, -first.logits.shape[1] :].bool()
        return first.logits.shape, first.logits[real], second.logits

    expected = calls()
    with served(model) as attached:
        assert_close(calls(), expected), assert_close(calls(), expected)
        assert attached.stats().sequences == 0


def test_every_chunk_of_a_long_prompt_rotates_as_longrope_does_for_the_whole():
    model = tiny("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=64)
    expected = generate(model, prompts(150, 20))
    with served(model), passes() as shapes:
        assert_same(generate(model, prompts(150, 20)), expected)
    assert max(shape.numel() for shape in shapes) <= 48 + 1


@pytest.mark.parametrize("kind", ["hook", "own module", "dynamic", "columns", "hidden states"])
def test_a_call_is_not_split_where_that_could_change_it(kind):
    class Centred(torch.nn.Module):
        def forward(self, x):
            return x - x.mean() * (x.shape[1] > 20)

    model, options = tiny("llama"), {"output_hidden_states": kind == "hidden states"}
    if kind == "hook":
        model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: Centred()(out))
    elif kind == "own module":
        model.model.layers[0].mlp.act_fn = Centred().eval()
    elif kind == "dynamic":
        rope = {"rope_type": "dynamic", "factor": 4.0}
        model = tiny("llama", rope_parameters=rope, max_position_embeddings=64)
    elif kind == "columns":
        model = tiny("llama4_text", floor_scale=30, attn_temperature_tuning=True, attn_scale=1.0)
    expected = model(random_ids(2, 100), **options).logits
    with attach(model), passes() as shapes:
        assert_close(model(random_ids(2, 100), **options).logits, expected)
    assert shapes == [(2, 100)]


def test_a_failure_in_a_later_chunk_leaves_a_held_cache_as_it_was(model):
    ids = random_ids(1, 400)
    expected, spoiled = model(ids).logits[:, 20:], ids.index_fill(1, torch.tensor([390]), 999)
    with served(model) as attached:
        cache = model(ids[:, :20])[CACHE]
        with pytest.raises(IndexError):
            model(spoiled[:, 20:], **{CACHE: cache})
        assert (cache.get_seq_length(), attached.stats().sequences) == (20, 1)
        assert_close(model(ids[:, 20:], **{CACHE: cache}).logits, expected)
