"""What the pool evicts comes back from a store, and no step suffers for it."""

import gc
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import kvffi
from kvffi.prefixes import _tier
from layered import GEMMA, MIXED, Model, text
from reference import read
from stores.prompts import CHUNK_BYTES, OwnStore, compute, hit, new_cache, prompt
from waiting import eventually


def spill_threads():
    return {thread for thread in threading.enumerate() if thread.name == "kvffi spill"}


def spilling(cache, store, timeout=60):
    return kvffi.PrefixStore(cache.cache, store, spill=True, timeout=timeout)


@pytest.fixture
def stalled():
    store = OwnStore()
    store.running.clear()
    yield store
    store.running.set()


def check_three_pools_come_back(cache, store, pause):
    prefixes, kept = spilling(cache, store), []
    for number in range(6):
        kept.append(compute(cache, number, 192, salt=f"tenant {number % 2}"))
        if pause:
            eventually(lambda: prefixes.stats().stored_tokens == 192 * len(kept), 30)
        else:
            assert prefixes.flush()
    for number, want in enumerate(kept):
        for salt, length in [
            ("", 0),
            (f"tenant {1 - number % 2}", 0),
            (f"tenant {number % 2}", 192),
        ]:
            assert prefixes.add_sequence(1, tokens=prompt(number, 192), salt=salt) == length
            assert not length or read(cache, 1).tobytes() == want.tobytes()
            cache.remove_sequence(1)
    assert prefixes.flush()
    assert prefixes.stats().tiers == (
        kvffi.TierStats(store=str(store), hit_tokens=6 * 192, spilled_tokens=6 * 192),
    )
    cache.cache.model_id = "other weights"
    assert prefixes.add_sequence(1, tokens=prompt(0, 192), salt="tenant 0") == 0


@pytest.mark.parametrize("pause", [False, True])
def test_three_times_the_pool_comes_back(any_store, pause):
    check_three_pools_come_back(new_cache(max_tokens=384), any_store, pause)


@pytest.mark.parametrize(
    ("kv_dtype", "page_size"), [(None, 12), (None, 64), ("q8", 16), (("q8", "q4"), 48)]
)
def test_any_storage_on_any_device(device, kv_dtype, page_size):
    page_size = 16 if device == "cuda" and page_size == 12 else page_size
    cache = new_cache(device, max_tokens=384, kv_dtype=kv_dtype, page_size=page_size)
    check_three_pools_come_back(cache, kvffi.open_store("memory://"), pause=False)


@pytest.mark.parametrize("layers", [GEMMA, MIXED])
@pytest.mark.parametrize("options", [{}, {"kv_dtype": "q8"}])
def test_freed_windows_come_back_at_their_checkpoints(device, layers, options):
    model = Model(layers, device, max_tokens=1300, **options)
    prefixes = spilling(model.cache, "memory://")
    first = text(420)
    model.prefill(0, first, spans=[(40, 110)], check=False)
    model.step({0: [9] * 10}, check=False)
    model.decode(0, 480, at_once=15)
    whole = model.texts[0]
    model.cache.publish(0, whole)
    assert prefixes.flush()
    for tokens, length in [(whole, 896), (first, 416), (whole[:560], 416)]:
        model.cache.clear()
        assert model.add(0, [*tokens, 1], prefixes) == length
        model.step({0: [1, 2, 3]})  # against float64


@pytest.mark.parametrize("salt", ["é\n../\x1b", "a\0b", "x" * 300])
def test_any_salt_keeps_its_prefix_apart(salt):
    cache, store = new_cache(), kvffi.open_store("memory://")
    prefixes = spilling(cache, store)
    compute(cache, 1, 64, salt=salt)
    assert prefixes.flush()
    assert [hit(store, 1, 64, own) for own in (salt, salt[:1], "")] == [64, 0, 0]


def test_the_coldest_goes_first_head_first_and_once():
    cache, store = new_cache(), OwnStore()
    for number in range(3):
        compute(cache, number, 96)
    cache.add_sequence(1, tokens=prompt(0, 96))
    cache.remove_sequence(1)
    prefixes = spilling(cache, store)
    assert prefixes.flush()
    compute(cache, 1, 160)
    assert prefixes.flush() and spilling(cache, store).flush()
    keys = [prefixes._keys(prompt(number, 160), "") for number in range(3)]
    assert store.written == keys[1][:3] + keys[2][:3] + keys[0][:3] + keys[1][3:]


def test_flush_works_without_spilling(tmp_path):
    cache = new_cache()
    compute(cache, 1, 64)
    assert kvffi.PrefixStore(cache.cache, tmp_path).flush() and hit(tmp_path, 1, 64) == 64


