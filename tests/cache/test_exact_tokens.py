"""A reused token is the token that the model would compute, however it comes back."""

import numpy as np
import pytest
from safetensors import safe_open

import kvffi
from drop_in.test_compiled_rope import arguments as rope_arguments
from reference import fill, make_cache, normal
from tvm_cache import Host, random_qkv

PROMPT, EXACT = range(161), 96


def step(rng, cache, count, layers=(0, 1), tree=None):
    q, kv = normal(rng, (count, 4, 32)), normal(rng, (2, count, 2, 32))
    with cache.forward([0], [count], tree=tree):
        for layer in layers:
            cache.attention(layer, q, *kv)


def started(rng, **options):
    cache = make_cache(**{"model_id": "m"} | options)
    cache.add_sequence(0)
    step(rng, cache, EXACT)
    return cache


def with_old_weights(rng):
    cache = started(rng, model_id="old")
    cache.model_id = "m"
    return cache, 0


def with_retrieval(rng):
    cache = started(rng, retrieval=kvffi.Retrieval(budget=64, latest=16, dense_layers=0))
    step(rng, cache, 1)
    return cache, EXACT


def with_a_layer_left_out(rng):
    cache = started(rng)
    step(rng, cache, 1, layers=[0])
    return cache, EXACT


@pytest.fixture(params=[with_old_weights, with_retrieval, with_a_layer_left_out])
def spoiled(request, rng):
    """A cache whose sequence 0 has 160 tokens, and how many of those are exact."""
    cache, exact = request.param(rng)
    step(rng, cache, 160 - cache.length(0))
    return cache, exact


def offered(cache, seq):
    cache.publish(seq, PROMPT)
    return cache.add_sequence(99, tokens=PROMPT)


def test_from_the_cache_through_a_fork(spoiled):
    cache, exact = spoiled
    cache.fork_sequence(0, 1)
    assert offered(cache, 1) == exact


def test_from_a_store(spoiled, tmp_path):
    cache, exact = spoiled
    kvffi.PrefixStore(cache, tmp_path).publish(0, PROMPT)
    reader = kvffi.PrefixStore(make_cache(model_id="m"), tmp_path)
    assert reader.add_sequence(0, tokens=PROMPT) == exact


def test_from_a_snapshot(spoiled, tmp_path):
    (cache, exact), other = spoiled, make_cache(model_id="m")
    cache.save(0, tmp_path / "file", tokens=PROMPT, durable=False)
    other.load(0, tmp_path / "file")
    assert other.length(0) == 160
    assert other.add_sequence(1, tokens=PROMPT) == offered(other, 0) == exact


def test_after_a_hand_off(spoiled, tmp_path):
    (cache, exact), other, key = spoiled, make_cache(model_id="m"), kvffi.RequestKey(1)
    transfer = kvffi.Transfer(tmp_path, manager=kvffi.KvCacheManager())
    with transfer.send(key, cache, 0, length=160):
        pass
    transfer.pull(key, cache=other)
    transfer.manager.fork_sequence(key, 0)
    assert offered(other, 0) == exact


def test_popping_the_inexact_tokens_ends_it(spoiled, rng, tmp_path):
    cache, exact = spoiled
    cache.pop(0, 160 - exact)
    step(rng, cache, 160 - exact)
    assert offered(cache, 0) == 160
    cache.save(0, tmp_path / "file", durable=False)
    with safe_open(tmp_path / "file", "np") as file:
        assert "exact_length" not in file.metadata()


def test_a_layer_that_shares_anothers_keys_is_not_left_out(rng):
    cache = make_cache()
    cache.add_sequence(0)
    q, kv = normal(rng, (160, 4, 32)), normal(rng, (2, 160, 2, 32))
    with cache.forward([0], [160]):
        cache.attention(0, q, *kv)
        cache.cross_attention(0, q, include_step=True)
    assert offered(cache, 0) == 160


def test_a_layer_that_is_left_out_from_the_start(rng):
    cache = make_cache()
    cache.add_sequence(0)
    step(rng, cache, 160, layers=[0])
    assert offered(cache, 0) == 0


@pytest.mark.parametrize(
    ("computed", "asked", "reused"), [(32, 32, 16), (32, 33, 0), (33, 32, 0), (33, 33, 0)]
)
def test_longropes_two_kinds_of_keys_never_mix(rng, tmp_path, computed, asked, reused):
    """Past 32 tokens, this model takes its long factors."""
    host = Host(rope_arguments("longrope", "float32", 1), ours=True)
    host.cache.model_id = "phi"
    prefixes = kvffi.PrefixStore(host.cache, tmp_path)
    host.add_sequence(0)
    host.step([0], [computed], random_qkv(rng, host, computed))
    prefixes.publish(0, range(computed))
    assert host.cache.add_sequence(1, tokens=range(asked)) == reused
    assert prefixes.add_sequence(2, tokens=range(asked)) == reused


def test_a_store_publishes_before_an_open_tree_as_the_cache_does(rng, tmp_path):
    cache = started(rng)
    step(rng, cache, 40, tree=np.arange(-1, 39))
    kvffi.PrefixStore(cache, tmp_path).publish(0, PROMPT)
    reader = kvffi.PrefixStore(make_cache(model_id="m"), tmp_path)
    assert reader.add_sequence(0, tokens=PROMPT) == cache.add_sequence(1, tokens=PROMPT) == EXACT


def test_popping_from_a_full_window_warns_once(rng, caplog):
    cache = make_cache()
    cache.add_sequence(0)
    cache.enable_window(0, 32)
    fill(rng, cache, 0, 40)
    step(rng, cache, 4, tree=[-1, 0, 1, 2])
    cache.commit([0], [-1])
    assert (cache.length(0), caplog.messages) == (32, [])
    for _ in range(2):
        cache.pop(0, 4)
    (message,) = caplog.messages
    assert "tree" in message and "commit" in message and cache.length(0) == 24
