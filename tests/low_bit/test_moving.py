"""Sequences in r4, r3 and r2 on their way through forks, files, stores and hand-offs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvffi
from kvffi import Layer, _snapshot
from kvffi.stores._survey import survey
from kvffi.transfer import _sending
from low_bit.rotated import records_of
from reference import fill, make_cache, normal, random_kv, stored, wide
from snapshots.test_safety import rewrite

KEY = kvffi.RequestKey(1)
LENGTHS = [10, 64, 95, 96, 128, 150, 250]
WINDOWS = {"layers": [Layer(window=70), Layer()]}


def cache_for(kv_dtype=("r4", "r3"), **options):
    return make_cache(**{"kv_dtype": kv_dtype, "model_id": "m", "max_tokens": 4096, **options})


def run(cache, seq, kv):
    q = normal(np.random.default_rng(1), (kv.shape[2], 4, 32))
    with cache.forward([seq], [kv.shape[2]]):
        return np.stack([wide(cache.attention(layer, q, *kv[:, layer])) for layer in range(2)])


def assert_go_on_alike(first, second, whole=True):
    """Each is a cache and a sequence."""
    for count in (1, 40, 1, 70):
        if whole:
            assert bytes(_snapshot.encode(*first)) == bytes(_snapshot.encode(*second))
        kv = random_kv(np.random.default_rng(count), first[0], count)
        assert_array_equal(run(*first, kv), run(*second, kv))


def received(transfer, manager, cache):
    transfer.pull(KEY, cache=cache, timeout=0)
    manager.fork_sequence(KEY, 0)
    return cache, 0


@pytest.fixture
def channel(tmp_path):
    manager = kvffi.KvCacheManager()
    return kvffi.Transfer(tmp_path / "parts", manager=manager), manager


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("pop", [0, 9, 45])
def test_a_snapshot_goes_on_as_its_sequence(rng, tmp_path, length, pop):
    source, target = cache_for(), cache_for(page_size=128)
    fill(rng, source, 0, length + pop)
    source.pop(0, pop)
    source.save(0, tmp_path / "file", durable=False)
    target.load(0, tmp_path / "file")
    assert_go_on_alike((source, 0), (target, 0))


@pytest.mark.parametrize("page_size", [64, 192])
@pytest.mark.parametrize(("size", "sinks"), [(200, 0), (200, 4), (150, 70), (20, 0), (20, 4)])
def test_a_snapshot_of_a_sliding_window(rng, tmp_path, size, sinks, page_size):
    source = cache_for(page_size=page_size)
    source.add_sequence(0)
    source.enable_window(0, size, sinks=sinks)
    for count in (70, 140, 61, 130, 47):
        fill(rng, source, 0, count)
        source.save(0, tmp_path / "file", durable=False)
        target = cache_for()
        target.load(0, tmp_path / "file")
        source.fork_sequence(0, count)
        assert_array_equal(stored(source, 0), stored(target, 0))
        assert_go_on_alike((source, count), (target, 0))


@pytest.mark.parametrize("options", [{}, WINDOWS], ids=["full", "windows"])
@pytest.mark.parametrize("length", [70, 560, 600])
def test_a_float_snapshot_is_quantized_as_it_loads(rng, tmp_path, length, options):
    plain, direct, loaded = (cache_for(name, **options) for name in (None, "r4", "r4"))
    kv = fill(rng, plain, 0, length)
    direct.add_sequence(0)
    direct.write(0, *kv)
    plain.save(0, tmp_path / "file", durable=False)
    loaded.load(0, tmp_path / "file")
    assert_go_on_alike((direct, 0), (loaded, 0), whole=not options)


@pytest.mark.parametrize("sent_as", ["r4", None])
@pytest.mark.parametrize("length", LENGTHS)
def test_a_hand_off_in_many_parts(rng, channel, monkeypatch, length, sent_as):
    monkeypatch.setattr(_sending, "_LEAST_PART_BYTES", 1)
    monkeypatch.setattr(_sending, "_MOST_PART_BYTES", 1)
    sender, direct = cache_for(sent_as), cache_for("r4")
    kv = random_kv(rng, sender, length)
    for cache in (sender, direct):
        cache.add_sequence(0)
    with channel[0].send(KEY, sender, 0, length=length):
        for start in range(0, length, 48):
            run(sender, 0, kv[:, :, start : start + 48])
    direct.write(0, *kv)
    assert_go_on_alike((direct, 0), received(*channel, cache_for("r4")))


def test_a_hand_off_with_freed_windows(rng, channel):
    sender = cache_for(**WINDOWS)
    sender.add_sequence(0)
    with channel[0].send(KEY, sender, 0, length=650):
        run(sender, 0, random_kv(rng, sender, 650))
    assert_go_on_alike((sender, 0), received(*channel, cache_for(**WINDOWS)))


@pytest.mark.parametrize("length", [640, 672, 700])
def test_a_float_sender_may_start_a_window_inside_a_record(rng, channel, length):
    sender, direct = cache_for(None, **WINDOWS), cache_for("r4", **WINDOWS)
    kv = random_kv(rng, sender, length)
    for cache in (sender, direct):
        cache.add_sequence(0)
    with channel[0].send(KEY, sender, 0, length=length):
        run(sender, 0, kv)
    direct.write(0, *kv)
    assert_go_on_alike((direct, 0), received(*channel, cache_for("r4", **WINDOWS)), whole=False)


def test_a_hand_off_without_a_tail_keeps_its_records(rng, channel):
    sender, receiver = cache_for(), cache_for()
    fill(rng, sender, 0, 200)
    sender.pop(0, 60)
    with channel[0].send(KEY, sender, 0, length=140):
        pass
    assert_go_on_alike((sender, 0), received(*channel, receiver))


@pytest.mark.parametrize("options", [{}, WINDOWS], ids=["full", "windows"])
@pytest.mark.parametrize("length", [65, 200, 600])
def test_a_hit_in_a_store_is_as_one_in_memory(rng, tmp_path, length, options):
    first, second = cache_for(**options), cache_for(**options)
    first.add_sequence(9, tokens=range(length))
    run(first, 9, random_kv(rng, first, length))
    kvffi.PrefixStore(first, tmp_path).publish(9, range(length))
    hit = kvffi.PrefixStore(second, tmp_path).add_sequence(0, tokens=range(length))
    assert hit == first.add_sequence(0, tokens=range(length)) == length // 64 * 64
    assert_go_on_alike((first, 0), (second, 0), whole=not options)


def test_a_damaged_entry_ends_a_hit(rng, tmp_path):
    first, second = cache_for(), cache_for()
    fill(rng, first, 0, 200)
    kvffi.PrefixStore(first, tmp_path).publish(0, range(200))
    (entry,) = (path for path in tmp_path.glob("*.kv") if b'"start":"64"' in path.read_bytes())
    data = entry.read_bytes()
    entry.write_bytes(data[:-99] + bytes([data[-99] ^ 1]) + data[-98:])
    prefixes = kvffi.PrefixStore(second, tmp_path)
    assert prefixes.add_sequence(0, tokens=range(200)) == 64
    assert prefixes.stats().damaged_entries == 1
    assert_array_equal(stored(second, 0), stored(first, 0)[:, :, :64])
    assert survey(kvffi.open_store(tmp_path)).models["m"].reachable_tokens == 64


def test_sharers_of_a_page_do_not_change_what_the_others_read(rng):
    cache = cache_for()
    kv = fill(rng, cache, 0, 130)
    cache.publish(0, range(130))
    for seq, position in [(1, None), (2, 100), (3, 8)]:
        cache.fork_sequence(0, seq, position=position)
    cache.add_sequence(4, tokens=range(130))
    before = {seq: stored(cache, seq) for seq in range(5)}
    assert_array_equal(before[2][:, :, 64:], kv[:, :, 64:100])
    assert_array_equal(before[4][:, :, :16], kv[:, :, :16])
    for seq in range(5):
        cache.pop(seq, 5)
        fill(rng, cache, seq, 200)
        cache.remove_sequence(seq)
        for other in range(seq + 1, 5):
            assert_array_equal(stored(cache, other), before[other])
    assert cache.stats().unquantized_bytes == cache.stats().unquantized_bytes_per_sequence // 7


def test_an_undone_step_keeps_the_tail(rng):
    cache = cache_for()
    fill(rng, cache, 0, 130)
    cache.fork_sequence(0, 1)
    for pop in (0, 30):
        cache.pop(0, pop)
        before = stored(cache, 0)
        with pytest.raises(InterruptedError), cache.forward([0], [200]):
            raise InterruptedError
        assert_array_equal(stored(cache, 0), before)


@pytest.mark.parametrize(("change", "pages"), [(0, 2), (1e-3, 3)])
def test_equal_pages_are_shared_only_if_their_first_tiles_are_equal(rng, change, pages):
    cache = cache_for("r2", dtype="float32")
    kv = fill(rng, cache, 0, 128)
    kv[0, 0, 0, 0, 0] += change / 1000
    cache.add_sequence(1)
    cache.write(1, *kv)
    assert_array_equal(records_of(cache, 0, "k"), records_of(cache, 1, "k"))
    for seq in (0, 1):
        cache.publish(seq, range(128))
    assert cache.stats().used_pages == pages
    assert_array_equal(stored(cache, 1)[:, :, :16], kv[:, :, :16])


@pytest.mark.parametrize(
    ("length", "change", "message"),
    [
        (100, {"tail": "64"}, "its tail does not fit"),
        (70, {"tail": "63"}, "its tail does not fit"),
        (70, {"start": "16"}, "damaged"),
        (70, {"format_version": "1"}, "damaged"),
        (70, {"k_dtype": "r3"}, "its kv_dtype"),
    ],
)
def test_a_file_that_contradicts_itself(rng, tmp_path, length, change, message):
    cache = cache_for(num_layers=1, num_kv_heads=1)
    fill(rng, cache, 0, length)
    cache.save(0, tmp_path / "file", durable=False)
    rewrite(tmp_path / "file", lambda header: header["__metadata__"].update(change))
    with pytest.raises(kvffi.SnapshotError, match=message):
        cache.load(1, tmp_path / "file")


def test_a_snapshot_right_after_a_small_window_is_enabled(rng, tmp_path):
    cache, other = cache_for(), cache_for()
    fill(rng, cache, 0, 85)
    cache.enable_window(0, 90, sinks=70)
    cache.save(0, tmp_path / "file", durable=False)
    other.load(0, tmp_path / "file")
    assert_go_on_alike((cache, 0), (other, 0))
