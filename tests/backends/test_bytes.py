"""Every backend stores the CPU's bytes, so what one saves or sends, any other takes."""

import numpy as np
import pytest

import kvffi
from gpu import cache_on
from reference import fill, random_kv, stored, to_numpy, wide

STORAGE = [None, "q8", "q4", ("q8", "q4")]


def saved(cache, path, seq=0):
    cache.save(seq, path, durable=False)
    return path.read_bytes()


def awkward_kv(rng, cache, tokens):
    """With wide and narrow channels, offsets, constant tiles and tokens that are not finite."""
    kv = random_kv(rng, cache, tokens)
    wider = wide(kv) * 10.0 ** rng.uniform(-6, 3, kv.shape[-1]) + rng.choice(
        [0, 0, 90], kv.shape[-1]
    )
    wider[:, :, 16:32] = [[[[[0]]], [[[-3]]]]]
    wider[:, 0, [32, 37], 0, 0] = np.inf
    wider[:, 1, 48:64, 1, -1] = np.nan
    return wider.astype(kv.dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kv_dtype", STORAGE, ids=str)
@pytest.mark.parametrize("size", [9, 40, 80, 256])
def test_files_equal_the_cpus_however_tokens_arrived(device, rng, tmp_path, dtype, kv_dtype, size):
    cpu, own = (
        cache_on(d, dtype=dtype, kv_dtype=kv_dtype, head_dim=size, max_tokens=256)
        for d in ("cpu", device)
    )
    kv = awkward_kv(rng, cpu, 90)
    for cache in (cpu, own):
        cache.add_sequence(0)
    cpu.write(0, *kv)
    own.write(0, *kv[:, :, :5])
    for rows in np.s_[5:6, 6:70, 70:]:
        with own.forward([0], [kv[:, :, rows].shape[2]]):
            for layer in range(2):
                own.append(layer, *kv[:, layer, rows])
    want = saved(cpu, tmp_path / "cpu")
    assert saved(own, tmp_path / "own") == want
    own.load(1, tmp_path / "cpu")
    assert saved(own, tmp_path / "again", seq=1) == want
    # A processor with no fused multiply-add rounds a code's value differently in the last place.
    np.testing.assert_allclose(
        stored(own, 1), stored(cpu, 0), rtol=2**-7 if kv_dtype else 0, atol=1e-6
    )


@pytest.mark.parametrize("kv_dtype", [None, "q4"])
def test_a_window_that_has_slid(device, rng, tmp_path, kv_dtype):
    cpu, own = (cache_on(d, kv_dtype=kv_dtype, page_size=32) for d in ("cpu", device))
    kv = random_kv(rng, cpu, 200)
    for cache in (cpu, own):
        cache.add_sequence(0)
        cache.enable_window(0, 50, sinks=5)
        cache.write(0, *kv)
    assert saved(own, tmp_path / "own") == saved(cpu, tmp_path / "cpu")
    own.load(1, tmp_path / "cpu")
    np.testing.assert_array_equal(stored(own, 1), stored(own, 0))


@pytest.mark.parametrize(("kv_dtype", "page_size"), [(None, 3), ("q8", 16)])
def test_a_sequence_longer_than_any_buffer_or_list(device, rng, tmp_path, kv_dtype, page_size):
    options = {"num_layers": 1, "num_kv_heads": 1, "head_dim": 16, "max_tokens": 6000}
    cpu, own = (
        cache_on(d, **options, kv_dtype=kv_dtype, page_size=page_size) for d in ("cpu", device)
    )
    fill(rng, own, 0, 2500)
    own.save(0, tmp_path / "own")
    for cache in (cpu, own):
        cache.load(1, tmp_path / "own")
        assert saved(cache, tmp_path / "again", seq=1) == (tmp_path / "own").read_bytes()
    np.testing.assert_allclose(stored(own, 0), stored(cpu, 1), rtol=2**-10)


@pytest.mark.parametrize("kv_dtype", [None, "q8"])
@pytest.mark.parametrize("inward", [False, True])
def test_prefixes_pass_through_a_store(device, rng, tmp_path, kv_dtype, inward):
    devices = ("cpu", device) if inward else (device, "cpu")
    source, target = (
        cache_on(d, kv_dtype=kv_dtype, model_id="m", rope=kvffi.Rope()) for d in devices
    )
    fill(rng, source, 0, 300)
    with kvffi.open_store(tmp_path) as store:
        kvffi.PrefixStore(source.cache, store).publish(0, range(300))
        count = kvffi.PrefixStore(target.cache, store).add_sequence(0, tokens=range(300))
    assert count >= 256
    np.testing.assert_allclose(stored(target, 0), stored(source, 0)[:, :, :count], rtol=2**-10)


@pytest.mark.parametrize("kv_dtype", [None, "q8"])
@pytest.mark.parametrize("inward", [False, True])
def test_a_hand_off_while_the_sender_computes(device, rng, tmp_path, kv_dtype, inward):
    devices = ("cpu", device) if inward else (device, "cpu")
    source, target = (cache_on(d, kv_dtype=kv_dtype, model_id="m") for d in devices)
    manager, key = kvffi.KvCacheManager(), kvffi.RequestKey(1)
    transfer, kv = kvffi.Transfer(tmp_path, manager=manager), random_kv(rng, source, 100)
    source.add_sequence(0)
    with transfer.send(key, source.cache, 0, length=100):
        for rows in np.s_[:70, 70:]:
            with source.forward([0], [kv[:, :, rows].shape[2]]):
                for layer in range(2):
                    source.append(layer, *kv[:, layer, rows])
    transfer.pull(key, cache=target.cache, timeout=0)
    manager.fork_sequence(key, 0)
    assert saved(target, tmp_path / "received") == saved(source, tmp_path / "sent")


def test_a_prefix_is_reused_and_its_pages_are_shared(device, rng):
    cache = cache_on(device)
    kv = fill(rng, cache, 0, 50)
    cache.publish(0, range(50))
    assert cache.add_sequence(1, tokens=range(50)) == 48
    assert cache.stats().used_pages == 4
    np.testing.assert_array_equal(to_numpy(cache.read(1)[1]), kv[1, :, :48])


@pytest.mark.parametrize("kv_dtype", [None, "q8"])
def test_a_file_of_other_float_types_loads(device, rng, tmp_path, kv_dtype):
    source = cache_on("cpu", kv_dtype=("float32", "bfloat16"))
    fill(rng, source, 0, 40)
    source.save(0, tmp_path / "file")
    cpu, own = (cache_on(d, kv_dtype=kv_dtype) for d in ("cpu", device))
    for cache in (cpu, own):
        cache.load(0, tmp_path / "file")
    assert saved(own, tmp_path / "own") == saved(cpu, tmp_path / "cpu")
