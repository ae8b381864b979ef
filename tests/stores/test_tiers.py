"""A list of stores, fastest first, and what `kvffi store` says of one."""

import json

import pytest

import kvffi
from kvffi.cli import main
from kvffi.prefixes import _tier
from kvffi.stores._survey import survey
from layered import GEMMA, MIXED, Model, text
from reference import read
from stores.prompts import OwnStore, compute, contents, hit, new_cache, prompt, publish


@pytest.mark.parametrize("spill", [False, True])
def test_each_tier_adds_what_it_has_and_hits_are_copied_up(tmp_path, valkey_server, spill):
    tiers = [kvffi.open_store("memory://"), tmp_path, valkey_server.url]
    for store, length in zip(tiers, (32, 96, 192), strict=True):
        publish(store, 1, length)
    cache = new_cache()
    prefixes = kvffi.PrefixStore(cache.cache, tiers, spill=spill, timeout=60)
    assert prefixes.add_sequence(0, tokens=prompt(1, 256)) == 192
    assert read(cache, 0).tobytes() == contents(1, 192).tobytes()
    assert not spill or prefixes.flush()
    stats = prefixes.stats()
    assert stats == kvffi.PrefixStats(hits=1, loaded_tokens=192, stored_tokens=256)
    assert [(tier.store, tier.hit_tokens, tier.spilled_tokens) for tier in stats.tiers] == [
        ("memory://", 32, 160),
        (str(tmp_path), 64, 96),
        (valkey_server.url, 96, 0),
    ]
    assert [hit(store, 1, 192) for store in tiers] == [192] * 3


def test_windows_are_copied_up(tmp_path):
    memory, tokens = kvffi.open_store("memory://"), text(700)
    for store, length in [(tmp_path, 0), ([memory, tmp_path], 672), (memory, 672)]:
        model = Model(MIXED)
        prefixes = kvffi.PrefixStore(model.real, store, timeout=60)
        assert model.prefill(0, tokens, prefixes, check=length > 0) == length
        if not length:
            prefixes.publish(0, tokens)


def test_a_failing_tier_is_passed_over_with_one_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(_tier, "_REST_SECONDS", 0)
    failing, cache = OwnStore(), new_cache()
    failing.error = kvffi.StoreError("it is down")
    prefixes = kvffi.PrefixStore(cache.cache, (failing, tmp_path), timeout=60)
    compute(cache, 1, 64, prefixes)
    for error in (failing.error, None):
        cache.clear()
        failing.error = error
        assert prefixes.add_sequence(0, tokens=prompt(1, 64)) == 64
    assert len(caplog.records) == 1 and hit(failing, 1, 64) == 64
    assert prefixes.stats().tiers == (
        kvffi.TierStats(store="own", spilled_tokens=64, dropped_tokens=128, failures=3),
        kvffi.TierStats(store=str(tmp_path), hit_tokens=128, spilled_tokens=64),
    )


def test_damage_in_a_fast_tier_is_mended_from_a_slow_one(tmp_path):
    memory = kvffi.open_store("memory://")
    publish([memory, tmp_path], 1, 128)
    memory.put(kvffi.PrefixStore(new_cache().cache, memory)._keys(prompt(1, 64), "")[1], b"bad")
    assert (hit([memory, tmp_path], 1, 128), hit(memory, 1, 128)) == (128, 128)


def test_a_hand_off_uses_the_last_tier(tmp_path):
    assert str(kvffi.Transfer(["memory://", tmp_path]).store) == str(tmp_path)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"store": []}, ValueError, "at least one"),
        ({"store": ["memory://", 5]}, TypeError, "not int"),
        ({"store": [["memory://"]]}, TypeError, "not list"),
        ({"store": "memory://1GB"}, ValueError, "max_bytes"),
        ({"store": "memory://", "spill": "no"}, TypeError, "True or False"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        kvffi.PrefixStore(new_cache().cache, **options)


def test_the_command_counts_what_can_be_reached(store, store_location, capsys):
    for number in range(3):
        publish(store, number, 160)
    keys = [kvffi.PrefixStore(new_cache().cache, store)._keys(prompt(n, 160), "") for n in range(3)]
    store.delete(keys[0][0])
    store.put(keys[1][2], store.get(keys[1][2])[:-1])
    store.put("mine", b"\xff" * 10)
    reachable = sum(len(store.get(key)) for key in keys[1][:2] + keys[2])
    assert main(["store", store_location, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["entries"], found["other_entries"], found["reachable_bytes"]) == (
        15,
        2,
        reachable,
    )
    assert main(["store", store_location]) == 0
    assert "224 of 416 tokens reachable, in 2 prefixes" in capsys.readouterr().out
    assert [hit(store, number, 160) for number in range(3)] == [0, 64, 160]


def test_the_command_prints_names_as_text_and_errors_as_a_line(tmp_path, capsys):
    cache = new_cache(model_id="\x1b[2J")
    compute(cache, 1, 32, kvffi.PrefixStore(cache.cache, tmp_path))
    assert main(["store", str(tmp_path)]) == 0 and "model \\x1b[2J:" in capsys.readouterr().out
    for location in ("memory://", str(tmp_path / "missing")):
        assert main(["store", location]) == 1 and capsys.readouterr().err.count("\n") == 1
    assert not (tmp_path / "missing").exists()


@pytest.mark.parametrize("layers", [GEMMA, MIXED, GEMMA[:1], GEMMA[1:2]])
def test_what_counts_as_reachable_is_what_hits(layers):
    store, model = kvffi.open_store("memory://"), Model(layers)
    model.prefill(0, text(300), spans=[(5, 50), (100, 170)], check=False)
    model.decode(0, 495, at_once=15)
    tokens, prefixes = model.texts[0], kvffi.PrefixStore(model.real, store)
    prefixes.publish(0, tokens)
    names, lengths = [listed.name.decode() for listed in store.listing()], set()
    for name in [name for name in names if not name.endswith("/run")]:
        data = store.take(name)
        model.cache.clear()
        lengths.add(length := prefixes.add_sequence(0, tokens=tokens))
        assert survey(store).models["made up"].reachable_tokens == length // 32 * 32, name
        store.put(name, data)
    assert len(lengths) > 5
