"""What earlier releases stored must keep opening."""

import os
import shutil
import time

import numpy as np
import pytest

import kvffi
from compatibility.written import (
    STORAGE,
    V1,
    V2,
    V2_LENGTH,
    V2_SPAN,
    V2_STORAGE,
    cache_for,
    contents,
    copy_of,
    layered_cache,
    layered_contents,
)
from kvffi.stores._survey import survey
from reference import relative_error, stored, wide


def assert_holds(cache, seq, name, tokens=slice(None)):
    assert (
        relative_error(stored(cache, seq), wide(contents(name))[:, :, tokens]) <= STORAGE[name][1]
    )


def assert_loads_whole(cache, path, tokens, folder):
    """Nothing of a file is lost if the sequence gives the same bytes again."""
    cache.load(0, path)
    cache.save(0, folder / "again", tokens=range(tokens), salt="salt", durable=False)
    assert (folder / "again").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", STORAGE)
def test_snapshots(name, tmp_path):
    cache, windowed = cache_for(name), name == "q8-q4"
    assert_loads_whole(
        cache, V1 / "snapshots" / f"{name}{'-window' * windowed}.safetensors", 37, tmp_path
    )
    tokens = np.r_[:17, 25:37] if windowed else np.r_[:37]
    assert_holds(cache, 0, name, tokens)
    np.testing.assert_array_equal(wide(cache.importance(0)), np.ones((2, len(tokens), 2)))
    assert cache.add_sequence(1, tokens=range(37), salt="salt") == (16 if windowed else 32)


@pytest.mark.parametrize("name", STORAGE)
def test_prefixes_in_a_store(name, tmp_path, isa):
    cache = cache_for(name)
    prefixes = kvffi.PrefixStore(cache, copy_of("prefixes", tmp_path))
    assert prefixes.add_sequence(0, tokens=range(37), salt="salt") == 32
    assert_holds(cache, 0, name, slice(32))


def test_a_folder_keeps_its_limit(tmp_path):
    with pytest.raises(kvffi.StoreError, match="limit of 1,000,000"):
        kvffi.open_store(copy_of("prefixes", tmp_path)).put("key", bytes(2_000_000))


def test_hand_offs_in_a_store(tmp_path):
    folder, cache = copy_of("hand-offs", tmp_path), cache_for("q8")
    for entry in folder.iterdir():  # a file's time is its expiry, which git does not keep
        os.utime(entry, (time.time() + 600,) * 2)
    transfer = kvffi.Transfer(folder, manager=kvffi.KvCacheManager())
    extras = transfer.pull(kvffi.RequestKey(1), cache=cache, timeout=0)
    assert np.from_dlpack(extras["prompt"]).tolist() == list(range(37))
    transfer.manager.fork_sequence(kvffi.RequestKey(1), 0)
    assert_holds(cache, 0, "q8")

    transfer.pull(kvffi.PrefixKey(2, model=3), timeout=0)
    views = transfer.manager.query(kvffi.PrefixKey(2, model=3))
    assert [np.from_dlpack(view).tobytes() for view in views] == [b"keys", b"vals"]


def test_a_sharded_snapshot():
    with kvffi.disco.Session(shards=2) as session:
        parts = session.call("tests.written.part")
        kvffi.disco.ShardedCache(session, parts, model_id="tiny").load(0, V1 / "sharded")
        for rank in range(2):
            assert_holds(parts.debug_get_from_remote(rank), 0, "q8")


def assert_holds_layers(cache, seq, length=V2_LENGTH, error=1e-3):
    assert cache.length(seq) == length
    for layer, first in enumerate([32, 0, 32]):  # a window may have freed those before
        for got, want in zip(
            cache.read(seq, start=first, layer=layer), layered_contents(layer), strict=True
        ):
            assert relative_error(got, wide(want[first:length])) < error


@pytest.mark.parametrize("kv_dtype", V2_STORAGE)
def test_snapshots_of_format_2(kv_dtype, tmp_path):
    cache = layered_cache(kv_dtype)
    assert_loads_whole(cache, V2 / f"{kv_dtype}.safetensors", V2_LENGTH, tmp_path)
    assert_holds_layers(cache, 0, error=STORAGE[kv_dtype][1])
    ends_in_span = range(V2_SPAN[1] - 9)
    assert cache.add_sequence(1, tokens=ends_in_span, salt="salt") == V2_SPAN[0] // 16 * 16


def test_a_store_of_format_2(tmp_path):
    cache = layered_cache("float16")
    folder = shutil.copytree(V2 / "store", tmp_path / "store")
    for entry in folder.glob("*.ttl"):
        os.utime(entry, (time.time() + 600,) * 2)
    prefixes = kvffi.PrefixStore(cache, folder)
    assert prefixes.add_sequence(0, tokens=range(300), salt="salt") == 288
    transfer = kvffi.Transfer(folder, manager=kvffi.KvCacheManager())
    transfer.pull(kvffi.RequestKey(1), cache=cache, timeout=0)
    transfer.manager.fork_sequence(kvffi.RequestKey(1), 1)
    assert_holds_layers(cache, 0, 288)  # a store has only whole chunks
    assert_holds_layers(cache, 1)


@pytest.mark.parametrize(
    ("kept", "tokens"), [(V1 / "prefixes", 32 * len(STORAGE)), (V2 / "store", 288)], ids=["1", "2"]
)
def test_every_kept_chunk_can_be_reached(kept, tokens, tmp_path):
    (held,) = survey(kvffi.open_store(shutil.copytree(kept, tmp_path / "store"))).models.values()
    assert held.reachable_tokens == held.tokens == tokens
