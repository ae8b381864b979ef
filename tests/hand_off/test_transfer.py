"""Transfers that arrive."""

import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvffi
from hand_off.helpers import (
    DIM,
    HEADS,
    LAYERS,
    Side,
    as_bytes,
    random_tokens,
    run_layers,
    stored_entries,
    write_tokens,
)
from kvffi import PrefixKey, RequestKey
from kvffi.transfer import _protocol
from reference import read
from waiting import eventually

KEY, PREFIX = RequestKey(2**64 - 1, 3), PrefixKey(2**64 - 1, 3)
STORAGE = ["float16", "q8", ("q8", "q4")]


@pytest.mark.parametrize("kv_dtype", STORAGE)
def test_a_request_arrives_exactly_and_once(store, kv_dtype):
    sender, receiver = Side(store, kv_dtype=kv_dtype), Side(store, kv_dtype=kv_dtype, page_size=32)
    for count in (0, 16, 37):
        assert_array_equal(sender.push(KEY, count), receiver.pull(KEY, timeout=0, replace=True))
        assert stored_entries(store) == 0
    with pytest.raises(TimeoutError, match="did not arrive"):
        receiver.pull(KEY, timeout=0.01, replace=True)


def test_a_prefix_stays_until_it_is_cancelled(store):
    sender = Side(store)
    request, prefix = sender.push(KEY, seed=1), sender.push(PREFIX)
    for _ in range(2):
        assert_array_equal(Side(store).pull(PREFIX), prefix)
    assert_array_equal(Side(store).pull(KEY), request)
    assert [sender.transfer.cancel(PREFIX), sender.transfer.cancel(PREFIX)] == [True, False]
    assert stored_entries(store) == 0


@pytest.mark.parametrize("start", [0, 5])
def test_bytes_arrive_and_can_skip_a_prefix(store, rng, start):
    sender, receiver = Side(store), Side(store)
    arrays = [rng.normal(size=(2, 8)).astype(np.float32) for _ in range(3)]
    sender.manager.bind(KEY, sender.manager.add_batch(arrays), offset=32, size=32)
    own = [np.full(9, i, np.uint8) for i in range(3)]
    receiver.manager.bind(PREFIX, receiver.manager.add_batch(own), size=9)
    sender.transfer.push(KEY, start=start)
    with pytest.raises(TypeError, match="holds bytes; pull it without cache="):
        receiver.pull(KEY)
    if start:
        with pytest.raises(ValueError, match="leaves out its first 5 bytes"):
            receiver.transfer.pull(KEY)
    assert receiver.transfer.pull(KEY, prefix=PREFIX) == {}
    expected = [bytes([i] * start) + array[1].tobytes()[start:] for i, array in enumerate(arrays)]
    assert as_bytes(receiver.manager.query(KEY)) == expected and stored_entries(store) == 0


def test_a_tensor_leaves_while_the_next_is_computed(folder):
    def layers():
        for layer in range(3):
            yield np.full(4, layer, np.uint8)
            eventually(lambda layer=layer: stored_entries(folder) == 3 + layer)

    side = Side(folder)
    side.transfer.push_tensors(KEY, layers())
    side.transfer.pull(KEY)
    assert as_bytes(side.manager.query(KEY)) == [bytes([layer] * 4) for layer in range(3)]


def test_extras_keep_their_names_types_and_shapes(folder):
    extras = {
        "tokens": np.arange(3),
        'a "b"/é\n': np.float32([[1.5, 2]]),
        "__metadata__": np.zeros(0, bool),
        "importance": np.array(7, np.uint8),
    }
    Side(folder).push(KEY, extras={**extras, "half": np.ones(3, ml_dtypes.bfloat16)})
    receiver = Side(folder)
    pulled = receiver.transfer.pull(KEY, cache=receiver.cache)
    assert str(pulled.pop("half").dtype) == "bfloat16" and pulled.keys() == extras.keys()
    for name, array in extras.items():
        assert_array_equal(np.from_dlpack(pulled[name]), array, strict=True)


