"""Dumps that the tests make themselves."""

import enum
import json
import os
import resource
import signal
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvffi
from ktransformers.dumps import CONFIG, cache_for, parse, split_anchors
from kvffi.ktransformers import dump, load
from reference import DTYPES, fill, relative_error, stored, wide


@pytest.fixture
def path(tmp_path):
    return tmp_path / "dump.bin"


@pytest.fixture
def cache(rng, path):
    """Holds sequence 0, which is also dumped to `path`."""
    cache = cache_for(CONFIG)
    fill(rng, cache, 0, 75)
    dump(cache, 0, path, CONFIG)
    return cache


@pytest.mark.parametrize("kv_type", ["F16", "Q4_0"])
@pytest.mark.parametrize(
    ("dtype", "kv_dtype"),
    [*((x, None) for x in DTYPES), ("float16", "q8"), ("float32", "q4"), ("float16", ("q8", "q4"))],
)
def test_every_storage_type(rng, path, monkeypatch, kv_type, dtype, kv_dtype):
    monkeypatch.setattr(kvffi.ktransformers, "_RUN_VALUES", 1)
    config = {**CONFIG, "kv_type": kv_type}
    cache = cache_for(config, dtype=dtype, kv_dtype=kv_dtype)
    fill(rng, cache, 0, 107)
    importance = rng.random((2, 107, 4), np.float32)
    cache.set_importance(0, importance)
    dump(cache, 0, path, config)
    kv, weights = parse(path.read_bytes(), config)
    assert relative_error(kv, stored(cache, 0)) < (0.1 if kv_type == "Q4_0" else 3e-4)
    np.testing.assert_array_equal(weights, importance.astype(np.float16))
    load(cache, 1, path, config)
    cache.add_sequence(2)
    cache.write(2, *kv.astype(DTYPES[dtype]))
    np.testing.assert_array_equal(stored(cache, 1), stored(cache, 2))
    np.testing.assert_array_equal(wide(cache.importance(1)), weights)