def test_a_stalled_store_costs_no_step_no_page_and_no_memory(stalled):
    cache = new_cache(max_tokens=256)
    prefixes = spilling(cache, stalled)
    compute(cache, 0, 256, prefixes)
    assert stalled.called.wait(30) and cache.stats().used_pages == 0
    tracemalloc.start()
    for number in range(1, 100):  # each takes the whole pool
        compute(cache, number, 256, prefixes)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 8 * CHUNK_BYTES
    stalled.running.set()
    assert prefixes.flush()
    (tier,) = prefixes.stats().tiers
    assert (tier.spilled_tokens, tier.dropped_tokens) == (256, 99 * 256)
    assert hit(stalled, 99, 256) == 256


def test_calls_that_hang_do_not_pile_up(stalled, caplog):
    cache, before = new_cache(), threading.active_count()
    prefixes = spilling(cache, stalled, timeout=0.01)
    compute(cache, 0, 64)
    assert not any(prefixes.flush() for _ in range(20))
    assert threading.active_count() <= before + 1 + _tier._MOST_HUNG_CALLS
    assert len(caplog.records) == 1 and "too slow" in caplog.text


@pytest.mark.parametrize("error", [kvffi.StoreError("down"), ZeroDivisionError("its own fault")])
def test_a_store_that_fails_gets_the_pool_later(monkeypatch, caplog, error):
    monkeypatch.setattr(_tier, "_REST_SECONDS", 0.01)
    cache, store = new_cache(), OwnStore()
    store.error, prefixes = error, spilling(cache, store)
    compute(cache, 0, 64)
    eventually(lambda: prefixes.stats().failures > 2, 30)
    store.error = None
    eventually(lambda: prefixes.stats().stored_tokens == 64, 30)
    assert len(caplog.records) == 1 and str(error) in caplog.text
    assert hit(store, 0, 64) == 64


def test_tokens_of_old_weights_are_never_written_for_new_ones(stalled):
    cache = new_cache()
    prefixes = spilling(cache, stalled)
    compute(cache, 0, 64)
    compute(cache, 1, 64)
    assert stalled.called.wait(30)
    cache.cache.model_id = "new"
    compute(cache, 2, 64)
    stalled.running.set()
    assert prefixes.flush()
    assert [hit(stalled, number, 64, model_id="new") for number in range(3)] == [0, 0, 64]
    assert len(stalled.written) == 2


@pytest.mark.threads
@pytest.mark.parametrize("kv_dtype", [None, "q8"])
def test_a_race_with_eviction_gives_a_shorter_hit_never_a_wrong_one(device, kv_dtype):
    cache, store = (
        new_cache(device, max_tokens=256, kv_dtype=kv_dtype),
        kvffi.open_store("memory://"),
    )
    prefixes, kept, rng = spilling(cache, store), [], np.random.default_rng(0)
    for number in range(200 if device == "cpu" else 10):
        kept.append(compute(cache, number, 256))
        time.sleep(rng.uniform(0, 0.001))
    assert prefixes.flush()
    total = 0
    for number, want in enumerate(kept):
        cache.clear()
        total += (length := prefixes.add_sequence(0, tokens=prompt(number, 256)))
        np.testing.assert_array_equal(read(cache, 0), want[:, :, :length])
    (tier,) = prefixes.stats().tiers
    assert total == tier.spilled_tokens == 256 * len(kept) - tier.dropped_tokens >= 256


@pytest.mark.parametrize("closes", [False, True])
def test_the_threads_end_with_the_object(stalled, closes):
    cache, before = new_cache(), spill_threads()
    prefixes = spilling(cache, ["memory://", stalled])
    compute(cache, 0, 64)
    threads = spill_threads() - before
    assert stalled.called.wait(30) and len(threads) == 2
    if closes:
        prefixes.close()
    else:
        del prefixes
        gc.collect()
    eventually(lambda: not threads & spill_threads(), 30)
    assert cache.stats().used_pages == 0


def test_neither_a_fork_nor_exit_is_held_up():
    script = """
import os, kvffi
from stores.prompts import OwnStore, compute, hit, new_cache
cache, memory, stalled = new_cache(max_tokens=512), kvffi.open_store("memory://"), OwnStore()
stalled.running.clear()
stuck = kvffi.PrefixStore(cache.cache, stalled, spill=True, timeout=1000)
busy = kvffi.PrefixStore(cache.cache, memory, spill=True, timeout=1000)
for number in range(8):
    compute(cache, number, 512)
    if os.fork() == 0:
        compute(cache, 100, 512)
        raise SystemExit(not (busy.flush() and hit(memory, 100, 512) == 512))
    assert os.wait()[1] == 0
compute(cache, 50, 512)
"""
    command = [sys.executable, "-W", "ignore", "-c", script]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
