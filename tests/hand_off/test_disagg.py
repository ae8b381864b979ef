"""TVM's two functions for disaggregation."""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import tvm
from numpy.testing import assert_array_equal
from tvm_ffi import Shape

import kvffi
from hand_off.helpers import (
    make_cache,
    random_tokens,
    run_layers,
    stored_entries,
    write_tokens,
)
from kvffi.transfer import _sending
from reference import read
from waiting import eventually

prepare_recv = tvm.get_global_func("vm.builtin.kv_cache_disagg_prepare_recv")
mark_send = tvm.get_global_func("vm.builtin.kv_cache_disagg_mark_send")
SENDER, RECEIVER = 0, 4


def pair(store, timeout=20, **options):
    caches = make_cache(**options), make_cache(**options)
    for rank, cache in zip((SENDER, RECEIVER), caches, strict=True):
        kvffi.Transfer(store).attach(cache, rank=rank, timeout=timeout)
        cache.add_sequence(0)
    return caches


def assert_same_after_a_step(sender, receiver):
    for cache in (sender, receiver):
        run_layers(cache, 0, random_tokens(1, seed=9))
    assert_array_equal(read(receiver, 0), read(sender, 0))


@pytest.mark.parametrize("kv_dtype", ["float16", "q8"])
@pytest.mark.parametrize("begin, sender_has", [(0, 0), (21, 0), (21, 30), (32, 32), (5, 60)])
def test_the_receivers_next_step_has_the_tokens(store, kv_dtype, begin, sender_has):
    sender, receiver = pair(store, kv_dtype=kv_dtype)
    tokens = random_tokens(60)
    sender.write(0, *tokens[:, :, :sender_has])
    receiver.write(0, *tokens[:, :, :begin])
    receiver.fork_sequence(0, 1)
    before = read(receiver, 1)
    positions = prepare_recv(receiver, 0, 60 - begin)
    assert len(positions) == 2 * positions[0] + 1 and sum(positions[2::2]) == 60 - begin
    assert receiver.length(0) == 60
    mark_send(sender, 0, begin, positions, RECEIVER)
    for start in range(sender_has, 60, 25):
        run_layers(sender, 0, tokens[:, :, start : start + 25])
    assert_same_after_a_step(sender, receiver)
    assert_array_equal(read(receiver, 1), before)
    assert stored_entries(store) == 0


@pytest.mark.parametrize("begin", [0, 21, 70, 100, 130])
def test_rotated_records_arrive_whole(folder, begin):
    sender, receiver = pair(folder, kv_dtype="r4")
    tokens = random_tokens(140)
    receiver.write(0, *tokens[:, :, :begin])
    mark_send(sender, 0, begin, prepare_recv(receiver, 0, 140 - begin), RECEIVER)
    for start in range(0, 140, 50):
        run_layers(sender, 0, tokens[:, :, start : start + 50])
    assert_same_after_a_step(sender, receiver)


def test_only_a_step_with_the_sequence_waits(folder):
    sender, receiver = pair(folder)
    positions = prepare_recv(receiver, 0, 20)
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(run_layers, receiver, 0, random_tokens(1))
        receiver.add_sequence(1)
        run_layers(receiver, 1, random_tokens(3))
        assert not step.done()
        mark_send(sender, 0, 0, positions, RECEIVER)
        run_layers(sender, 0, random_tokens(20))
        step.result()
    assert_array_equal(read(receiver, 0)[:, :, :20], random_tokens(20))


def test_an_abandoned_hand_off(store):
    sender, receiver = pair(store, timeout=0.05)
    mark_send(sender, 0, 0, prepare_recv(receiver, 0, 37), RECEIVER)

    def give_up_after_two(layer):
        if layer != 1:
            return
        eventually(lambda: stored_entries(store) == 3 + 2)
        with pytest.raises(TimeoutError, match="only 2 parts"):
            run_layers(receiver, 0, random_tokens(1))
        with pytest.raises(RuntimeError, match="still waits"):
            receiver.read(0)
        receiver.remove_sequence(0)
        assert receiver.stats().used_pages == stored_entries(store) == 0

    with pytest.raises(kvffi.HandOffError, match="it was cancelled"):
        run_layers(sender, 0, random_tokens(37), give_up_after_two)
    assert stored_entries(store) == 0 and sender.length(0) == 37
    run_layers(sender, 0, random_tokens(1))


