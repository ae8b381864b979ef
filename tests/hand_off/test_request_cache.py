import gc
import resource
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tvm_ffi

import kvffi
from hand_off.helpers import as_bytes, make_cache, write_tokens
from kvffi import KvCacheManager, PrefixKey, RequestKey
from reference import read
from waiting import eventually

R1, R2, P1, P2 = RequestKey(1), RequestKey(2), PrefixKey(1), PrefixKey(2)
TOP = 2**64 - 1


def tensors(seed=0, count=2, size=64):
    rng = np.random.default_rng(seed)
    return [rng.integers(256, size=size, dtype=np.uint8) for _ in range(count)]


def rows(arrays, offset, size):
    return [array.tobytes()[offset : offset + size] for array in arrays]


def bound(manager, *keys, seed=0, count=2):
    """One batch, in which each key has 16 bytes."""
    arrays = tensors(seed, count)
    batch = manager.add_batch(arrays, batch_size=len(keys))
    for row, key in enumerate(keys):
        manager.bind(key, batch, offset=16 * row, size=16)
    return arrays


@pytest.fixture
def manager():
    return KvCacheManager()


def test_views_copy_nothing_and_keep_their_buffer_alive(manager):
    array = np.arange(32, dtype=np.float32).reshape(4, 8)[1:]
    alive = weakref.ref(array)
    manager.bind(R1, manager.add_batch([array], batch_size=3), offset=32, size=32)
    (view,) = map(np.from_dlpack, manager.query(R1))
    assert view.ctypes.data == array[1].ctypes.data
    del array
    assert manager.release(R1) and manager.stats().bytes == 0
    assert view.view(np.float32).tolist() == list(range(16, 24)) and alive() is not None
    del view
    assert alive() is None


def test_the_count_is_of_occupied_slots(manager):
    bound(manager, R1, R2)
    bound(manager, P1)
    counts = [manager.stats().occupied_slots]
    for key in (R1, R2):
        manager.release(key)
        counts.append(manager.stats().occupied_slots)
    assert counts == [2, 2, 0]


def test_ids_use_all_64_bits(manager):
    ids = [0, 2**32, 2**63, 2**63 + 2**32, np.uint64(TOP)]
    keys = [RequestKey(i, model) for i in ids for model in ids]
    arrays = tensors()
    batch = manager.add_batch(arrays)
    for offset, key in enumerate(keys):
        manager.bind(key, batch, offset=offset, size=8)
    assert [as_bytes(manager.query(key)) for key in keys] == [rows(arrays, i, 8) for i in range(25)]
    assert manager.release_request(TOP) == 5 and manager.stats().requests == 20
    with pytest.raises(KeyError, match=f"request {TOP} of model {TOP}"):
        manager.query(RequestKey(TOP, TOP))
    for bad, error in [(-1, ValueError), (2**64, ValueError), (1.0, TypeError), ("1", TypeError)]:
        with pytest.raises(error, match="id must be"):
            RequestKey(bad)


def test_releasing_a_request_spans_models_and_spares_prefixes(manager):
    bound(manager, RequestKey(1, 5), RequestKey(1, 6), R2, P1)
    assert [manager.release_request(1), manager.release_request(1)] == [2, 0]
    assert R2 in manager and P1 in manager


def test_the_default_instance_is_found_by_name():
    by_name = tvm_ffi.get_global_func("kvffi.manager.default")()
    assert isinstance(by_name, KvCacheManager) and by_name.same_as(KvCacheManager.default())
    assert not by_name.same_as(KvCacheManager())


def test_each_clear_drops_its_own_part_and_batch_ids_go_on(manager):
    first = manager.add_batch(tensors())
    bound(manager, R1, P1)
    manager.save_decoder_cache(R1, np.zeros(1, np.uint8))
    manager.set_reserved_buffers([np.zeros(2, np.uint8)])
    manager.add_block_tensors(0, [np.zeros(4, np.uint8)])
    for clear, left in [
        (manager.clear_prompts, 7),
        (lambda: manager.set_reserved_buffers([]), 5),
        (manager.clear_block_tensors, 1),
        (manager.clear_decoder_caches, 0),
    ]:
        clear()
        assert manager.stats().bytes == left
    assert manager.stats() == KvCacheManager().stats()
    assert manager.add_batch(tensors()) > first + 1


