"""Files that earlier releases wrote must keep loading. Those in v1/ are never written again."""

from pathlib import Path

import numpy as np
import pytest

import kvffi
from reference import make_cache, relative_error, stored, wide

FOLDER = Path(__file__).parent / "v1"
SETTINGS = {"num_qo_heads": 2, "num_kv_heads": 1, "head_dim": 24, "model_id": "tiny"}
# The settings of each file, and the error of its storage.
FILES = {
    "float16": ({"rope": kvffi.Rope()}, 1e-3),
    "bfloat16": ({"kv_dtype": "bfloat16"}, 5e-3),
    "float32": ({"kv_dtype": "float32"}, 1e-3),
    "q8": ({"kv_dtype": "q8"}, 5e-3),
    "q4": ({"kv_dtype": "q4"}, 0.08),
    "q8-q4-window": ({"kv_dtype": ("q8", "q4")}, 0.08),
    "mla": ({"latent_dim": 24}, 1e-3),
}


def contents():
    return np.sin(np.arange(2 * 2 * 37 * 24) * 0.7).reshape(2, 2, 37, 1, 24).astype(np.float16)


@pytest.mark.parametrize("name", FILES)
def test_version_1(name):
    settings, error = FILES[name]
    cache, want = make_cache(**SETTINGS, **settings), wide(contents())
    cache.load(0, FOLDER / f"{name}.safetensors")
    if name == "mla":
        want[1] = want[0]
    if "window" in name:
        want = np.delete(want, np.s_[17:-12], axis=2)
    assert relative_error(stored(cache, 0), want) <= error
    np.testing.assert_array_equal(wide(cache.importance(0)), np.ones((2, want.shape[2], 2)))
    assert cache.add_sequence(1, tokens=range(37), salt="salt") == (16 if "window" in name else 32)
