"""Snapshots and hand-offs of caches with unlike layers."""

import dataclasses
import json

import numpy as np
import pytest

import kvffi
from kvffi import Layer, Rope, _snapshot, cli
from kvffi._ffi import get
from layered import GEMMA, MIXED, Model, text
from reference import make_cache

KEY = kvffi.RequestKey(1)
STORAGE = [{}, {"kv_dtype": "q8"}, {"kv_dtype": ("float32", "q8")}, {"page_size": 5}]


def version(path):
    return _snapshot.describe(path)["metadata"]["format_version"]


@pytest.mark.parametrize("options", STORAGE, ids=str)
@pytest.mark.parametrize("layers", [GEMMA, MIXED], ids=["windows", "mixed"])
def test_a_snapshot_holds_only_the_windows(layers, options, tmp_path):
    source, target = (
        Model(layers, **options),
        Model(layers, window_tokens=900, **options | {"page_size": 48}),
    )
    source.prefill(0, text(2003), spans=[(1900, 1990)], check=False)
    source.cache.save(0, tmp_path / "file", tokens=text(2003))
    assert (tmp_path / "file").stat().st_size < 0.7 * 2003 * source.cache.stats().bytes_per_token
    target.cache.load(0, tmp_path / "file")
    target.texts[0] = text(2003)
    assert target.add(1, text(1980)) == 1872
    target.pop(0, 250)
    target.step({0: [1], 1: [2]})


def test_format_2_is_only_for_what_format_1_cannot_say(tmp_path):
    def written(layers, length, **step):
        model = Model(layers)
        model.prefill(0, text(length), check=False, **step)
        model.cache.save(0, tmp_path / "file")
        return version(tmp_path / "file")

    assert written([Layer(num_kv_heads=1, rope=Rope(), v_head_dim=32)] * 2, 10) == "1"
    assert written(GEMMA, 200) == "1"
    assert written(GEMMA, 400) == "2"
    assert written([Layer()], 10, spans=[(1, 3)]) == "2"
    assert written([Layer(softcap=30.0)], 10) == "2"


def test_files_pass_from_kept_windows_to_freed_ones_but_not_back(tmp_path):
    kept = Model([Layer()] * 3, layer_windows=[40, None, 40])
    freed = Model(GEMMA, window_tokens=400, kv_dtype="q8")
    kept.prefill(0, text(1500), check=False)
    kept.cache.save(0, tmp_path / "file")
    freed.cache.load(0, tmp_path / "file")
    freed.texts[0] = text(1500)
    freed.step({0: [1]})
    freed.cache.save(0, tmp_path / "file")
    kept = Model([Layer()] * 3, layer_windows=[40, None, 40], kv_dtype="q8")
    with pytest.raises(kvffi.SnapshotError, match="layer 0 lacks its tokens before 1152"):
        kept.cache.load(1, tmp_path / "file")
    assert kept.cache.stats().used_pages == 0


@pytest.mark.parametrize(
    ("layer", "change", "field"),
    [
        (0, {"window": 71}, "window"),
        (0, {"softcap": None}, "softcap"),
        (0, {"rope": Rope(theta=101)}, "rope_theta"),
        (0, {"rope": Rope(theta=100, interleaved=True)}, "rope_signature"),
        (0, {"num_kv_heads": 2}, "num_kv_heads"),
        (1, {"sink_logits": [1.0, -1.001]}, "sink_logits"),
        (1, {"v_head_dim": None}, "v_head_dim"),
        (1, {"head_dim": 32}, "head_dim"),
        (2, {"chunk": 97}, "chunk"),
        (2, {"alibi_slopes": None}, "alibi_slopes"),
        (2, {"rope": Rope()}, "rope_mode"),
    ],
)
def test_another_cache_is_refused_by_layer_and_field(layer, change, field, tmp_path):
    layers = list(MIXED)
    layers[layer] = dataclasses.replace(layers[layer], **change)
    models = [Model(MIXED), Model(layers)]
    for source, target in (models, models[::-1]):
        source.prefill(0, text(40), check=False)
        source.cache.save(0, tmp_path / "file")
        with pytest.raises(kvffi.SnapshotError, match=f"in layer {layer}, its {field} "):
            target.cache.load(1, tmp_path / "file")
    assert _snapshot.identity(models[0].real) != _snapshot.identity(models[1].real)


def test_a_plain_cache_refuses_a_file_with_rules(tmp_path):
    model = Model([Layer(), Layer(softcap=30.0)])
    model.prefill(0, text(4)), model.cache.save(0, tmp_path / "file")
    with pytest.raises(kvffi.SnapshotError, match="in layer 1, its softcap is .30., but"):
        make_cache(model_id="made up").load(0, tmp_path / "file")


def test_inspect_shows_the_layers(tmp_path, capsys):
    model = Model(MIXED)
    model.prefill(0, text(500), check=False), model.cache.save(0, tmp_path / "file")
    cli.main(["inspect", "--json", str(tmp_path / "file")])
    found = json.loads(capsys.readouterr().out)
    assert found["metadata"]["layer.1.sink_logits"] == [1, -1]
    assert found["metadata"]["layer_starts"] == [128, 0, 192]
    assert found["tensors"]["v.1"]["shape"] == [1, 500, 2, 20]