def test_bad_arguments_are_refused(manager):
    array = np.zeros((4, 4), np.float32)
    for error, match, call in [
        (ValueError, "at least one", lambda: manager.add_batch([])),
        (ValueError, "contiguous", lambda: manager.add_batch([array.T])),
        (ValueError, "batch_size", lambda: manager.add_batch([array], batch_size=0)),
        (TypeError, "list of arrays", lambda: manager.add_batch(array)),
        (TypeError, "DLPack", lambda: manager.add_batch([None])),
        (TypeError, "RequestKey", lambda: manager.query(1)),
        (TypeError, "RequestKey", lambda: manager.save_decoder_cache(P1, array)),
        (ValueError, "ttl", lambda: manager.set_limits(ttl=float("nan"))),
        (ValueError, "max_bytes", lambda: manager.set_limits(max_bytes=-1)),
    ]:
        with pytest.raises(error, match=match):
            call()
    assert manager.stats() == KvCacheManager().stats()


# The defects of the class that this one is modelled on: see "Coming from CANN" in docs/hand-off.md.


def test_defect_1_shrinking_leaves_other_keys_intact(manager):
    arrays = bound(manager, R1, P1, P2)
    manager.shrink(P1)
    for row, key in enumerate([R1, P1, P2]):
        assert as_bytes(manager.query(key)) == rows(arrays, 16 * row, 16)
    manager.release(R1)
    manager.shrink(P2)
    assert (manager.stats().batches, manager.stats().bytes) == (2, 64)


def test_defect_2_shrinking_an_unknown_prefix_raises(manager):
    arrays = bound(manager, R1)
    with pytest.raises(KeyError, match="prefix 1"):
        manager.shrink(P1)
    assert as_bytes(manager.query(R1)) == rows(arrays, 0, 16) and P1 not in manager


@pytest.mark.parametrize("copies_that_fit", [0, 1], ids=["defect_3", "defect_4"])
def test_defects_3_and_4_a_failed_shrink_changes_nothing(manager, copies_that_fit):
    size = 80 << 20  # more than malloc keeps in reserve
    arrays = [np.zeros(size + 1, np.uint8) for _ in range(2)]
    manager.bind(P1, manager.add_batch(arrays), size=size)
    gc.collect()  # or an earlier test's arrays could make room as they are collected
    before, limits = manager.stats(), resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + size * copies_that_fit + size // 2, limits[1]))
    try:
        with pytest.raises(MemoryError):
            manager.shrink(P1)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert manager.stats() == before
    assert [view.data_ptr() for view in manager.query(P1)] == [a.ctypes.data for a in arrays]
    manager.shrink(P1)
    assert manager.stats().bytes == 2 * size


def test_defect_5_shrinking_keeps_every_tensor(manager):
    arrays = bound(manager, R1, P1, count=5)
    manager.shrink(P1)
    assert as_bytes(manager.query(P1)) == rows(arrays, 16, 16)


@pytest.mark.threads
def test_defect_5_shrinking_hides_no_prefix_and_undoes_no_release(manager):
    array = np.full(4 << 20, 7, np.uint8)
    with ThreadPoolExecutor(1) as pool:
        for delay in range(20):
            manager.bind(P1, manager.add_batch([array]), size=array.size - 1)
            shrinking = pool.submit(manager.shrink, P1)
            for _ in range(delay * 5):
                assert np.from_dlpack(manager.query(P1)[0])[-1] == 7
            assert manager.release(P1)
            assert isinstance(shrinking.exception(), KeyError | None)
            assert P1 not in manager and manager.stats().bytes == 0


def test_defect_6_requests_prefixes_and_models_do_not_collide(manager):
    keys = [RequestKey(7), PrefixKey(7), RequestKey(7, 1), PrefixKey(7, 1)]
    assert len(set(keys)) == 4
    arrays = bound(manager, *keys)
    for row, key in enumerate(keys):
        assert as_bytes(manager.query(key)) == rows(arrays, 16 * row, 16)
        assert manager.release(key)


def test_defect_7_rebinding_frees_the_old_batch(manager):
    old = weakref.ref(bound(manager, R1)[0])
    arrays = tensors(1)
    batch = manager.add_batch(arrays)
    for offset in (0, 8):  # the second time, within the batch that it alone holds
        manager.bind(R1, batch, offset=offset, size=4, replace=True)
        assert as_bytes(manager.query(R1)) == rows(arrays, offset, 4)
    assert old() is None and (manager.stats().batches, manager.stats().occupied_slots) == (1, 1)


def test_defect_8_lookups_create_nothing(manager):
    for call in (lambda key: manager.bind(key, 0, size=1), manager.query, manager.shrink):
        for key in (R1, P1):
            with pytest.raises(KeyError):
                call(key)
    assert not manager.release(P1) and manager.stats() == KvCacheManager().stats()
    arrays = bound(manager, R1)
    assert as_bytes(manager.query(R1)) == rows(arrays, 0, 16)


