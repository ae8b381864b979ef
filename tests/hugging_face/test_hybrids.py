"""Models with recurrent layers give the plain model's logits, and reuse prefixes at checkpoints."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers import DynamicCache

from hugging_face.families import (
    CACHE,
    CLOSE,
    HAS_HYBRIDS,
    assert_close,
    assert_same,
    generate,
    passes,
    prompts,
    served,
    tiny,
    tokens_in,
)
from hugging_face.vision import text
from kvffi.transformers import attach
from reference import relative_error

pytestmark = pytest.mark.skipif(not HAS_HYBRIDS, reason="this release's hybrids are refused")

FAMILIES = ["qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid", "falcon_h1", "nemotron_h"]
KINDS = ["qwen3_5_text", "lfm2", "falcon_h1"]  # the delta rule, convolutions alone, and Mamba 2


@pytest.fixture
def model():
    return tiny(
        "qwen3_5_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]
    )


def row(*texts):
    return {"input_ids": torch.tensor([[token for own in texts for token in own]])}


def hits(model, calls, **options):
    """Compares each call with the plain model's, and returns how many tokens each reused."""
    plain, found = copy.deepcopy(model), []
    with served(model, **options) as attached:
        for inputs, settings in (own if type(own) is tuple else (own, {}) for own in calls):
            before = attached.stats().reused_tokens
            assert_same(generate(model, inputs, **settings), generate(plain, inputs, **settings))
            found.append(attached.stats().reused_tokens - before)
        assert attached.stats().sequences == attached.stats().state_used_bytes == 0
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_a_first_call_a_hit_a_restart_padding_and_beams(family, tmp_path):
    model, second = tiny(family), row(text(80), text(9, 1))
    calls = [row(text(85)), second, (prompts(90, 50, 1), {"num_beams": 2})]
    assert hits(model, calls, store=tmp_path) == [0, 64, 0]
    assert hits(model, [second], store=tmp_path) == [64]


@pytest.mark.parametrize("family", KINDS)
def test_a_wrong_state_would_show(family):
    model, ids = tiny(family), row(text(41))["input_ids"]
    with served(model) as attached:
        cache = model(ids[:, :40])[CACHE]
        seq_id = cache.rows.list[0].seq_id
        *states, last = map(torch.from_dlpack, attached.cache.read_states(seq_id))
        attached.cache.write_states(seq_id, [*states, 0 * last])
        found = model(ids[:, 40:], **{CACHE: cache}).logits
    assert (found - model(ids).logits[:, 40:]).abs().max() > 0.02


def test_a_chats_turns_hit_whether_or_not_the_template_keeps_their_ends(model):
    first, long = row(text(100)), {"max_new_tokens": 40}
    answer = generate(model, first, **long)[0][0, 100:].tolist()
    changed, kept = row(text(95), answer, text(9, 1)), row(text(100), answer, text(9, 1))
    assert hits(model, [(first, long), changed, kept]) == [0, 64, 128]


def test_the_third_prompt_hits_a_shared_start(model):
    calls = [row(text(70), text(100, seed)) for seed in (1, 2, 3)]
    assert hits(model, calls) == [0, 0, 64]


def test_rows_that_start_alike_compute_their_start_once(model):
    ids = torch.cat([row(text(50), text(6, seed))["input_ids"] for seed in (1, 2, 3)])
    expected = model(ids, logits_to_keep=6).logits
    with served(model), passes() as shapes:
        assert_close(model(ids, logits_to_keep=6).logits, expected)
    assert tokens_in(shapes) == 48 + 3 * 8


@pytest.mark.parametrize("family", [*KINDS, "bamba"])
def test_ones_own_loop_with_copies_and_calls_that_keep_their_shape(family):
    model, inputs = tiny(family), prompts(40, 25)
    more = torch.tensor([text(20, 1), [0] * 4 + text(16, 2)])
    mask = torch.cat([inputs["attention_mask"], more > 0], 1)

    def history():
        cache = model(**row(text(33)))[CACHE]
        other = copy.deepcopy(cache)
        for own, length in [(cache, 1), (other, 50), (cache, 3), (other, 1)]:
            yield model(**row(text(length, length)), **{CACHE: own}).logits
        output = model(**inputs, output_hidden_states=True)
        yield output.hidden_states[-1][:, -25:]
        yield model(more, attention_mask=mask, **{CACHE: output[CACHE]}).logits[:, 4:]

    expected = list(history())
    with served(model):
        assert_close(list(history()), expected)


def test_a_model_that_keeps_its_shape_hits_where_an_answer_ended(model):
    class Own(torch.nn.Identity):
        pass

    model.model.extra, first, long = Own().eval(), row(text(50)), {"max_new_tokens": 20}
    answer = generate(model, first, **long)[0][0].tolist()
    second = row(answer, text(5))
    assert hits(model, [(first, long), second, (second, {"num_beams": 2})]) == [0, 64, 0]


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("drafts", ["assistant", "lookup"])
def test_assisted_decoding(family, drafts):
    model, inputs = tiny(family), row(text(20), text(20), text(10))
    expected = generate(model, inputs, max_new_tokens=24)
    assistant = copy.deepcopy(model)
    assistant.lm_head.weight += 0.06 * torch.randn_like(assistant.lm_head.weight)  # often right
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    options = {"assistant_model": assistant}
    options = options if drafts == "assistant" else {"prompt_lookup_num_tokens": 4}
    with served(model) as attached, served(assistant):
        for _ in range(2):
            assert_same(generate(model, inputs, max_new_tokens=24, **options), expected)
        assert attached.stats().reused_tokens == 32


