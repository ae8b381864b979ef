import json

import numpy as np
import pytest
import tvm_ffi

import kvffi
from reference import (
    assert_close,
    attention,
    attention_weights,
    check_step,
    config_of,
    fill,
    make_cache,
    normal,
    random_kv,
    stored,
    wide,
)

ANCHORS = ["mean", "max", "quest", "stride", "important"]
SELECTIONS = {"layer": 1, "kv_head": 2, "query_head": 6}  # how many of the 6 heads choose


def sparse_cache(rng, page_size=16, kv_dtype=None, layers=1, dtype="float32", **settings):
    """Its pages are shuffled, and held NaN. A token reads 1 first page, 5 picks and 2 latest."""
    sizes = {"budget": 8 * page_size, "first": page_size, "latest": page_size + 1}
    cache = make_cache(
        num_layers=layers,
        num_qo_heads=6,
        head_dim=40,
        page_size=page_size,
        max_tokens=80 * page_size,
        dtype=dtype,
        kv_dtype=kv_dtype,
        retrieval=kvffi.Retrieval(**{**sizes, "dense_layers": 0, **settings}),
    )
    for seq in range(80):
        cache.add_sequence(seq)
        cache.write(seq, *np.full_like(random_kv(rng, cache, page_size), np.nan))
    for seq in rng.permutation(80):
        cache.remove_sequence(seq)
    return cache


def chosen(cache, seq=0, layer=0):
    return np.from_dlpack(cache.chosen_pages(seq, layer))


