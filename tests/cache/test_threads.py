import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvffi
from kvffi import _ffi
from reference import check_step, fill, make_cache, random_kv, stored

pytestmark = pytest.mark.threads


@pytest.mark.parametrize(("page_size", "kv_dtype"), [(16, None), (4, None), (16, "q8")])
def test_many_threads_share_one_cache(tmp_path, page_size, kv_dtype):
    cache = make_cache(page_size=page_size, kv_dtype=kv_dtype, max_tokens=2048)
    fill(np.random.default_rng(0), cache, -1, 150)
    cache.publish(-1, range(150))

    def work(number):
        rng, (seq, copy) = np.random.default_rng(number), (2 * number, 2 * number + 1)
        for _ in range(12):
            if rng.integers(2):
                cache.fork_sequence(-1, seq, position=rng.integers(150))
            else:
                cache.add_sequence(seq, tokens=range(rng.integers(150)))
            fill(rng, cache, seq, 3)
            for length in (40, 1):
                check_step(rng, cache, {seq: stored(cache, seq)}, [length], factor=4)
            cache.save(seq, tmp_path / str(seq), durable=False)
            cache.load(copy, tmp_path / str(seq))
            np.testing.assert_array_equal(stored(cache, seq), stored(cache, copy))
            cache.save(-1, tmp_path / "shared", durable=False)
            with pytest.raises(kvffi.CacheFullError), cache.forward([seq], [5000]):
                pass
            cache.pop(seq, 20)
            assert cache.stats().used_pages > 0
            cache.remove_sequence(seq)
            cache.remove_sequence(copy)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    cache.remove_sequence(-1)
    assert cache.stats().used_pages == 0


def test_only_calls_that_need_the_open_step_wait_for_it(rng):
    cache = make_cache()
    for seq in (0, 1):
        fill(rng, cache, seq, 5)

    def step():
        with cache.forward([1], [1]):
            pass

    with ThreadPoolExecutor(3) as pool:
        with cache.forward([0], [2]):
            waiting = [pool.submit(step), pool.submit(cache.pop, 0, 7)]
            pool.submit(cache.fork_sequence, 1, 2).result(timeout=60)
            assert not any(call.done() for call in waiting)
        for call in waiting:
            call.result(timeout=60)
    assert [cache.length(seq) for seq in range(3)] == [0, 6, 5]


def test_a_step_whose_thread_has_ended_is_undone(rng):
    cache = make_cache()
    history = {0: fill(rng, cache, 0, 5)}
    thread = threading.Thread(
        target=_ffi.get("kvffi.cache.begin_forward"), args=(cache, [0], [9], None)
    )
    thread.start()
    thread.join()
    check_step(rng, cache, history, [1])


@contextlib.contextmanager
def running_layer(cache, ticket=0):
    """Another thread is in a long layer of sequence 0. Yields its output.

    Any thread may run or end a step whose ticket is 0.
    """
    tokens = 1500
    q, kv = np.ones((tokens, 8, 64), np.float16), np.ones((tokens, 2, 64), np.float16)
    out = np.zeros_like(q)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(
            _ffi.get("kvffi._step.begin"), cache, [0], [tokens], None, ticket, None
        ).result()
        call = pool.submit(cache.attention, 0, q, kv, kv, out=out)
        while not out[:: tokens // 8, 0, 0].any() and not call.done():
            time.sleep(0.0001)
        yield out
        call.result(timeout=60)


def long_cache(**settings):
    cache = kvffi.PagedKVCache(
        num_layers=1, num_qo_heads=8, num_kv_heads=2, head_dim=64, max_tokens=4096, **settings
    )
    cache.add_sequence(0)
    return cache


def test_other_sequences_do_not_wait_for_a_running_layer():
    for _ in range(50):  # the layer may end first, if this thread is delayed
        cache = long_cache()
        with running_layer(cache) as out:
            cache.add_sequence(1)
            cache.fork_sequence(1, 2)
            if not out[:, :, 0].all():
                return
    pytest.fail("each call returned only once the layer had written all its output")


@pytest.mark.parametrize("kv_dtype", [None, "q8"])
@pytest.mark.parametrize("call", ["end", "abort", "read", "attend", "fork"])
def test_what_needs_the_step_waits_for_its_running_layer(call, kv_dtype):
    cache = long_cache(kv_dtype=kv_dtype)
    ticket = 7 if call == "abort" else 0
    with running_layer(cache, ticket) as out:
        if call == "read":
            assert np.allclose(np.from_dlpack(cache.read(0)[1]), 1, atol=0.01)
        elif call == "attend":
            cache.cross_attention(0, np.ones(out.shape, np.float16), include_step=True)
        elif call == "fork":
            if (child := os.fork()) == 0:
                os._exit(int(not (out[:, :, 0].all() and cache.length(0) == 0)))
            assert os.waitpid(child, 0)[1] == 0
        else:
            _ffi.get(f"kvffi._step.{call}")(cache, ticket)
        assert np.allclose(out, 1, atol=0.01)
    assert cache.length(0) == (0 if call == "abort" else len(out))


def test_a_step_serves_only_the_block_that_began_it(rng):
    cache = make_cache(num_layers=1)
    for seq in (0, 1):
        cache.add_sequence(seq)
    kv = random_kv(rng, cache, 1)
    with ThreadPoolExecutor(1) as pool, cache.forward([0], [1]):
        with pytest.raises(RuntimeError, match="on this thread"):
            pool.submit(cache.append, 0, *kv[:, 0]).result()
        with pytest.raises(RuntimeError, match="already has"), cache.forward([1], [1]):
            pass  # as a second asyncio task would
        with pytest.raises(ValueError, match="lengths"), cache.forward([1], [1, 2]):
            pass
        cache.append(0, *kv[:, 0])
    np.testing.assert_array_equal(stored(cache, 0), kv)
    assert cache.length(1) == 0