@pytest.mark.parametrize("options", STORAGE, ids=str)
@pytest.mark.parametrize("start", [0, 100, 1150])
def test_a_hand_off_sends_only_the_windows(options, start, tmp_path):
    sender, receiver = Model(MIXED, **options), Model(MIXED, window_tokens=1300, **options)
    transfer, prompt = kvffi.Transfer(tmp_path, manager=kvffi.KvCacheManager()), text(1203)
    sender.add(0)
    with transfer.send(KEY, sender.real, 0, length=1203, start=start):
        sender.step({0: prompt[:1160]}, check=False)
        sender.step({0: prompt[1160:] + text(500)}, spans=[(2, 30)], check=False)
    sender.step({0: [1]})
    assert (
        sender.cache.stats().window_used_bytes < 400 * sender.cache.stats().window_bytes_per_token
    )
    receiver.add(5)
    if start:
        receiver.step({5: prompt[:start]}, check=False)
    transfer.pull(KEY, cache=receiver.real, prefix=5 if start else None)
    transfer.manager.fork_sequence(KEY, 0)
    receiver.texts[0] = list(prompt)
    receiver.cache.publish(0, prompt)
    assert receiver.add(1, prompt[:1190]) == 1160 // (size := options.get("page_size", 16)) * size
    receiver.pop(0, 200)
    receiver.step({0: [1], 1: [2]})


def test_a_sender_with_little_margin_and_a_receiver_that_keeps_all(tmp_path):
    sender, receiver = Model(GEMMA), Model(GEMMA)
    transfer = kvffi.Transfer(tmp_path, manager=kvffi.KvCacheManager())
    sender.prefill(0, text(1000), check=False), sender.pop(0, 250)
    with (
        pytest.raises(ValueError, match="cannot go back to a length of 100"),
        transfer.send(KEY, sender.real, 0, length=100),
    ):
        pass
    with transfer.send(KEY, sender.real, 0, length=750):
        pass
    with pytest.raises(kvffi.SnapshotError, match="layer 0 lacks"):
        transfer.pull(KEY, cache=Model([Layer()] * 3, layer_windows=[40, None, 40]).real)
    transfer.pull(KEY, cache=receiver.real)
    transfer.manager.fork_sequence(KEY, 0)
    with pytest.raises(ValueError, match="tokens at most"):
        receiver.cache.pop(0, 100)
    receiver.texts[0] = text(1000)[:750]
    receiver.step({0: [1]})


def test_tvms_disaggregation_functions(tmp_path):
    sender, receiver = Model(MIXED, kv_dtype="q8"), Model(MIXED, kv_dtype="q8", window_tokens=500)
    for rank, model in enumerate([sender, receiver]):
        kvffi.Transfer(tmp_path).attach(model.real, rank=rank)
        model.add(0)
    positions = get("kvffi._builtin.kv_cache_disagg_prepare_recv")(receiver.real, 0, 900)
    get("kvffi._builtin.kv_cache_disagg_mark_send")(sender.real, 0, 0, positions, 1)
    sender.step({0: text(900)}, check=False)
    receiver.texts[0] = text(900)
    receiver.step({0: [1]})


def test_formats_of_other_systems_say_what_they_lack():
    cache = Model([Layer(), Layer(softcap=30.0)]).real
    with pytest.raises(ValueError, match="rules by layer"):
        get("kvffi._builtin.attention_kv_cache_get_layout_hash")(cache)
    config = {"layer_num": 3, "kv_head_num": 2, "q_head_num": 4, "head_dim": 32, "block_len": 128}
    with pytest.raises(kvffi.SnapshotError, match="differ in shape"):
        kvffi.ktransformers.load(
            Model(MIXED).real,
            0,
            "nowhere",
            config | {"kv_type": "F16", "max_block_num": 4, "anchor_num": 1},
        )
    assert np.array(cache.stats().used_pages) == 0


def test_a_file_without_its_window_layers_is_refused(tmp_path):
    model = Model(GEMMA)
    model.prefill(0, text(64))
    (tmp_path / "file").write_bytes(_snapshot.encode(model.real, 0, 0, 64, layers=[1]))
    with pytest.raises(kvffi.SnapshotError, match="that layer 0 needs"):
        model.cache.load(1, tmp_path / "file")


@pytest.mark.parametrize("way", ["file", "hand-off"])
def test_a_moved_sequence_with_large_pages_is_hit_as_a_computed_one(way, tmp_path):
    layers = [Layer(window=100), Layer()]
    source, target = (Model(layers, page_size=256) for _ in range(2))
    source.prefill(0, text(1024), check=False)
    if way == "file":
        source.cache.save(0, tmp_path / "file")
        target.cache.load(0, tmp_path / "file")
    else:
        transfer = kvffi.Transfer(tmp_path, manager=(manager := kvffi.KvCacheManager()))
        with transfer.send(KEY, source.real, 0, length=1024):
            pass
        transfer.pull(KEY, cache=target.real, timeout=0)
        manager.fork_sequence(KEY, 0)
    for model in (source, target):
        model.cache.publish(0, text(1024))
        assert model.cache.add_sequence(1, tokens=text(1024)) == 768