@pytest.mark.parametrize("offset, size", [(1000, 1), (1, 64), (-1, 2), (0, -1), (2**62, 2**63 - 1)])
def test_defect_9_ranges_are_checked(manager, offset, size):
    batch = manager.add_batch([np.zeros(2000, np.uint8), np.zeros(32, np.float16)])
    with pytest.raises(ValueError, match="within every tensor"):
        manager.bind(R1, batch, offset=offset, size=size)
    manager.bind(R1, batch, offset=1, size=63)


def test_defect_10_model_ids_are_checked(manager):
    a, b = tensors()
    manager.set_reserved_buffers({TOP: a})
    manager.add_block_tensors(3, [])
    assert manager.block_tensors(3) == []
    manager.add_block_tensors(3, [a, b])
    assert as_bytes(manager.block_tensors(3)) == rows([a, b], 0, 64)
    assert manager.reserved_buffer(TOP).data_ptr() == a.ctypes.data
    for call in (manager.reserved_buffer, manager.block_tensors):
        with pytest.raises(KeyError, match="model 2 has no"):
            call(2)


@pytest.mark.threads
def test_defect_11_the_decode_side_takes_the_lock(manager):
    def work(model):
        for step in range(200):
            manager.set_reserved_buffers(tensors(count=2, size=8))
            assert manager.reserved_buffer(step % 2).shape == (8,)
            manager.add_block_tensors(model, [np.full(1, step, np.uint8)])
        return b"".join(as_bytes(manager.block_tensors(model)))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [bytes(range(200))] * 8
    assert manager.stats().bytes == 16 + 8 * 200


def test_defect_12_misses_duplicates_and_unknown_releases_are_told(manager):
    batch = manager.add_batch(tensors())
    manager.bind(R1, batch, size=0)
    assert as_bytes(manager.query(R1)) == [b"", b""]
    a, b = tensors()
    manager.save_decoder_cache(R1, a)
    for miss in (manager.query, manager.decoder_cache):
        with pytest.raises(KeyError, match="request 2"):
            miss(R2)
    with pytest.raises(ValueError, match="replace=True"):
        manager.bind(R1, batch, size=1)
    with pytest.raises(ValueError, match="replace=True"):
        manager.save_decoder_cache(R1, b)
    assert manager.decoder_cache(R1).data_ptr() == a.ctypes.data
    manager.save_decoder_cache(R1, b, replace=True)
    assert manager.decoder_cache(R1).data_ptr() == b.ctypes.data
    assert [manager.release(R1), manager.release(R1)] == [True, False]
    assert manager.has_decoder_cache(R1)
    assert [manager.release_decoder_cache(R1) for _ in range(2)] == [True, False]


# Sequences, limits and threads


@pytest.mark.parametrize("kv_dtype", ["float16", "q8"])
def test_a_key_shares_a_sequence_and_outlasts_it(manager, kv_dtype):
    cache = make_cache(kv_dtype=kv_dtype)
    write_tokens(cache, 0, 37)
    expected = read(cache, 0)
    manager.bind_sequence(R1, cache, 0)
    manager.bind_sequence(P1, cache, 0, length=16)
    assert cache.stats().used_pages == 3
    assert manager.stats().bytes == 4 * 16 * cache.stats().bytes_per_token
    cache.pop(0, 30)
    write_tokens(cache, 0, 20, seed=1)
    cache.clear()
    manager.shrink(P1)
    assert [manager.fork_sequence(R1, 5), manager.fork_sequence(P1, 6)] == [37, 16]
    np.testing.assert_array_equal(read(cache, 5), expected)
    np.testing.assert_array_equal(read(cache, 6), expected[:, :, :16])
    cache.clear()
    manager.clear()
    assert cache.stats().used_pages == 0


def test_a_refused_sequence_holds_no_page(manager):
    cache = make_cache()
    write_tokens(cache, 0, 20)
    bound(manager, R1)
    with pytest.raises(ValueError, match="already bound"):
        manager.bind_sequence(R1, cache, 0)
    with pytest.raises(TypeError, match="holds bytes"):
        manager.fork_sequence(R1, 1)
    manager.bind_sequence(R1, cache, 0, replace=True)
    with pytest.raises(TypeError, match="holds a sequence"):
        manager.query(R1)
    cache.model_id = "other weights"
    with pytest.raises(ValueError, match="model_id"):
        manager.fork_sequence(R1, 1)
    cache.clear()
    manager.release(R1)
    assert cache.stats().used_pages == 0


