"""Recurrent states in snapshots, stores and hand-offs."""

import itertools
import json

import numpy as np
import pytest

import kvffi
from kvffi import _snapshot
from kvffi.cli import main
from kvffi.stores._survey import survey
from reference import make_cache
from states.hybrid import (
    STATES,
    check,
    checkpoints,
    count_sets,
    decode,
    hybrid_cache,
    prefill,
    serve,
    step,
    text,
)

TEXT, KEY = text(700), kvffi.RequestKey(1)
SETTINGS = {
    "plain": {},
    "q8": {"kv_dtype": "q8"},
    "windows": {"layers": [kvffi.Layer(), kvffi.Layer(window=20)]},
}


@pytest.fixture(params=SETTINGS)
def make(request, device):
    return lambda **options: hybrid_cache(device=device, **SETTINGS[request.param], **options)


def goes_on(cache, seq, length):
    step(cache, {seq: [7]})
    check(cache, seq, [*TEXT[:length], 7])


@pytest.mark.parametrize("length", [0, 64, 333])
def test_a_snapshot_has_the_states_at_its_end(make, tmp_path, length):
    cache, other = make(), make(page_size=32)
    prefill(cache, 0, TEXT[:length])
    cache.save(0, tmp_path / "file", durable=False)
    other.load(0, tmp_path / "file")
    assert checkpoints(other, 0) == [length][: length > 0]
    goes_on(other, 0, length)


def test_a_snapshot_with_its_tokens_brings_its_checkpoints(make, tmp_path):
    cache, other = make(), make()
    prefill(cache, 0, TEXT[:100])
    decode(cache, 0, TEXT[100:150])
    cache.save(0, tmp_path / "file", tokens=TEXT, durable=False)
    other.load(0, tmp_path / "file")
    other.remove_sequence(0)
    assert [serve(other, [*TEXT[:n], 1]) for n in (95, 150)] == [64, 128]


def test_a_chat_that_is_saved_at_each_turn_piles_up_no_checkpoints(tmp_path):
    cache, path = hybrid_cache(), tmp_path / "file"
    prefill(cache, 0, TEXT[:100])
    for turn in range(1, 6):
        cache.save(turn - 1, path, tokens=TEXT, durable=False)
        cache.clear()
        cache.load(turn, path)
        step(cache, {turn: TEXT[100 * turn : 100 * turn + 20]})
        decode(cache, turn, TEXT[100 * turn + 20 : 100 * turn + 100])
        assert len(checkpoints(cache, turn)) <= 4
        assert 100 * turn - 48 < serve(cache, [*TEXT[: 100 * turn], 1])


def test_large_states_cross_devices(device, tmp_path, rng):
    states = [kvffi.State((700, 1001)), kvffi.State((3,), "float16")]
    values = [rng.normal(size=state.shape).astype(state.dtype) for state in states]
    caches = [hybrid_cache(states=states, device=own) for own in ("cpu", device, "cpu")]
    caches[0].add_sequence(0)
    caches[0].write(0, *np.zeros((2, 2, 5, 2, 32), np.float16))
    caches[0].write_states(0, values)
    for source, target in itertools.pairwise(caches):
        source.save(0, tmp_path / "file", durable=False)
        target.load(0, tmp_path / "file")
    for got, want in zip(caches[2].read_states(0), values, strict=True):
        np.testing.assert_array_equal(np.from_dlpack(got), want)


def test_a_snapshot_fits_only_a_cache_with_the_same_states(tmp_path):
    hybrid, plain = hybrid_cache(), make_cache(model_id="hybrid")
    prefill(hybrid, 0, TEXT[:40])
    plain.add_sequence(0)
    for source, target in [
        (hybrid, plain),
        (plain, hybrid),
        (hybrid, hybrid_cache(states=STATES[:2])),
    ]:
        source.save(0, tmp_path / "file", durable=False)
        with pytest.raises(kvffi.SnapshotError, match="its list of states is"):
            target.load(1, tmp_path / "file")


def test_tokens_without_states_make_no_snapshot(tmp_path):
    cache = hybrid_cache()
    prefill(cache, 0, TEXT[:40])
    (tmp_path / "entry").write_bytes(_snapshot.encode(cache, 0, 0, 32))
    with pytest.raises(kvffi.SnapshotError, match="lacks the recurrent states"):
        cache.load(1, tmp_path / "entry")
    cache.write(0, *cache.read(0))
    with pytest.raises(ValueError, match="no recurrent states at a length of 80"):
        cache.save(0, tmp_path / "file")


def test_a_damaged_state_is_noticed_and_leaves_nothing(tmp_path):
    cache = hybrid_cache()
    prefill(cache, 0, TEXT[:60])
    cache.save(0, path := tmp_path / "file", tokens=TEXT, durable=False)
    cache.clear()
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    with pytest.raises(kvffi.SnapshotError, match="does not match its checksum"):
        cache.load(0, path)
    assert count_sets(cache) == (0, 0)


def restarted(make, store, **options):
    cache = make()
    return cache, kvffi.PrefixStore(cache, store, **options)


@pytest.mark.parametrize("spill", [False, True])
def test_a_store_serves_a_restarted_process(make, tmp_path, spill):
    cache, host = restarted(make, tmp_path, spill=spill)
    serve(cache, TEXT[:400], answer=TEXT[400:470], host=host)
    assert host.flush()
    host.close()
    for length, hit in [(470, 448), (440, 384), (383, 0)]:
        cache, host = restarted(make, tmp_path)
        assert prefill(cache, 0, [*TEXT[:length], 1], host)[0] == hit