@pytest.mark.parametrize("kv_dtype, kept", [("float16", 21), ("q8", 16)])
@pytest.mark.parametrize("prefix", [5, PREFIX], ids=["sequence", "key"])
def test_a_sender_skips_the_tokens_that_the_receiver_has(folder, kv_dtype, kept, prefix):
    sender, receiver = Side(folder, kv_dtype=kv_dtype), Side(folder, kv_dtype=kv_dtype)
    sent = sender.push(KEY, 50, start=21)
    write_tokens(receiver.cache, 5, 10, seed=1)  # unlike the sender's, to tell whose are used
    for short in (None, 5):
        with pytest.raises(ValueError, match=f"leaves out its first {kept} tokens"):
            receiver.pull(KEY, prefix=short)
    write_tokens(receiver.cache, 5, 30, seed=2)
    receiver.manager.bind_sequence(PREFIX, receiver.cache, 5)
    own = read(receiver.cache, 5)
    pulled = receiver.pull(KEY, prefix=prefix)
    assert_array_equal(pulled, np.concatenate([own[:, :, :kept], sent[:, :, kept:]], axis=2))
    assert_array_equal(read(receiver.cache, 5), own)


def test_a_float_request_is_quantized_on_arrival(folder):
    Side(folder).push(KEY)
    assert_array_equal(Side(folder, kv_dtype="q8").pull(KEY), Side(folder, kv_dtype="q8").push(KEY))


@pytest.mark.parametrize("kv_dtype", STORAGE)
def test_each_layer_leaves_while_the_step_goes_on(store, kv_dtype):
    sender, receiver = Side(store, kv_dtype=kv_dtype), Side(store, kv_dtype=kv_dtype)
    sender.cache.add_sequence(0)
    layers_run = []

    def wait_for_the_layer(layer):
        layers_run.append(layer)
        eventually(lambda: stored_entries(store) == 2 + len(layers_run))

    with ThreadPoolExecutor(1) as pool:
        pulled = pool.submit(receiver.pull, KEY)
        with sender.transfer.send(KEY, sender.cache, 0, length=95):
            for count in (70, 25):  # parts meet at multiples of 64
                run_layers(sender.cache, 0, random_tokens(count, count), wait_for_the_layer)
            assert KEY not in receiver.manager
        assert_array_equal(pulled.result(), read(sender.cache, 0))


@pytest.mark.parametrize("kv_dtype", STORAGE)
@pytest.mark.parametrize("seed", range(8))
def test_what_arrives_is_the_sequence_after_any_history(folder, kv_dtype, seed):
    """Layers leave early, so undoing, popping and skipping layers must all be made up for."""
    rng, sender = np.random.default_rng(seed), Side(folder, kv_dtype=kv_dtype)
    cache = sender.cache
    write_tokens(cache, 0, rng.integers(30))
    with sender.transfer.send(KEY, cache, 0, length=70):
        for turn in range(100):
            left = 70 - cache.length(0)
            if turn >= 10 and left == 0:
                break
            count = int(min(left, rng.integers(1, 40)))
            tokens, action = random_tokens(count, turn), rng.integers(6) if left else 0
            if action == 0 and turn < 10:
                cache.pop(0, rng.integers(cache.length(0) + 1))
            elif action == 1:
                cache.write(0, *tokens)
            elif action == 2:
                with pytest.raises(ZeroDivisionError):
                    run_layers(cache, 0, tokens, lambda layer: 1 / (1 - layer))
            elif action == 3:
                with cache.forward([0], [count]):
                    cache.append(1, *tokens[:, 1])
            elif action == 4:
                with cache.forward([0], [count], tree=[-1] * count):
                    for layer in range(LAYERS):
                        cache.append(layer, *tokens[:, layer])
                cache.commit([0], [count - 1])
            else:
                run_layers(cache, 0, tokens)
    assert_array_equal(Side(folder, kv_dtype=kv_dtype).pull(KEY), read(cache, 0))


