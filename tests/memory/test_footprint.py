"""Memory follows use, up and down."""

import re
from pathlib import Path

import numpy as np
import pytest

import kvffi
from reference import fill, make_cache, stored

LARGE = {"num_layers": 16, "num_qo_heads": 4, "num_kv_heads": 4, "head_dim": 64}


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@pytest.mark.parametrize("kv_dtype", ["q8", "q4"])
def test_a_quantized_cache_reserves_its_pool_and_little_more(kv_dtype):
    tokens, rows = 1 << 20, np.ones((3, 8192, 4, 64), np.float16)
    before = memory("VmSize")
    cache = make_cache(**LARGE, max_tokens=tokens, kv_dtype=kv_dtype)
    cache.add_sequence(0)
    with cache.forward([0], [8192]):
        for layer in range(16):
            cache.append(layer, *rows[1:])
        assert memory("VmSize") - before < 1.05 * tokens * cache.stats().bytes_per_token


@pytest.mark.parametrize("options", [{}, {"kv_dtype": "q8"}, {"page_size": 7}])
def test_clear_gives_memory_back_and_spares_what_a_key_holds(rng, options):
    cache, manager = make_cache(**LARGE, max_tokens=1 << 16, **options), kvffi.KvCacheManager()
    rows = np.ones((2, 16, 2048, 4, 64), np.float16)
    for seq in range(10):
        fill(rng, cache, seq, 100 if seq == 5 else 1)
        if seq != 5:
            cache.write(seq, *rows)
            cache.publish(seq, [seq] * 2048)
    manager.bind_sequence(kvffi.RequestKey(1), cache, 5)
    held, full = stored(cache, 5), memory("VmRSS")
    cache.clear()
    assert full - memory("VmRSS") > 0.9 * 9 * 2048 * cache.stats().bytes_per_token
    manager.fork_sequence(kvffi.RequestKey(1), 0)
    np.testing.assert_array_equal(stored(cache, 0), held)


def test_weighing_a_step_takes_no_memory_beyond_the_importance():
    tokens, retrieval = 1 << 15, kvffi.Retrieval(anchor="important", dense_layers=0)
    shape = {"num_layers": 8, "num_qo_heads": 32, "num_kv_heads": 1, "head_dim": 16}
    cache = make_cache(**shape, max_tokens=tokens + 16, retrieval=retrieval)
    cache.add_sequence(0)
    cache.write(0, *np.ones((2, 8, tokens, 1, 16), np.float16))
    before, q = memory("VmRSS"), np.ones((2, 32, 16), np.float16)
    with cache.forward([0], [2]):
        for layer in range(8):
            cache.attention(layer, q, q[:, :1], q[:, :1])
    assert memory("VmRSS") - before < 1.5 * (tokens * 8 * 32 * 4)
