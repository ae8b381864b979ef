import threading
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
