"""Transfers that are refused, cancelled or cut off."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import kvffi
from hand_off.helpers import (
    Side,
    random_tokens,
    run_layers,
    stored_entries,
    write_tokens,
)
from kvffi import HandOffError, RequestKey
from processes import python
from waiting import eventually

KEY = RequestKey(7)

STALLING_SENDER = """
import sys, time
from hand_off.helpers import *
side = Side(sys.argv[1], ttl=float(sys.argv[2]))
side.cache.add_sequence(0)
with side.transfer.send(kvffi.RequestKey(7), side.cache, 0, length=37):
    run_layers(side.cache, 0, random_tokens(37), lambda layer: time.sleep(100 * layer))
"""

STALLING_RECEIVER = """
import sys, time
from hand_off.helpers import *
side = Side(sys.argv[1])
get = side.transfer.store.get
def stall(key):
    if key.endswith("/2"):
        print("two parts are here", flush=True)
        time.sleep(100)
    return get(key)
side.transfer.store.get = stall
side.pull(kvffi.RequestKey(7))
"""


def test_an_abandoned_hand_off(store):
    """Two of three parts arrive: decoding raises, cancelling frees all, the late one is refused."""
    sender, receiver = Side(store), Side(store)
    sender.cache.add_sequence(0)

    def give_up_after_two(layer):
        if layer != 1:
            return
        eventually(lambda: stored_entries(store) == 2 + 2)
        with pytest.raises(TimeoutError, match="only 2 parts of request 7 arrived") as kept:
            receiver.pull(KEY, timeout=0.05)
        with pytest.raises(KeyError):
            receiver.manager.fork_sequence(KEY, 0)
        assert receiver.transfer.cancel(KEY)
        assert receiver.is_empty() and stored_entries(store) == 0 and kept

    with (
        pytest.raises(HandOffError, match="it was cancelled"),
        sender.transfer.send(KEY, sender.cache, 0, length=37),
    ):
        run_layers(sender.cache, 0, random_tokens(37), give_up_after_two)
    assert stored_entries(store) == 0 and sender.cache.length(0) == 37


def test_a_part_that_crosses_a_cancellation_is_removed(folder, monkeypatch):
    put, side = folder.put, Side(folder)

    def cancel_first(key, data, **options):
        if key.endswith(late):
            assert side.transfer.cancel(KEY)
        return put(key, data, **options)

    monkeypatch.setattr(folder, "put", cancel_first)
    late = "/2"
    with pytest.raises(HandOffError):
        side.push(KEY)
    assert stored_entries(folder) == 0
    late = "/end"
    side.push(KEY)
    assert stored_entries(folder) == 0


@pytest.mark.threads
@pytest.mark.parametrize("how", ["exception", "cancel", "removal", "too few tokens"])
def test_a_sender_that_stops_stops_its_receiver(folder, how):
    sender, receiver = Side(folder), Side(folder)
    sender.cache.add_sequence(0)
    error, stop = {
        "exception": (ZeroDivisionError, lambda: 1 / 0),
        "cancel": (HandOffError, lambda: sender.transfer.cancel(KEY)),
        "removal": (KeyError, sender.cache.clear),
        "too few tokens": (ValueError, lambda: None),
    }[how]
    with ThreadPoolExecutor(1) as pool:
        pulled = pool.submit(receiver.pull, KEY)
        with pytest.raises(error), sender.transfer.send(KEY, sender.cache, 0, length=40):
            run_layers(sender.cache, 0, random_tokens(20))
            eventually(lambda: receiver.cache.stats().used_pages > 0)
            if how == "cancel":
                write_tokens(sender.cache, 0, 20)
            stop()
        with pytest.raises(HandOffError, match="request 7 was cancelled"):
            pulled.result()
    assert receiver.is_empty() and stored_entries(folder) == 0


def test_a_killed_sender_is_a_timeout_and_can_be_replaced(store, store_location):
    receiver = Side(store)
    with python("-c", STALLING_SENDER, store_location, 300):
        eventually(lambda: stored_entries(store) == 2 + 2)
    started = time.monotonic()
    with pytest.raises(TimeoutError, match="only 2 parts .* within 0.2 s; its sender is slow"):
        receiver.pull(KEY, timeout=0.2)
    assert time.monotonic() - started < 5 and receiver.is_empty()
    with ThreadPoolExecutor(1) as pool:
        pulled = pool.submit(receiver.pull, KEY)  # starts on the dead sender's parts
        eventually(lambda: receiver.cache.stats().used_pages > 0)
        sent = Side(store).push(KEY, 50, seed=1)
        assert_array_equal(pulled.result(), sent)
    assert stored_entries(store) == 0


def test_what_nobody_collects_expires(store, store_location):
    Side(store, ttl=2).push(RequestKey(8))
    with python("-c", STALLING_SENDER, store_location, 2):
        eventually(lambda: store.exists("hand-off/request/0/7"))
    assert stored_entries(store) > 0
    time.sleep(2.01)
    assert stored_entries(store) == 0


def test_a_killed_receiver_uses_nothing_up(store, store_location):
    sent = Side(store).push(KEY)
    with python("-c", STALLING_RECEIVER, store_location) as child:
        assert child.stdout.readline() == "two parts are here\n"
    assert_array_equal(Side(store).pull(KEY, timeout=0), sent)
    assert stored_entries(store) == 0


@pytest.mark.parametrize("how", ["kill", "pause"])
def test_a_server_that_dies_fails_both_sides_and_a_retry_works(valkey_server, how):
    store = kvffi.open_store(valkey_server.url, timeout=1)
    sender, receiver = Side(store), Side(store)
    sender.cache.add_sequence(0)

    def break_the_server(layer):
        if layer == 1:
            eventually(lambda: receiver.cache.stats().used_pages > 0)
            getattr(valkey_server, how)()

    with ThreadPoolExecutor(1) as pool:
        pulled = pool.submit(receiver.pull, KEY)
        with (
            pytest.raises(kvffi.StoreError, match=valkey_server.url),
            sender.transfer.send(KEY, sender.cache, 0, length=37),
        ):
            run_layers(sender.cache, 0, random_tokens(37), break_the_server)
        assert isinstance(pulled.exception(timeout=5), kvffi.StoreError) and receiver.is_empty()
    valkey_server.start() if how == "kill" else valkey_server.resume()
    sender.manager.bind_sequence(KEY, sender.cache, 0)
    sender.transfer.push(KEY)
    assert_array_equal(receiver.pull(KEY), random_tokens(37))


@pytest.mark.parametrize(
    "options, error, match",
    [
        ({"model_id": "other", "max_tokens": 16}, kvffi.SnapshotError, "its model_id is .tiny."),
        ({"rope": kvffi.Rope()}, kvffi.SnapshotError, "its rope_mode"),
        ({"num_layers": 4}, kvffi.SnapshotError, "its num_layers"),
        ({"kv_dtype": "q4"}, kvffi.SnapshotError, "its kv_dtype"),
        ({"model_id": ""}, ValueError, "needs the cache's model_id"),
        ({"max_tokens": 16}, kvffi.CacheFullError, "the cache is full"),
        ({"max_bytes": 100}, kvffi.CacheFullError, "the request cache is full"),
    ],
)
def test_a_refused_request_stays_for_another_receiver(folder, options, error, match):
    sent = Side(folder, kv_dtype="q8").push(KEY)
    wrong = Side(folder, **{"kv_dtype": "q8", **options})
    with pytest.raises(error, match=match) as kept:
        wrong.pull(KEY)
    assert wrong.is_empty() and kept
    assert_array_equal(Side(folder, kv_dtype="q8").pull(KEY, timeout=0), sent)


def test_damage_to_any_entry_is_noticed(folder):
    sent, receiver = Side(folder).push(KEY), Side(folder)
    entries = [path for path in Path(str(folder)).glob("*.ttl") if path.stat().st_size > 1]
    assert len(entries) == 5
    for path in entries:
        sound, stamp = path.read_bytes(), path.stat().st_mtime_ns
        flipped = [
            sound[:i] + bytes([sound[i] ^ 1]) + sound[i + 1 :] for i in (0, 90, len(sound) - 1)
        ]
        for data in (*flipped, sound[:-1], b"", sound):
            path.write_bytes(data)
            os.utime(path, ns=(stamp, stamp))
            if data is not sound:
                with pytest.raises(kvffi.SnapshotError, match="request 7"):
                    receiver.pull(KEY)
                assert receiver.is_empty()
    assert_array_equal(receiver.pull(KEY), sent)


@pytest.mark.parametrize(
    "change, error, match",
    [
        (lambda store, key: store.delete(key), HandOffError, "lost part 1"),
        (
            lambda store, key: store.put(key, store.get(key[:-1] + "0"), ttl=100),
            kvffi.SnapshotError,
            "without tokens 0 to 37 of layer 1",
        ),
    ],
    ids=["evicted", "repeated"],
)
def test_a_missing_layer_is_noticed_without_waiting(folder, change, error, match):
    sender, receiver = Side(folder), Side(folder)
    sender.push(KEY)
    change(folder, sender.transfer._channel(KEY).current().key(1))
    with pytest.raises(error, match=match):
        receiver.pull(KEY, timeout=1000)
    assert receiver.is_empty()


def test_a_full_folder_keeps_no_part(tmp_path):
    store = kvffi.open_store(tmp_path / "small", max_bytes=25_000)
    with pytest.raises(kvffi.StoreError, match="does not fit"):
        Side(store).push(KEY)
    assert stored_entries(store) == 0


def test_bad_arguments_store_nothing(folder):
    side, unnamed = Side(folder), Side(folder, model_id="")
    for error, match, call in [
        (KeyError, "request 7", lambda: side.transfer.push(KEY)),
        (ValueError, "model_id", lambda: unnamed.push(KEY)),
        (ValueError, "start must be", lambda: side.push(KEY, start=38)),
        (TypeError, "DLPack", lambda: side.push(KEY, extras={"text": "a"})),
        (ValueError, "already bound", lambda: side.pull(KEY)),
        (ValueError, "timeout", lambda: side.pull(RequestKey(1), timeout=float("nan"))),
        (ValueError, "no tensors", lambda: side.transfer.push_tensors(KEY, [])),
        (TypeError, "RequestKey", lambda: side.transfer.cancel(7)),
        (ValueError, "ttl", lambda: kvffi.Transfer(folder, ttl=0)),
    ]:
        with pytest.raises(error, match=match):
            call()
        assert stored_entries(folder) == 0


def test_a_push_with_a_bad_argument_leaves_what_the_store_has(folder):
    sender, receiver, key = Side(folder), Side(folder), kvffi.PrefixKey(1)
    sent, transfer, good = sender.push(key), sender.transfer, random_tokens(2)
    for mistake in (
        lambda: transfer.push(key, extras={"tokens": [1, 2]}),
        lambda: transfer.push(key, extras={"strided": good[..., ::2]}),
        lambda: transfer.push_tensors(key, []),
        lambda: transfer.push_tensors(key, iter(["text"])),
        lambda: transfer.push_tensors(key, [good, good[:0]], start=8),
    ):
        with pytest.raises((TypeError, ValueError)):
            mistake()
    assert_array_equal(receiver.pull(key, timeout=0), sent)


def test_a_time_that_is_needed_cannot_be_none(folder):
    with pytest.raises(TypeError, match="ttl must be a number of seconds"):
        kvffi.Transfer(folder, ttl=None)
    with pytest.raises(ValueError, match="timeout must be"):
        kvffi.Transfer(folder).pull(KEY, timeout=None)