@pytest.mark.parametrize("kv_type", ["F16", "Q4_0"])
@pytest.mark.parametrize("kind", ["FIXED", "DYNAMIC", "QUEST", "BLOCK_MEAN", "BLOCK_MAX"])
def test_anchors(rng, path, monkeypatch, kind, kv_type):
    monkeypatch.setattr(kvffi.ktransformers, "_RUN_VALUES", 1)
    count = 2 if kind == "QUEST" else 3
    config = {**CONFIG, "anchor_type": kind, "anchor_num": count, "kv_type": kv_type}
    cache = cache_for(config)
    fill(rng, cache, 0, 34)
    cache.set_importance(0, rng.integers(0, 3, (2, 34, 4)).astype(np.float32))  # with ties
    dump(cache, 0, path, config)
    kv, importance = parse(path.read_bytes(), config)
    keys = np.pad(wide(kv[0]), [(0, 0), (0, 30), (0, 0), (0, 0)]).reshape(2, 2, 32, 2, 32)
    importance = np.pad(importance, [(0, 0), (0, 30), (0, 0)]).reshape(2, 2, 32, 4)
    want = np.zeros((2, 6, count, 4, 32))
    for layer, block, head in np.ndindex(2, 2, 4):
        rows, slots = keys[layer, block, :, head // 2], want[layer, block, :, head]
        if kind == "QUEST" and head < 2:
            own = keys[layer, block, :, head]
            slots[:] = np.maximum(own.max(0), 0), own.min(0)
        elif kind == "QUEST":
            slots[1] = np.inf
        elif kind == "DYNAMIC":
            ranked = sorted(zip(importance[layer, block, :, head], range(32), strict=True))
            slots[0] = sum(rows[i] for _, i in ranked[-3:]) / (4 if kv_type == "Q4_0" else 1)
        elif kv_type == "F16":
            rules = {"FIXED": rows[[0, 10, 20]].mean(0), "BLOCK_MEAN": rows.mean(0)}
            slots[0] = rules.get(kind, np.maximum(rows.max(0), 0))
    got, _ = split_anchors(path.read_bytes(), config)
    np.testing.assert_allclose(got, want, rtol=2e-3, atol=2e-3)


def test_importance_travels_in_snapshots(rng, cache, path, tmp_path):
    load(cache, 1, path, CONFIG)
    assert cache.importance(1) is None
    cache.set_importance(1, rng.random((2, 75, 4), np.float32))
    dump(cache, 1, path, CONFIG)
    load(cache, 2, path, CONFIG)
    cache.save(2, tmp_path / "snapshot")
    cache.load(3, tmp_path / "snapshot")
    dump(cache, 3, tmp_path / "again", CONFIG)
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_no_tokens_and_no_old_tokens(cache, path):
    cache.pop(0, 70)
    dump(cache, 0, path, CONFIG)
    as_whole_block = (32).to_bytes(4, "little") + path.read_bytes()[4:]
    assert not parse(as_whole_block, CONFIG)[0][:, :, 5:].any()
    cache.pop(0, 5)
    dump(cache, 0, path, CONFIG)
    load(cache, 1, path, CONFIG)
    assert cache.length(1) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_block_num": 7}, "max_block_num of 6 would fit"),
        ({"max_block_num": 2}, "claims 75 tokens"),
        ({"max_block_num": 2**31 - 1}, "bytes with this config"),
        ({"kv_type": "Q4_0"}, "F16 would fit"),
        ({"kv_type": "Q8_0"}, "leaves the keys and values out"),
        ({"block_len": 64}, "another config"),
        ({"anchor_num": 1}, "another config"),
        ({"head_dim": 64}, "head_dim is 64, but the cache's head_dim is 32"),
    ],
)
def test_a_config_that_does_not_fit(cache, path, change, message):
    with pytest.raises(kvffi.SnapshotError, match=message):
        load(cache, 1, path, {**CONFIG, **change})
    assert 1 not in cache


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_file_loads_as_written_or_changes_nothing(tmp_path_factory, data):
    kv_type = data.draw(st.sampled_from(["F16", "Q4_0"]))
    unit = 32 if kv_type == "Q4_0" else data.draw(st.sampled_from([1, 8, 20]))
    heads, few = data.draw(st.integers(1, 2)), st.integers(1, 2)
    config = {**CONFIG, "kv_type": kv_type, "kv_head_num": heads, "anchor_num": 1}
    config["layer_num"], config["q_head_num"] = data.draw(few), heads * data.draw(few)
    config["head_dim"], config["block_len"] = unit * data.draw(few), unit * data.draw(few)
    cache, path = cache_for(config), tmp_path_factory.getbasetemp() / "property.bin"
    fill(np.random.default_rng(0), cache, 0, data.draw(st.integers(0, 3 * config["block_len"])))
    dump(cache, 0, path, config)
    content = bytearray(path.read_bytes())
    size, places = len(content), st.integers(0, 3) | st.integers(0, len(content) - 1)
    for place, byte in data.draw(st.lists(st.tuples(places, st.sampled_from(b"\0\1\x7c\xff")))):
        content[-place if place > 3 else place] = byte
    content = content[: data.draw(st.just(size) | places)] + data.draw(st.sampled_from([b"", b"x"]))
    path.write_bytes(content)
    before = cache.stats()
    try:
        load(cache, 1, path, config)
    except kvffi.SnapshotError:
        assert cache.stats() == before
    else:
        kv, _ = parse(bytes(content), config)
        assert np.isfinite(kv).all()
        np.testing.assert_array_equal(stored(cache, 1), kv)


def test_a_failed_load_changes_nothing(cache, path, tmp_path, monkeypatch):
    monkeypatch.setattr(kvffi.ktransformers, "_RUN_VALUES", 1)
    before, small = cache.stats(), cache_for(CONFIG, max_tokens=64)
    with pytest.raises(kvffi.CacheFullError):
        load(small, 0, path, CONFIG)
    assert (small.stats().free_pages, 0 in small) == (4, False)
    with pytest.raises(ValueError, match="already in the cache"):
        load(cache, 0, path, CONFIG)
    os.mkfifo(tmp_path / "pipe")
    for other in (tmp_path / "missing", tmp_path, tmp_path / "pipe"):
        with pytest.raises(OSError, match=other.name):
            load(cache, 1, other, CONFIG)
    content = bytearray(path.read_bytes())
    last_values = -96 * 4 * 2 - 32 * 32 * 2
    content[last_values : last_values + 2] = b"\x00\x7e"
    path.write_bytes(content)
    with pytest.raises(kvffi.SnapshotError, match="NaN in layer 1"):
        load(cache, 1, path, CONFIG)
    assert cache.stats() == before