def test_the_byte_limit_covers_everything_held():
    manager, cache = KvCacheManager(max_bytes=140), make_cache()
    write_tokens(cache, 0, 1)
    bound(manager, R1, P1)
    before, array = manager.stats(), np.zeros(13, np.uint8)
    for call in (
        lambda: manager.add_batch([array]),
        lambda: manager.shrink(P1),
        lambda: manager.bind_sequence(R2, cache, 0),
        lambda: manager.save_decoder_cache(R1, array),
        lambda: manager.set_reserved_buffers([array]),
        lambda: manager.add_block_tensors(0, [array]),
    ):
        with pytest.raises(kvffi.CacheFullError, match="128 of 140"):
            call()
        assert manager.stats() == before
    manager.release(R1)
    manager.shrink(P1)  # now it frees more than it takes
    assert manager.stats().bytes == 32


def test_a_batch_with_no_key_can_be_released(manager):
    batch = manager.add_batch(tensors())
    assert [manager.release_batch(batch), manager.release_batch(batch)] == [True, False]
    batch = manager.add_batch(tensors())
    manager.bind(R1, batch, size=1)
    with pytest.raises(ValueError, match="has keys"):
        manager.release_batch(batch)


@pytest.mark.threads
def test_requests_expire_though_nobody_calls():
    manager, cache = KvCacheManager(ttl=1000), make_cache()
    write_tokens(cache, 0, 20)
    manager.bind_sequence(R2, cache, 0)
    cache.remove_sequence(0)
    arrays = [weakref.ref(bound(manager, R1)[0]), weakref.ref(keyless := np.zeros(4))]
    manager.add_batch([keyless])
    del keyless
    bound(manager, P1)
    assert manager.stats().requests == 2
    manager.set_limits(ttl=0.05)
    eventually(lambda: cache.stats().used_pages == 0 and all(a() is None for a in arrays))
    assert P1 in manager and (manager.stats().expired, manager.stats().bytes) == (3, 128)


def test_replacing_a_request_restarts_its_time():
    manager = KvCacheManager()
    batch = manager.add_batch(tensors())
    for key in (R1, R2):
        manager.bind(key, batch, size=1)
    time.sleep(0.3)
    manager.bind(R1, batch, size=2, replace=True)
    manager.shrink(R2)
    manager.set_limits(ttl=0.3)
    assert R1 in manager and R2 not in manager


def test_a_manager_that_goes_lets_go_of_everything():
    manager = KvCacheManager(ttl=1000)
    array = weakref.ref(bound(manager, R1)[0])
    del manager
    gc.collect()
    assert array() is None


def test_a_process_may_end_while_requests_expire():
    script = """
import kvffi, numpy
manager = kvffi.KvCacheManager.default()
for i in range(20000):
    manager.bind(kvffi.RequestKey(i), manager.add_batch([numpy.zeros(4)]), size=1)
manager.set_limits(ttl=0.03)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.threads
def test_eight_threads_bind_query_shrink_and_release():
    manager, cache = KvCacheManager(ttl=0.02), make_cache()
    write_tokens(cache, 0, 20)
    keys = [kind(i, model) for kind in (RequestKey, PrefixKey) for i in (0, 1) for model in (0, 1)]
    pattern = np.repeat(np.arange(len(keys), dtype=np.uint8), 16)

    def bind(row):
        batch = manager.add_batch([pattern.copy(), pattern.copy()], batch_size=2)
        for i in (row, row - 1):
            manager.bind(keys[i], batch, offset=16 * (i % len(keys)), size=16, replace=True)

    def query(row):
        assert as_bytes(manager.query(keys[row])) == [bytes([row] * 16)] * 2

    actions = {
        "bind": bind,
        "query": query,
        "shrink": lambda row: manager.shrink(keys[row]),
        "release": lambda row: manager.release(keys[row]),
        "release_request": lambda row: manager.release_request(keys[row].id),
        "hold": lambda row: manager.bind_sequence(RequestKey(9, row), cache, 0, replace=True),
    }

    def work(seed):
        rng, done = np.random.default_rng(seed), set()
        for name in rng.choice(list(actions), 1000):
            try:
                actions[name](int(rng.integers(len(keys))))
                done.add(name)
            except KeyError:  # released or expired by then
                pass
        return done

    with ThreadPoolExecutor(8) as pool:
        assert set().union(*pool.map(work, range(8))) == set(actions)
    for key in keys:
        manager.release(key)
    cache.clear()
    eventually(lambda: cache.stats().used_pages == manager.stats().bytes == 0)
    stats = manager.stats()
    assert stats.requests == stats.prefixes == stats.batches == stats.occupied_slots == 0
