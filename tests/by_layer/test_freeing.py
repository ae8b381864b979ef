"""Window layers give their pages back, and sequences still fork, pop and draft."""

import re

import numpy as np
import pytest

import kvffi
from kvffi import Layer
from layered import GEMMA, MIXED, Model, text
from reference import make_cache, wide


def window_tokens(model):
    stats = model.cache.stats()
    return (stats.window_used_bytes + stats.window_cached_bytes) // stats.window_bytes_per_token


@pytest.mark.parametrize("page_size", [5, 16, 64])
def test_a_window_pool_serves_a_far_longer_sequence(page_size):
    model = Model(GEMMA, max_tokens=8192, window_tokens=700, page_size=page_size)
    model.add(0)
    for seed in range(20):
        model.step({0: text(190, seed)}, check=seed % 6 == 0)
        assert window_tokens(model) <= 40 + 320 + 3 * page_size
    assert model.cache.stats().used_pages == -(-3800 // page_size)
    with pytest.raises(kvffi.CacheFullError, match="window_tokens"):
        model.add(1), model.step({1: text(280), 0: text(200)})
    model.step({0: [1]})


def test_with_only_window_layers_max_tokens_does_not_bound_the_length():
    model = Model([Layer(window=40), Layer(chunk=64)], max_tokens=1024)
    model.add(0)
    for seed in range(12):
        model.step({0: text(250, seed)}, check=seed == 11)
    model.cache.publish(0, model.texts[0])
    assert model.prefill(1, [*model.texts[0], 1]) == 2992
    assert model.cache.stats().total_pages == 64


@pytest.mark.parametrize("options", [{}, {"kv_dtype": "q8"}, {"page_size": 5}], ids=str)
@pytest.mark.parametrize("layers", [GEMMA, MIXED], ids=["windows", "mixed"])
def test_pops_and_forks_go_back_as_far_as_the_error_says(layers, options):
    model = Model(layers, **options)
    model.prefill(0, text(1000), check=False)
    before = model.cache.stats()
    with pytest.raises(ValueError, match="tokens at most") as error:
        model.cache.pop(0, 600)
    most = int(re.search(r"go back (\d+)", str(error.value))[1])
    assert 256 <= most < 400
    with pytest.raises(ValueError, match=f"to a length of {1000 - most}"):
        model.cache.fork_sequence(0, 1, position=999 - most)
    assert model.cache.stats() == before
    model.fork(0, 1, 1000 - most), model.fork(0, 2, 0), model.pop(0, most)
    model.step({0: [1], 1: text(30), 2: text(3)})
    model.pop(0, model.cache.length(0))
    model.step({0: text(50)})
    model.cache.clear()
    assert window_tokens(model) == 0


def test_rejected_drafts_over_a_long_answer(rng):
    model = Model(MIXED)
    model.prefill(0, text(300))
    for _ in range(60):
        model.step({0: text(8)}, check=False)
        model.pop(0, rng.integers(8))
        model.step({0: [4, 5, 6]}, tree=[-1, 0, 0], check=False)
        model.cache.commit([0], [2])
        model.texts[0] += [4, 6]
    model.step({0: [1]})


def test_an_undone_step_frees_nothing():
    model = Model(GEMMA)
    model.prefill(0, text(100))
    with pytest.raises(ZeroDivisionError), model.cache.forward([0], [900], bidirectional=[(0, 9)]):
        _ = 1 / 0
    model.pop(0, 90)
    model.step({0: text(120)})


def test_layer_windows_still_keeps_everything():
    cache = make_cache(layer_windows=[8, None], layers=[Layer(), Layer(softcap=5.0)])
    cache.add_sequence(0)
    cache.write(0, *np.ones((2, 2, 900, 2, 32), np.float16))
    cache.pop(0, 890)
    assert cache.stats().window_bytes_per_token == 0


def test_reading_and_writing_unlike_layers():
    model, other = Model(MIXED), Model(MIXED, window_tokens=700)
    model.prefill(0, text(200))
    k, v = model.cache.read(0)
    assert [x.shape for x in v] == [(200, 1, 32), (200, 2, 20), (200, 2, 32)]
    other.add(0), other.cache.write(0, k, v)
    other.texts[0] = text(200)
    other.step({0: [1]})
    other.cache.write(
        0, *([np.tile(np.from_dlpack(x), (4, 1, 1)) for x in side] for side in (k, v))
    )
    with pytest.raises(ValueError, match="layer 0 has freed its tokens before 640"):
        other.cache.read(0)
    np.testing.assert_array_equal(wide(other.cache.read(0, start=801)[1][2]), wide(v[2]))
    np.testing.assert_array_equal(wide(other.cache.read(0, end=200, layer=1)[0]), wide(k[1]))
    with pytest.raises(ValueError, match="v of layer 1"):
        other.cache.write(0, k, k)
    with pytest.raises(ValueError, match="a tensor for each"):
        other.cache.write(0, *np.ones((2, 3, 1, 1, 32), np.float16))


def test_a_sliding_window_needs_the_first_tokens():
    model = Model(GEMMA)
    model.prefill(0, text(100)), model.prefill(1, text(500))
    with pytest.raises(ValueError, match="while the sequence is short"):
        model.cache.enable_window(1, 64)
    model.cache.enable_window(0, 30, sinks=4)
    model.step({0: text(500)})
    assert np.isfinite(wide(model.cache.read(0)[0])).all() and model.cache.length(0) == 30


@pytest.mark.parametrize("anchor", ["mean", "important"])
def test_retrieval_applies_to_the_full_layers(anchor, tmp_path):
    retrieval = kvffi.Retrieval(
        budget=192, dense_layers=0, anchor=anchor, measure=True, layer_step=4
    )
    model = Model([*MIXED, Layer(num_qo_heads=6)], retrieval=retrieval)
    model.prefill(0, text(600))
    view = model._view(0, {0: [1]})
    with model.cache.forward([0], [1]):
        outputs = [model.cache.attention(i, *model.rows(i, [1], np.array([600]))) for i in range(4)]
    for index, output in enumerate(outputs):
        pages = np.from_dlpack(model.cache.chosen_pages(0, index))
        assert pages.shape == (output.shape[1], 12 if index % 2 else 38)
        for head, chosen in enumerate(pages):
            want, _ = model.expected(index, *view[:2], np.isin(np.arange(601) // 16, chosen)[None])
            model.check(wide(output)[:, head], want[:, head])
    assert model.cache.attention_share(0).shape == (4, 6)
    model.cache.save(0, tmp_path / "file"), model.cache.load(1, tmp_path / "file")
    if anchor == "important":
        np.testing.assert_array_equal(*(wide(model.cache.importance(seq)) for seq in (0, 1)))