def test_a_failed_dump_leaves_the_old_file(cache, path):
    old, wider = path.read_bytes(), cache_for(CONFIG, dtype="float32")
    assert path.stat().st_mode & 0o777 == 0o600
    wider.add_sequence(0)
    wider.write(0, *np.full((2, 2, 5, 2, 32), 1e6, np.float32))
    with pytest.raises(ValueError, match="beyond float16's range"):
        dump(wider, 0, path, CONFIG)
    with pytest.raises(ValueError, match="take 3 blocks"):
        dump(cache, 0, path, {**CONFIG, "max_block_num": 2})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    with pytest.raises(OSError, match=r"dump\.bin"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            dump(cache, 0, path, CONFIG)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (old, [path])


def test_caches_that_the_format_cannot_describe(path):
    config = {**CONFIG, "kv_head_num": 1}
    for options, message in [
        ({"latent_dim": 16}, "MLA"),
        ({"rope": kvffi.Rope(inline=True)}, "unrotated"),
    ]:
        with pytest.raises(ValueError, match=message):
            dump(cache_for(config, **options), 0, path, config)
        with pytest.raises(kvffi.SnapshotError, match=message):
            load(cache_for(config, **options), 0, path, config)


def test_less_than_a_layer_is_held_at_once(rng, path, monkeypatch):
    monkeypatch.setattr(kvffi.ktransformers, "_RUN_VALUES", 1 << 15)
    config = {**CONFIG, "head_dim": 128, "max_block_num": 128}
    cache = cache_for(config, max_tokens=8192)
    layer_bytes = fill(rng, cache, 0, 4096).nbytes / 2
    tracemalloc.start()
    try:
        dump(cache, 0, path, config)
        load(cache, 1, path, config)
        assert tracemalloc.get_traced_memory()[1] < layer_bytes / 2
    finally:
        tracemalloc.stop()


PRETTY = json.dumps(CONFIG, indent=2)
GgmlType = enum.Enum("ggml_type", {"FP16": 1})


@pytest.mark.parametrize(
    "config",
    [
        {**CONFIG, "kv_type": "fp16", "anchor_type": " dynamic ", "retrieval_type": "SHARED"},
        {**CONFIG, "kv_type": 1, "anchor_type": 1, "head_dim": "32", "block_len": 32.0},
        {**CONFIG, "kv_type": GgmlType.FP16, "layer_num": np.int64(2)},
        {**CONFIG, "kv_type": "GGML_TYPE_F16", "anchor_type": "<AnchorType.DYNAMIC: 1>"},
        {**CONFIG, "kv_type": "ggml_type::GGML_TYPE_F16", "anchor_type": "AnchorType.DYNAMIC"},
        {"model": {"cache": {key.title().replace("_", ""): x for key, x in CONFIG.items()}}},
        PRETTY.encode("utf-8-sig"),
        PRETTY.replace("\n", "\r\n").encode("utf-16"),
        ("// ours\n" + PRETTY[:-1] + ', /* "a" */ "url": "http://é,}", # b\n}').encode("cp1252"),
    ],
    ids=range(9),
)
def test_configs_as_people_write_them(cache, path, tmp_path, config):
    if isinstance(config, bytes):
        (tmp_path / "config.json").write_bytes(config)
        config = str(tmp_path / "config.json")
    load(cache, 1, path, config)
    dump(cache, 1, tmp_path / "again", config)
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{}", "lacks layer_num, kv_head_num"),
        ("[1]", "one JSON object"),
        ("[" * 100_000, "not valid JSON"),
        ('/*\n*/ {"a" 1}', "line 2 column 9"),
        (PRETTY[:-1] + ', "block_len": 64}', "block_len twice"),
        (f'{{"a": {PRETTY}, "b": {PRETTY}}}', "several sections"),
        *(
            (json.dumps({**CONFIG, "head_dim": x}), "head_dim must")
            for x in (0, 1.5, True, "1.000")
        ),
        (json.dumps({**CONFIG, "kv_type": "Q5"}), "one of F16, Q4_0, but is 'Q5'"),
        (json.dumps({**CONFIG, "kv_type": "Q4_0", "block_len": 16}), "multiples of 32"),
        (json.dumps({**CONFIG, "anchor_type": None}), "lacks anchor_type"),
        (json.dumps({**CONFIG, "anchor_type": "QUEST", "anchor_num": 1}), "QUEST needs"),
    ],
    ids=range(14),
)
def test_bad_configs(path, tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        dump(cache_for(CONFIG), 0, path, tmp_path / "config.json")
