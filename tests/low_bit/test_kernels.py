"""Attention over r4, r3 and r2, against float64 over the stored codes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kvffi
from kvffi import Layer
from layered import eager, in_reach
from low_bit import rotated
from reference import (
    attention,
    attention_weights,
    fill,
    make_cache,
    normal,
    random_kv,
    relative_error,
    rotate,
    stored,
    wide,
)

# Of rounding queries and weights to bytes. Storing in r4 costs ten times as much.
ROUNDING = 0.015


def cache_for(kv_dtype="r4", **options):
    sizes = {"num_layers": 1, "head_dim": 64, "dtype": "float32", "max_tokens": 4096}
    return make_cache(kv_dtype=kv_dtype, **sizes | options)


def step(rng, cache, seq, count):
    """The queries and the output of a step, and the keys and values that it saw."""
    config = cache.config
    q = normal(rng, (count, config["num_qo_heads"], config["head_dim"]), config["dtype"])
    with cache.forward([seq], [count]):
        out = wide(cache.attention(0, q, *random_kv(rng, cache, count)[:, 0]))
        return q, out, stored(cache, seq)[:, 0]


@pytest.mark.parametrize(
    ("dim", "heads"), [(16, 2), (64, 6), (80, 4), (96, 14), (128, 8), (256, 2)]
)
@pytest.mark.parametrize("kv_dtype", [("r4", "r3"), ("r3", "r2"), ("r2", "r4")], ids=",".join)
def test_against_the_codes(isa, rng, kv_dtype, dim, heads):
    cache = cache_for(kv_dtype, head_dim=dim, num_qo_heads=heads)
    kv = random_kv(rng, cache, 740)
    kv[0, ..., 3] += 50
    kv[:, :, 128:256, :, 5] *= 8  # so that the gains change from record to record
    cache.add_sequence(0)
    cache.write(0, *kv)
    decoded = [
        np.concatenate(
            [
                np.stack([rotated.decode(own, int(name[1]), dim, side) for own in record], 1)
                for record in rotated.records_of(cache, 0, side)
            ]
        )
        for side, name in zip("kv", kv_dtype, strict=True)
    ]
    for count in (1, 3, 150):
        q, out, seen = step(rng, cache, 0, count)
        seen[:, 16:704] = np.stack(decoded)[:, 16:]
        assert relative_error(out, attention(q, *seen)) < ROUNDING


@pytest.mark.parametrize(
    "layer",
    [Layer(window=150), Layer(chunk=200), Layer(softcap=1.5, sink_logits=[4.0, 0, -1, 2]),
     Layer(alibi_slopes=[0.02, 0.01, 0.001, 0], window=300)],
    ids=["window", "chunk", "softcap and sinks", "alibi"],
)  # fmt: skip
def test_layer_rules(isa, rng, layer):
    cache = cache_for(layers=[layer])
    fill(rng, cache, 0, 370)
    for count in (1, 9, 70):
        q, out, seen = step(rng, cache, 0, count)
        keys = np.arange(seen.shape[1])
        distances = keys - keys[-count:, None]
        mask = (distances <= 0) & in_reach(layer, keys[-count:], keys)
        assert relative_error(out, eager(layer, q, *seen, mask, distances)[0]) < ROUNDING


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_keys_and_values_of_other_sizes(isa, rng, dtype):
    cache = cache_for(dtype=dtype, head_dim=192, layers=[Layer(v_head_dim=128)])
    k, v, q = (normal(rng, (301, *shape), dtype) for shape in [(2, 192), (2, 128), (4, 192)])
    cache.add_sequence(0)
    cache.write(0, k[None, :-1], v[None, :-1])
    with cache.forward([0], [1]):
        out = cache.attention(0, q[-1:], k[-1:], v[-1:])
        want = attention(q[-1:], *(wide(x)[0] for x in cache.read(0)))
    assert relative_error(out, want) < ROUNDING


def test_inline_rope_under_a_sliding_window(isa, rng):
    cache = cache_for(rope=kvffi.Rope(inline=True))
    fill(rng, cache, 0, 100)
    cache.enable_window(0, 230, sinks=21)
    for count in (200, 1, 55, 1):
        q, out, (k, v) = step(rng, cache, 0, count)
        positions = np.arange(len(k))
        want = attention(rotate(q, positions[-count:]), rotate(k, positions), v)
        assert relative_error(out, want) < 1e-4


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("bad", [1e30, np.inf, np.nan])
def test_a_bad_token_reaches_only_the_queries_that_see_it(isa, rng, side, bad):
    for window, sees_it in [(130, False), (170, True)]:
        cache = cache_for(layer_windows=[window])
        kv = random_kv(rng, cache, 230)
        kv[side, :, 70, :, 5] = bad
        cache.add_sequence(0)
        cache.write(0, *kv)
        q, out, seen = step(rng, cache, 0, 1)
        if not sees_it:
            assert relative_error(out, attention(q, *seen[:, -window:])) < ROUNDING
        else:
            assert np.isnan(out).all() if not np.isfinite(bad) else np.isfinite(out).all()


def test_sequences_with_one_prefix_each_read_their_own_tail():
    def outputs(batches):
        cache, own = cache_for("r2"), np.random.default_rng(1)
        fill(own, cache, 0, 645)
        cache.publish(0, range(645))
        assert cache.add_sequence(1, tokens=range(645)) == 640
        q, kv, found = normal(own, (2, 4, 64), "float32"), random_kv(own, cache, 2)[:, 0], []
        for batch in batches:
            with cache.forward(batch, [1] * len(batch)):
                found.append(wide(cache.attention(0, q[batch], *kv[:, batch])))
        return np.concatenate(found)

    assert_allclose(outputs([[0, 1]]), outputs([[0], [1]]), atol=1e-5)


def test_a_record_that_is_read_after_its_turn_in_a_long_step(rng):
    cache = cache_for(num_layers=12, head_dim=256, num_qo_heads=2, max_tokens=2048 * 4)
    q, kv = normal(rng, (2000, 2, 256), "float32"), normal(rng, (2, 2000, 2, 256), "float32")
    cache.add_sequence(0)
    with cache.forward([0], [2000]):
        for layer in range(12):
            cache.append(layer, *kv)
        out = wide(cache.cross_attention(10, q, include_step=True)[0])
        k, v = (wide(x) for x in cache.read(0, layer=10))
    assert not np.array_equal(k[64:128], kv[0, 64:128])
    assert relative_error(out[70:200], attention(q[70:200], k[:200], v[:200])) < ROUNDING


@pytest.mark.parametrize("anchor", ["mean", "quest", "important"])
def test_retrieval_finds_the_page_of_a_key(rng, anchor):
    cache = cache_for(retrieval=kvffi.Retrieval(budget=512, dense_layers=0, anchor=anchor))
    kv, q = random_kv(rng, cache, 2001), np.tile(normal(rng, (1, 1, 64), "float32"), (1, 4, 1))
    kv[0, 0, 900] = 3 * q[0, 0]
    cache.add_sequence(0)
    cache.write(0, *kv[:, :, :1998])
    for rows in np.s_[1998:2000, 2000:]:
        new = kv[:, 0, rows]
        with cache.forward([0], [new.shape[1]]):
            out = cache.attention(0, np.tile(q, (new.shape[1], 1, 1)), *new)
    assert relative_error(out, attention(q, *stored(cache, 0)[:, 0])) < ROUNDING


def test_importance_is_the_attention_that_was_paid(isa, rng):
    cache = cache_for(retrieval=kvffi.Retrieval(dense_layers=0, anchor="important"))
    fill(rng, cache, 0, 300)
    q, _, (k, _) = step(rng, cache, 0, 10)
    found = wide(cache.importance(0))[0]
    assert relative_error(found, attention_weights(q, k)[0].sum(0).T) < ROUNDING
    assert_array_equal(found.sum(0).round(3), 10)