def test_a_late_sender_cannot_fill_the_next_request(folder):
    sender, receiver = pair(folder)
    cancelled = prepare_recv(receiver, 0, 20)
    receiver.clear()
    receiver.add_sequence(0)
    kvffi.Transfer(folder).attach(receiver, rank=RECEIVER)
    assert prepare_recv(receiver, 0, 20) != cancelled
    with pytest.raises(kvffi.HandOffError, match="rank 4 does not wait"):
        mark_send(sender, 0, 0, cancelled, RECEIVER)


def test_another_sender_can_take_over(folder):
    sender, receiver = pair(folder, timeout=0.05)
    positions = prepare_recv(receiver, 0, 40)
    mark_send(sender, 0, 0, positions, RECEIVER)
    run_layers(sender, 0, random_tokens(20, seed=1))
    with pytest.raises(TimeoutError):
        run_layers(receiver, 0, random_tokens(1))
    sender, _ = pair(folder)
    write_tokens(sender, 0, 40)
    mark_send(sender, 0, 0, positions, RECEIVER)
    assert_same_after_a_step(sender, receiver)


def test_caches_that_go_leave_nothing_in_the_store(folder):
    sender, receiver = pair(folder)
    mark_send(sender, 0, 0, prepare_recv(receiver, 0, 40), RECEIVER)
    run_layers(sender, 0, random_tokens(20))
    del sender
    gc.collect()
    assert stored_entries(folder) == 1  # the receiver still waits
    del receiver
    gc.collect()
    assert stored_entries(folder) == 0


def test_a_store_that_is_down_raises_its_own_error(valkey_server):
    sender, receiver = pair(valkey_server.url)
    mark_send(sender, 0, 0, prepare_recv(receiver, 0, 20), RECEIVER)
    valkey_server.kill()
    for cache in (sender, receiver):
        with pytest.raises(kvffi.StoreError, match=valkey_server.url):
            run_layers(cache, 0, random_tokens(20))
    receiver.remove_sequence(0)
    assert receiver.stats().used_pages == 0


def test_mistakes_are_refused(folder):
    sender, receiver = pair(folder, kv_dtype="q8")
    write_tokens(receiver, 0, 5)
    before = read(receiver, 0)
    for error, match, call in [
        (RuntimeError, r"Transfer\(store\).attach", lambda: prepare_recv(make_cache(), 0, 1)),
        (KeyError, "sequence 3", lambda: prepare_recv(receiver, 3, 1)),
        (ValueError, "length to receive", lambda: prepare_recv(receiver, 0, 0)),
        (kvffi.CacheFullError, "full", lambda: prepare_recv(receiver, 0, 2000)),
    ]:
        with pytest.raises(error, match=match):
            call()
    assert_array_equal(read(receiver, 0), before)
    assert stored_entries(folder) == 0
    positions = prepare_recv(receiver, 0, 10)
    for error, match, arguments in [
        (ValueError, "begin must be 5", (0, 0, positions, RECEIVER)),
        (kvffi.HandOffError, "rank 1 does not wait", (0, 5, positions, 1)),
        (ValueError, "must be .n, begin_1", (0, 5, Shape([2, 0, 10]), RECEIVER)),
        (KeyError, "sequence 3", (3, 5, positions, RECEIVER)),
    ]:
        with pytest.raises(error, match=match):
            mark_send(sender, *arguments)
    sender.model_id = "other"
    write_tokens(sender, 0, 15)
    mark_send(sender, 0, 5, positions, RECEIVER)
    with pytest.raises(kvffi.SnapshotError, match="its model_id"):
        run_layers(receiver, 0, random_tokens(1))


def windowed_send(store, monkeypatch):
    """With the pump held back, so that only the step itself can send before its window slides."""
    monkeypatch.setattr(_sending.SequenceSender, "_run_pump", lambda self: None)
    sender, receiver = pair(store)
    sender.enable_window(0, 64)
    mark_send(sender, 0, 0, prepare_recv(receiver, 0, 100), RECEIVER)
    return sender, receiver


def test_a_step_sends_its_tokens_before_its_window_drops_them(store, monkeypatch):
    sender, receiver = windowed_send(store, monkeypatch)
    run_layers(sender, 0, random_tokens(100))
    run_layers(receiver, 0, random_tokens(1))
    assert_array_equal(read(receiver, 0)[:, :, :100], random_tokens(100))


def test_an_interrupt_while_it_does_so_fails_the_transfer(store, monkeypatch):
    sender, _ = windowed_send(store, monkeypatch)
    with (
        mock.patch.object(store, "put", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        run_layers(sender, 0, random_tokens(100))
    assert sender.length(0) == 0
    with pytest.raises(kvffi.HandOffError, match="interrupted"):
        run_layers(sender, 0, random_tokens(100))
