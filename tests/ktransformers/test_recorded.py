"""Against files that KTransformers wrote, and what it read back from them."""

import json
from pathlib import Path

import numpy as np
import pytest

import kvffi
from ktransformers.dumps import cache_for, split_anchors
from reference import stored, wide

FOLDER = Path(__file__).parents[3] / "shared" / "ktransformers"
NAMES = ["f16_block_mean", "f16_dynamic", "f16_quest", "q4_0_dynamic"]

pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="KTransformers' files are not here")


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text()), np.load(FOLDER / f"{name}.npz")


@pytest.mark.parametrize("name", NAMES)
def test_load_and_attend(name):
    notes, arrays = recorded(name)
    cache = cache_for(notes["config"])
    kvffi.ktransformers.load(cache, 0, FOLDER / f"{name}.bin", FOLDER / f"{name}.json")
    np.testing.assert_array_equal(stored(cache, 0), [arrays["k_readback"], arrays["v_readback"]])
    np.testing.assert_array_equal(wide(cache.importance(0)), arrays["importance"])
    theirs = notes["upstream_attention_max_abs_error_vs_float64"]
    with cache.forward([0], [1]):
        for layer, q in enumerate(arrays["q"]):
            out, lse = (wide(x)[0] for x in cache.cross_attention(layer, q[None]))
            ours = 3e-4  # mostly the rounding of our float16 output
            assert np.abs(out - arrays["attn_out"][layer]).max() <= theirs["out"] + ours
            assert np.abs(lse * np.log(2) - arrays["attn_lse"][layer]).max() <= theirs["lse"] + ours


@pytest.mark.parametrize("name", NAMES)
def test_dump_gives_the_same_bytes(name, tmp_path):
    notes, arrays = recorded(name)
    config, table = notes["config"], notes["block_table"]
    cache = cache_for(config)
    cache.add_sequence(0)
    cache.write(0, arrays["k"], arrays["v"])
    cache.set_importance(0, arrays["importance"])
    kvffi.ktransformers.dump(cache, 0, tmp_path / "dump", config)
    ours, theirs = (tmp_path / "dump").read_bytes(), (FOLDER / f"{name}.bin").read_bytes()
    (our_anchors, our_rest), (anchors, rest) = (split_anchors(x, config) for x in (ours, theirs))
    assert ours[:4] == theirs[:4] and our_rest == rest
    # Theirs lie in the order of a shuffled block table.
    np.testing.assert_array_equal(our_anchors[:, : len(table)], anchors[:, table])
    assert not our_anchors[:, len(table) :].any()


def test_q8_0_is_refused_under_any_config():
    notes, _ = recorded("q8_0_no_payload")
    cache = cache_for(notes["config"])
    for kv_type in ("Q8_0", "F16", "Q4_0"):
        config = {**notes["config"], "kv_type": kv_type}
        with pytest.raises(kvffi.SnapshotError, match="leaves the keys and values out"):
            kvffi.ktransformers.load(cache, 0, FOLDER / "q8_0_no_payload.bin", config)
    assert 0 not in cache
