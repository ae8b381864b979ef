"""What the files in v1/ hold. They are never written again; a new format gets a new folder."""

import shutil
from pathlib import Path

import numpy as np
import tvm_ffi

import kvffi
from reference import make_cache

V1 = Path(__file__).parent / "v1"
SETTINGS = {"num_qo_heads": 2, "num_kv_heads": 1, "head_dim": 24, "model_id": "tiny"}
# Each storage type's settings, and its error.
STORAGE = {
    "float16": ({"rope": kvffi.Rope()}, 1e-3),
    "bfloat16": ({"kv_dtype": "bfloat16"}, 5e-3),
    "float32": ({"kv_dtype": "float32"}, 1e-3),
    "q8": ({"kv_dtype": "q8"}, 5e-3),
    "q4": ({"kv_dtype": "q4"}, 0.08),
    "q8-q4": ({"kv_dtype": ("q8", "q4")}, 0.08),
    "mla": ({"latent_dim": 24}, 1e-3),
}


def cache_for(name):
    return make_cache(**SETTINGS, **STORAGE[name][0])


def contents(name=None):
    """37 tokens, whose ids are 0 to 36 under the salt "salt"."""
    kv = np.sin(np.arange(2 * 2 * 37 * 24) * 0.7).reshape(2, 2, 37, 1, 24).astype(np.float16)
    return kv[[0, 0]] if name == "mla" else kv


def copy_of(name, folder):
    """Using a store changes it."""
    return Path(shutil.copytree(V1 / name, folder / name))


@tvm_ffi.register_global_func("tests.written.part", override=True)
def part():
    return cache_for("q8")
