"""The tiny model's folder, in the states that people and their tools leave one in."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from llm.models import TINY, write_tiny

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LLAMA3, LINEAR = TINY["rope_scaling"], {"type": "linear", "factor": 4.0}


def config(encoding="utf-8", without=(), **changes):
    def edit(folder):
        fields = {name: value for name, value in TINY.items() if name not in without} | changes
        (folder / "config.json").write_text(json.dumps(fields, indent=4), encoding, newline="\r\n")

    return edit


def weights(change):
    def edit(folder):
        path = folder / "model.safetensors"
        changed = change(tensors := load_file(path))
        save_file({k: v for k, v in (tensors | changed).items() if v is not None}, path)

    return edit


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


TIED = config(tie_word_embeddings=True)
NEW_SPELLING = {"without": ("rope_scaling", "rope_theta")}
STATES = {
    "as written": [],
    "sharded": [shard],
    "saved over old shards": [lambda folder: write_tiny(folder, noise=1), shard, write_tiny],
    "float32": [weights(lambda all: {k: v.astype(np.float32) for k, v in all.items()})],
    "byte order mark": [config("utf-8-sig")],
    "utf-16": [config("utf-16")],
    "floats without points": [config(rope_theta=10000, rope_scaling=LLAMA3 | {"factor": 8})],
    "counts with points": [config(num_hidden_layers=4.0, hidden_size=72.0)],
    "flaws that do not matter": [config(use_cache="yes", initializer_range=2, mlp_bias=None)],
    "defaults": [config(without=("max_position_embeddings", "rms_norm_eps", "rope_theta"))],
    "tied": [TIED, weights(lambda all: {HEAD: None})],
    "tied, with a copy": [TIED, weights(lambda all: {HEAD: all[EMBEDDING].copy()})],
    "tied, as the head": [TIED, weights(lambda all: {HEAD: all[EMBEDDING], EMBEDDING: None})],
    "tied, with its own head": [TIED],
    "no scaling": [config(rope_scaling=None)],
    "linear": [config(rope_scaling=LINEAR)],
    "new spelling": [config(**NEW_SPELLING, rope_parameters=LLAMA3 | {"rope_theta": 10000.0})],
    "both spellings": [config(rope_parameters=LLAMA3 | {"rope_theta": 10000.0})],
    "old spelling added": [
        config(rope_scaling=LINEAR, rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    ],
    "original length at the top": [
        config(
            original_max_position_embeddings=64,
            rope_scaling=LLAMA3 | {"original_max_position_embeddings": 512},
        )
    ],
}


def write_state(folder, state):
    write_tiny(folder)
    for edit in STATES[state]:
        edit(folder)
    return folder