def test_a_store_learns_where_prompts_part(any_store):
    hits = []
    for user in range(3):
        cache, host = restarted(hybrid_cache, any_store)
        hits.append(serve(cache, TEXT[:210] + [user] * 150, host=host))
    assert hits == [0, 0, 192]


def test_a_store_goes_on_from_a_hit_in_memory(tmp_path):
    cache, host = restarted(hybrid_cache, tmp_path)
    serve(cache, TEXT[:300], host=host)
    cache, host = restarted(hybrid_cache, tmp_path)
    serve(cache, TEXT[:100])
    assert serve(cache, TEXT[:300], host=host) == 256
    assert host.stats().loaded_tokens == 256 - 64


def test_a_store_keeps_caches_with_and_without_states_apart(tmp_path):
    cache, host = restarted(hybrid_cache, tmp_path)
    serve(cache, TEXT[:300], host=host)
    for states in (None, STATES[:1]):
        other = kvffi.PrefixStore(hybrid_cache(states=states), tmp_path)
        assert other.add_sequence(0, tokens=TEXT) == 0 == other.stats().damaged_entries


def state_entries(folder):
    return [path for path in folder.rglob("*.kv") if b"state_lengths" in path.read_bytes()]


def test_damaged_states_in_a_store_cost_only_time(tmp_path):
    cache, host = restarted(hybrid_cache, tmp_path)
    serve(cache, TEXT[:200], host=host)
    (entry,) = state_entries(tmp_path)
    entry.write_bytes(entry.read_bytes()[:-1] + b"\xff")
    for hit, damaged in [(0, 1), (160, 0)]:
        cache, host = restarted(hybrid_cache, tmp_path)
        assert serve(cache, TEXT[:200], host=host) == hit
        assert host.stats().damaged_entries == damaged


def test_a_survey_reaches_tokens_only_up_to_a_checkpoint(tmp_path):
    cache, host = restarted(hybrid_cache, tmp_path)
    serve(cache, TEXT[:200], host=host)
    found = survey(kvffi.open_store(tmp_path))
    totals = found.models["hybrid"]
    assert (totals.entries, totals.tokens, totals.reachable_tokens) == (7, 192, 160)
    assert found.other_entries == 0


def test_the_command_line(tmp_path, capsys):
    cache = hybrid_cache()
    prefill(cache, 0, TEXT[:60])
    cache.save(0, path := str(tmp_path / "file"), tokens=TEXT, durable=False)
    assert main(["inspect", "--json", path]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["metadata"]["states"] == "float32[3,5];float16[4];bfloat16[2,1,3]"
    assert (found["metadata"]["format_version"], found["metadata"]["state_lengths"]) == (
        3,
        [32, 60],
    )
    assert found["tensors"]["state.2"] == {"dtype": "BF16", "shape": [2, 2, 1, 3]}


def pulled(folder, cache, manager=None, **options):
    manager = manager or kvffi.KvCacheManager()
    kvffi.Transfer(folder, manager=manager).pull(KEY, cache=cache, timeout=0, **options)
    length = manager.fork_sequence(KEY, 0)
    manager.clear()
    return length


@pytest.mark.parametrize("steps", [[333], [100, 333], [333, 334, 352, 400]])
def test_a_hand_off_has_the_states_at_its_length(make, tmp_path, steps):
    sender, receiver = make(), make()
    sender.add_sequence(0)
    with kvffi.Transfer(tmp_path).send(KEY, sender, 0, length=333):
        for end in steps:
            step(sender, {0: TEXT[sender.length(0) : end]})
    assert pulled(tmp_path, receiver) == 333
    goes_on(receiver, 0, 333)
    assert count_sets(receiver) == (1, 0)


def test_a_hand_off_skips_the_receivers_prefix(tmp_path):
    sender, receiver, manager = hybrid_cache(), hybrid_cache(), kvffi.KvCacheManager()
    prefill(sender, 0, TEXT[:200])
    prefill(receiver, 1, TEXT[:64])
    manager.bind_sequence(prefix := kvffi.PrefixKey(1), receiver, 1)
    stats = receiver.stats()
    assert manager.stats().bytes == 64 * stats.bytes_per_token + stats.state_bytes_per_sequence
    with kvffi.Transfer(tmp_path).send(KEY, sender, 0, start=64, length=200):
        pass
    assert pulled(tmp_path, receiver, manager=manager, prefix=prefix) == 200
    goes_on(receiver, 0, 200)


def test_a_hand_off_needs_a_step_to_end_at_its_length(tmp_path):
    sender, transfer = hybrid_cache(), kvffi.Transfer(tmp_path)
    sender.add_sequence(0)
    with (
        pytest.raises(ValueError, match="no recurrent states at a length of 50"),
        transfer.send(KEY, sender, 0, length=50),
    ):
        step(sender, {0: TEXT[:60]})
    with (
        pytest.raises(ValueError, match="length of 50: sequence 0 has no checkpoint"),
        transfer.send(KEY, sender, 0, length=50),
    ):
        pass
    assert not list(tmp_path.rglob("*.ttl"))