def decode(rng, cache, seq=0, factor=1):
    """Checks a token's attention over the pages reported; returns its queries and all keys."""
    c = config_of(cache)
    q, new = normal(rng, (c.num_layers, 1, 6, 40), c.dtype), random_kv(rng, cache, 1)
    with cache.forward([seq], [1]):
        outputs = [cache.attention(i, q[i], *new[:, i]) for i in range(c.num_layers)]
        k, v = stored(cache, seq)
    for layer, out in enumerate(outputs):
        pages = chosen(cache, seq, layer)
        assert (np.diff(pages) > 0).all()
        mask = np.array([np.isin(np.arange(k.shape[1]) // c.page_size, row) for row in pages])
        assert_close(out, attention(q[layer], k[layer], v[layer], mask[None]), c.dtype, factor)
    return wide(q[:, 0]), k


def best_pages(q, k, anchor="mean", units=2, importance=None):
    """What each query head should read, from the definitions, for pages of 16."""
    full = (len(k) - 1) // 16
    pages = np.repeat(k[: full * 16], 3, axis=1).reshape(full, 16, 6, 40)
    if anchor == "important":
        weights = importance[: full * 16].reshape(full, 16, 2, 3).sum(-1).repeat(3, axis=-1)
        top = np.argsort(weights, axis=1, kind="stable")[:, -4:]
        pages = np.take_along_axis(pages, top[..., None], axis=1)
    products = (pages[:, ::4] if anchor == "stride" else pages) * q
    summary = {"quest": products.max(1), "max": pages.max(1) * q}.get(anchor, products.mean(1))
    votes = np.exp(summary.sum(-1) * 40**-0.5 * (4 if anchor == "mean" else 1))
    votes = (votes / votes.sum(0)).reshape(full, units, -1).sum(-1)
    picks = np.sort(1 + np.argsort(votes[1:-1], axis=0)[-5:], axis=0).T
    return np.repeat([[0, *row, full - 1, full] for row in picks], 6 // units, axis=0)


def check_choice(rng, cache, seq=0):
    q, k = decode(rng, cache, seq)
    np.testing.assert_array_equal(chosen(cache, seq), best_pages(q[0], k[0]))


@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("anchor", ANCHORS)
def test_the_best_pages_are_read_and_no_others(isa, rng, anchor, selection):
    """Grouped heads with Quest, and one choice for a layer on shuffled pages, included."""
    cache = sparse_cache(rng, anchor=anchor, selection=selection, accumulate=False)
    fill(rng, cache, 0, 40 * 16 - 2)
    for _ in range(3):  # to the end of a page, and past it
        importance = normal(rng, (1, cache.length(0), 6), "float32")
        cache.set_importance(0, importance)
        q, k = decode(rng, cache)
        want = best_pages(q[0], k[0], anchor, SELECTIONS[selection], importance[0])
        np.testing.assert_array_equal(chosen(cache), want)


@pytest.mark.parametrize(
    ("kv_dtype", "dtype", "page_size"),
    [("q8", "float16", 32), ("q4", "float16", 16), (None, "bfloat16", 5), (None, "float16", 24)],
)
def test_every_storage_type(isa, rng, kv_dtype, dtype, page_size):
    cache = sparse_cache(rng, page_size, kv_dtype, dtype=dtype)
    fill(rng, cache, 0, 30 * page_size + 3)
    decode(rng, cache, factor=3)
    assert chosen(cache).shape == (6, 8)


def test_a_budget_that_covers_the_context_is_dense(rng):
    cache = sparse_cache(rng, budget=200)
    check_step(rng, cache, {0: fill(rng, cache, 0, 199), 1: fill(rng, cache, 1, 500)}, [1, 2])
    np.testing.assert_array_equal(chosen(cache), [range(13)] * 6)


def test_anchors_stay_right_through_every_change(rng, tmp_path):
    cache = sparse_cache(rng)
    cache.model_id = "named, so that what it loads is reused"
    fill(rng, cache, 0, 300)
    check_choice(rng, cache)
    cache.pop(0, 150)
    fill(rng, cache, 0, 130)
    check_choice(rng, cache)
    cache.fork_sequence(0, 1, position=100)
    with cache.forward([1], [200], tree=[-1, *(i // 2 * 2 for i in range(199))]):
        cache.append(0, *random_kv(rng, cache, 200)[:, 0])
    cache.commit([1], [199])
    check_choice(rng, cache, 1)
    cache.save(1, tmp_path / "a", tokens=range(200))
    cache.clear()
    cache.load(2, tmp_path / "a")
    assert cache.add_sequence(3, tokens=range(200)) == 192
    for seq in (2, 3):
        check_choice(rng, cache, seq)


def test_a_reused_choice_never_loses_or_repeats_the_newest_pages(rng):
    cache = sparse_cache(rng, token_step=40)
    fill(rng, cache, 0, 318)
    check_choice(rng, cache)
    first = chosen(cache)
    for length in range(320, 359):
        decode(rng, cache)
        for now, then in zip(chosen(cache), first, strict=True):
            assert set(range(18, -(-length // 16))) <= set(now) <= {*then, *range(20, 23)}
    check_choice(rng, cache)


def test_layers_share_a_choice_and_the_last_may_stand_alone(rng):
    cache = sparse_cache(rng, layers=5, dense_layers=1, layer_step=3)
    fill(rng, cache, 0, 500)
    q, k = decode(rng, cache)
    assert chosen(cache, layer=0).shape == (6, 32)
    for layer, leader in [(1, 1), (2, 1), (3, 1), (4, 4)]:
        np.testing.assert_array_equal(chosen(cache, layer=layer), best_pages(q[leader], k[leader]))


def test_importance_accumulates_from_steps_that_are_kept(isa, rng):
    cache = sparse_cache(rng, anchor="important")
    q, (k, v) = normal(rng, (300, 6, 40), "float32"), random_kv(rng, cache, 300)[:, 0]
    cache.add_sequence(0)
    with cache.forward([0], [300]):
        out = q.copy()
        cache.attention(0, out, k, v, out=out)
    with pytest.raises(InterruptedError), cache.forward([0], [1]):
        cache.attention(0, q[:1], k[:1], v[:1])
        raise InterruptedError
    want = attention_weights(q, k)[0][-128:].sum(0).T
    assert_close(cache.importance(0), want[None], "float32")
    decode(rng, cache)
    assert_close(wide(cache.importance(0)).sum(1), np.full((1, 6), 129), "float32")


def test_anchors_follow_the_importance_through_pops_and_forks(rng):
    cache = sparse_cache(rng, anchor="important")
    fill(rng, cache, 0, 30 * 16)
    cache.set_importance(0, rng.uniform(0, 0.01, (1, 30 * 16, 6)).astype("float32"))
    cache.fork_sequence(0, 1)
    for step in range(60):
        seq = step % 2
        if step % 17 == 16:
            cache.pop(seq, 60)
            check_step(rng, cache, {seq: stored(cache, seq)}, [55])
        importance = wide(cache.importance(seq))[0]
        q, k = decode(rng, cache, seq)
        want = best_pages(q[0], k[0], "important", importance=importance)
        np.testing.assert_array_equal(chosen(cache, seq), want)


def test_the_share_of_attention_that_the_pages_held(rng):
    cache = sparse_cache(rng, layers=2, dense_layers=1, measure=True)
    fill(rng, cache, 0, 500)
    q, k = decode(rng, cache)
    weights = attention_weights(q[1:], k[1])[0][0]
    held = [
        w[np.isin(np.arange(501) // 16, p)].sum()
        for w, p in zip(weights, chosen(cache, 0, 1), strict=True)
    ]
    assert_close(cache.attention_share(0), np.array([np.ones(6), held]), "float32")


@pytest.mark.parametrize("logit", [24, 96, 10_000])
def test_one_matching_key_is_found_anywhere_in_128k_tokens(rng, logit):
    """With the default settings; the key matches one query head of four."""
    cache = make_cache(
        num_layers=3, num_kv_heads=1, head_dim=64, max_tokens=2**18, retrieval=kvffi.Retrieval()
    )
    haystack = np.broadcast_to(normal(rng, (2, 1, 2**17, 1, 64)), (2, 3, 2**17, 1, 64))
    cache.add_sequence(0)
    cache.write(0, *haystack)
    for place in (2**17 - 200, 99_999, 65_536, 17):
        q, needle = normal(rng, (1, 4, 64)), random_kv(rng, cache, 1)
        needle[0] = q[0, place % 4] * (logit * 8 / np.sum(wide(q[0, place % 4]) ** 2))
        cache.pop(0, cache.length(0) - place)
        cache.write(0, *needle)
        cache.write(0, *haystack[:, :, place + 1 :])
        with cache.forward([0], [1]):
            out = wide(cache.attention(2, q, *haystack[:, 2, :1]))
        assert_close(out[0, place % 4], wide(needle[1, 2, 0, 0]))
        assert chosen(cache, layer=2).shape == (4, 128)


def test_anchors_add_little():
    plain, sparse = (make_cache(num_layers=32, retrieval=r) for r in (None, kvffi.Retrieval()))
    assert 1 < sparse.stats().bytes_per_token / plain.stats().bytes_per_token <= 1.07


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retrieval": kvffi.Retrieval(budget=159)}, "always read, hold 160"),
        ({"retrieval": kvffi.Retrieval(anchor="median")}, "mean, max, quest"),
        ({"retrieval": kvffi.Retrieval(token_step=0)}, "token_step"),
        ({"retrieval": kvffi.Retrieval(), "rope": kvffi.Rope(inline=True)}, "inline"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        make_cache(**options)


def test_the_latest_tokens_are_read_when_the_last_page_has_just_begun(rng):
    cache = sparse_cache(rng, budget=64, latest=32)
    fill(rng, cache, 0, 320)
    decode(rng, cache)
    np.testing.assert_array_equal(chosen(cache), [[0, 18, 19, 20]] * 6)


def test_an_undone_step_leaves_the_last_choice(rng):
    cache = sparse_cache(rng, measure=True)
    fill(rng, cache, 0, 400)
    decode(rng, cache)
    pages, shares = chosen(cache), wide(cache.attention_share(0))
    with pytest.raises(InterruptedError), cache.forward([0], [1]):
        cache.attention(0, normal(rng, (1, 6, 40), "float32"), *random_kv(rng, cache, 1)[:, 0])
        raise InterruptedError
    np.testing.assert_array_equal(chosen(cache), pages)
    np.testing.assert_array_equal(wide(cache.attention_share(0)), shares)


@pytest.mark.parametrize("given", [{}, {"anchor": "stride"}, {"anchor": "important"}])
def test_a_host_that_gives_json_gets_pythons_defaults(given):
    sizes = {
        "num_layers": 4,
        "num_qo_heads": 4,
        "num_kv_heads": 2,
        "head_dim": 32,
        "max_tokens": 4096,
    }
    text = json.dumps(sizes | {"retrieval": given, "rope": {}})
    caches = [
        tvm_ffi.get_global_func("kvffi.cache.create")(text),
        kvffi.PagedKVCache(**sizes, retrieval=kvffi.Retrieval(**given), rope=kvffi.Rope()),
    ]
    outputs = []
    for cache in caches:
        fill(rng := np.random.default_rng(0), cache, 0, 3000)
        for _ in range(2):
            with cache.forward([0], [1]):
                for layer in range(4):
                    rows = (normal(rng, (1, heads, 32)) for heads in (4, 2, 2))
                    outputs.append(np.from_dlpack(cache.attention(layer, *rows)))
    np.testing.assert_array_equal(outputs[:8], outputs[8:])