def test_assisted_decoding_of_a_padded_row_that_cannot_be_split(model):
    inputs = row(text(20), text(20), text(10))
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    inputs["attention_mask"][:, :2] = 0
    options = {"max_new_tokens": 8, "prompt_lookup_num_tokens": 4}
    model.model.embed_tokens.register_forward_hook(lambda *_: None)
    expected = model.generate(**inputs, **options)
    with attach(model):
        assert torch.equal(model.generate(**inputs, **options), expected)


def test_a_crop_needs_a_record_or_a_checkpoint(model):
    ids = row(text(60))["input_ids"]
    expected = model(ids).logits
    with served(model):
        cache = model(ids[:, :50])[CACHE]
        with pytest.raises(ValueError, match="checkpoint"):
            cache.crop(-3)
        cache.activate_past_recording(recurrent_states_to_keep=4)
        model(ids[:, 50:], **{CACHE: cache})
        with pytest.raises(ValueError, match="checkpoint"):
            cache.crop(-6)
        cache.rows.can_recompute = False
        cache.rows.park()  # as another caller would
        cache.crop(-4)
        found = model(ids[:, 56:], **{CACHE: cache}).logits
    assert_close(found, expected[:, 56:])


def test_the_delta_rule_is_kvffis_unless_somebody_replaces_it(model, monkeypatch):
    file, solved = sys.modules[type(model).__module__], []
    expected, solve = generate(model, prompts(70)), torch.linalg.solve_triangular
    with attach(model):
        monkeypatch.setattr(
            torch.linalg, "solve_triangular", lambda *a, **k: solved.append(1) or solve(*a, **k)
        )
        assert_same(generate(model, prompts(70)), expected)
        assert not solved
        chunked = file.torch_chunk_gated_delta_rule

        def doubled(*args, initial_state, **options):
            assert initial_state is None or torch.is_tensor(initial_state)
            out, state = chunked(*args, initial_state=initial_state, **options)
            return out + 1, state

        monkeypatch.setattr(file, "torch_chunk_gated_delta_rule", doubled)
        found = generate(model, prompts(70))
    assert_same(found, generate(model, prompts(70)))
    assert solved and not torch.allclose(found[1], expected[1], **CLOSE)


@pytest.mark.parametrize("way", ["cast", "autocast", "q8"])
def test_fewer_bits(model, way):
    ids = row(text(90))["input_ids"]
    expected = model(ids).logits[:, -1:].numpy()
    model = model.bfloat16() if way == "cast" else model
    with served(model, kv_dtype="q8" if way == "q8" else None) as attached:
        for _ in range(2):
            with torch.autocast("cpu", enabled=way == "autocast"):
                cache = model(ids[:, :-1], logits_to_keep=1)[CACHE]
                found = model(ids[:, -1:], **{CACHE: cache}).logits.float().numpy()
            assert relative_error(found, expected) < 0.1
        assert attached.stats().reused_tokens == 64


def test_layers_that_forget_their_states_are_refused_in_16_bits_too():
    with pytest.raises(ValueError, match="forget their states"):
        attach(tiny("jamba").bfloat16())


def test_a_call_that_kvffi_cannot_compute_gets_the_cache_that_it_was_given(model):
    ids, cache = row(text(30))["input_ids"], DynamicCache(config=model.config)
    expected = model(ids).logits
    with attach(model) as attached:
        model(ids[:, :20], **{CACHE: cache}, mystery=1)
        found = model(ids[:, 20:], **{CACHE: cache}).logits
        assert attached.stats().sequences == 0
    assert_close(found, expected[:, 20:])


@pytest.mark.parametrize("family", ["qwen3_5_text", "falcon_h1"])
def test_threads_share_decode_steps_and_a_small_pool(family):
    model = tiny(family)
    embed = model.get_input_embeddings()
    calls = [row(text(40), text(1 + 9 * n, n)) for n in range(6)] + [row([7])]
    calls.append(calls[0] | {"num_beams": 2})
    if family != "falcon_h1":  # for which transformers refuses embeddings
        calls.append({"inputs_embeds": embed(calls[1]["input_ids"])})
    options = {"max_new_tokens": 30, "output_logits": True, "return_dict_in_generate": True}

    def answer(inputs):
        return torch.stack(model.generate(**inputs, **options).logits)

    expected = list(map(answer, calls))
    with served(model, max_tokens=320) as attached:
        with ThreadPoolExecutor(len(calls)) as threads:
            found = list(threads.map(answer, calls))
        assert attached.stats().mean_batch > 1 and attached.stats().sequences == 0
    assert_close(found, expected)


def test_generate_batch(model):
    texts = [text(30), text(50, 1)]
    expected = [generate(model, row(own))[0][0, -6:].tolist() for own in texts]
    settings = transformers.GenerationConfig(max_new_tokens=6, do_sample=False)
    with served(model):
        found = model.generate_batch(texts, settings, progress_bar=False)
    assert sorted(own.generated_tokens for own in found.values()) == sorted(expected)