@pytest.mark.parametrize("kv_dtype", ["float16", "q8"])
def test_a_window_arrives_with_its_state(folder, kv_dtype):
    sides = [Side(folder, kv_dtype=kv_dtype, rope=kvffi.Rope()) for _ in range(2)]
    sender, receiver = sides
    sender.cache.add_sequence(0)
    sender.cache.enable_window(0, 24, sinks=3)
    with sender.transfer.send(KEY, sender.cache, 0, length=70, start=16):
        for seed in range(2):
            run_layers(sender.cache, 0, random_tokens(35, seed))
    receiver.pull(KEY)
    receiver.manager.fork_sequence(KEY, 0)
    for side in sides:
        run_layers(side.cache, 0, random_tokens(9))
    assert receiver.cache.length(0) == 24
    assert_array_equal(read(receiver.cache, 0), read(sender.cache, 0))


def test_latent_keys_and_importance_arrive(folder, rng):
    sender, receiver = (Side(folder, num_kv_heads=1, latent_dim=16) for _ in range(2))
    keys, importance = random_tokens(20)[0, :, :, :1], rng.random((LAYERS, 20, HEADS), np.float32)
    sender.cache.add_sequence(0)
    with sender.transfer.send(KEY, sender.cache, 0, length=18):
        sender.cache.write(0, keys)
        sender.cache.set_importance(0, importance)
    receiver.transfer.pull(KEY, cache=receiver.cache)
    receiver.manager.fork_sequence(KEY, 0)
    assert_array_equal(np.from_dlpack(receiver.cache.read(0)[0]), keys[:, :18])
    assert_array_equal(np.from_dlpack(receiver.cache.importance(0)), importance[:, :18])


def test_a_long_layer_goes_in_several_parts(folder):
    options = {"num_layers": 1, "max_tokens": 140_000}
    sender, receiver = Side(folder, **options), Side(folder, **options)
    keys = (np.arange(66_000 * HEADS * DIM) % 2039).astype(np.float16).reshape(1, -1, HEADS, DIM)
    sender.cache.add_sequence(0)
    with sender.transfer.send(KEY, sender.cache, 0, length=66_000):
        sender.cache.write(0, keys, keys)
    assert stored_entries(folder) == 3 + 2
    assert np.array_equal(
        receiver.pull(KEY).view(np.uint16), np.stack([keys, keys]).view(np.uint16)
    )


@pytest.mark.parametrize("entry_bytes", [64, 1000])  # the first divides a part's size
def test_a_large_part_goes_in_several_entries(folder, monkeypatch, entry_bytes):
    monkeypatch.setattr(_protocol, "ENTRY_BYTES", entry_bytes)
    sent = Side(folder).push(KEY, 3)
    assert_array_equal(Side(folder).pull(KEY), sent)
    assert stored_entries(folder) == 0


def test_of_racing_receivers_exactly_one_gets_a_request(store):
    sender, receivers = Side(store), [Side(store) for _ in range(4)]
    together, take = threading.Barrier(4, timeout=20), _protocol.Download.consuming

    def when_all_have_everything(download):
        together.wait()
        return take(download)

    with ThreadPoolExecutor(4) as pool, pytest.MonkeyPatch.context() as patch:
        patch.setattr(_protocol.Download, "consuming", when_all_have_everything)
        for seed in range(5):
            pulls = [pool.submit(receiver.pull, KEY) for receiver in receivers]
            sent = sender.push(KEY, seed=seed)
            (winner,) = [i for i, pull in enumerate(pulls) if pull.exception() is None]
            assert_array_equal(pulls.pop(winner).result(), sent)
            assert all(isinstance(pull.exception(), kvffi.HandOffError) for pull in pulls)
            receivers[winner].manager.release(KEY)
            assert all(receiver.is_empty() for receiver in receivers)
    assert stored_entries(store) == 0
