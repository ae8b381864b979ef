"""A cache that the first release could make still writes its bytes, under its keys."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest

import kvffi
from compatibility.written import STORAGE, V1, cache_for, contents
from kvffi import _ffi
from reference import DTYPES, make_cache

# What `digests` gave under the first release. Never write it again.
PINNED = json.loads((Path(__file__).parent / "v1" / "digests.json").read_text())
CASES = {
    **{name: {"kv_dtype": name} for name in ("float16", "float32", "q8", "q4")},
    "bfloat16 as q8,float16": {"dtype": "bfloat16", "kv_dtype": ("q8", "float16")},
    "q4 in pages of 48": {"kv_dtype": "q4", "page_size": 48},
    "pages of 5": {"page_size": 5},
    "mla": {"latent_dim": 16, "num_kv_heads": 1, "kv_dtype": "q8"},
    "layer windows": {"layer_windows": [None, 20]},
}


def history(cache):
    """Yields a sequence after each thing that changes how tokens are stored."""
    config, rng = cache.config, np.random.default_rng(0)

    def step(seq, count, tree=None):
        shape = (2, 2, count, config["num_kv_heads"], 24)
        kv = (rng.integers(-999, 999, shape) / 256).astype(DTYPES[config["dtype"]])
        with cache.forward([seq], [count], tree=tree):
            for layer in range(2):
                cache.append(layer, kv[0, layer], None if config["latent_dim"] else kv[1, layer])
        return seq

    cache.add_sequence(0)
    yield from (step(0, count) for count in (70, 1, 9, 45))
    for _ in range(2):
        cache.pop(0, 20)
        yield step(0, 25)
    cache.fork_sequence(0, 1, position=101)
    yield step(1, 14)
    step(1, 40, tree=[max(-1, node - 2) for node in range(40)])
    cache.commit([1], [39])
    yield 1
    cache.enable_window(1, 60, sinks=5)
    yield from (step(1, count) for count in (3, 50))


def digests(options, folder):
    cache = make_cache(**{"head_dim": 24, "model_id": "pinned", **options})
    files, entries, parts = hashlib.sha256(), hashlib.sha256(), set()
    for seq in history(cache):
        cache.save(seq, folder / "file", tokens=range(200), salt="salt", durable=False)
        files.update((folder / "file").read_bytes())
    kvffi.PrefixStore(cache, folder / "prefixes").publish(0, range(200), salt="salt")
    for entry in sorted((folder / "prefixes").glob("*.kv")):
        entries.update(entry.name.encode() + entry.read_bytes())
    with kvffi.Transfer(folder / "parts").send(kvffi.RequestKey(1), cache, 0, length=120):
        pass
    for entry in (folder / "parts").glob("*.ttl"):
        if b'"attempt"' not in (data := entry.read_bytes()):  # which is random
            parts.add(data)
    sent = hashlib.sha256(b"".join(sorted(parts)))
    return {"files": files.hexdigest(), "store": entries.hexdigest(), "hand-off": sent.hexdigest()}


@pytest.mark.parametrize("groups", [None, 2])
@pytest.mark.parametrize("case", CASES)
def test_a_history_gives_the_pinned_bytes(case, groups, tmp_path):
    found = digests({**CASES[case], "groups": groups}, tmp_path)
    # A hand-off that ends inside a group dequantizes it. Its last bits were pinned with fused
    # multiply-adds, which portable kernels and a sanitizer's build lack.
    if "LD_PRELOAD" in os.environ or _ffi.get("kvffi.build_info")()["isa"] == "portable":
        del found["hand-off"]
    assert found == {name: PINNED[case][name] for name in found}


@pytest.mark.parametrize("name", STORAGE)
def test_a_store_gets_the_kept_entries(name, tmp_path):
    cache = cache_for(name)
    cache.add_sequence(0)
    cache.write(0, *contents(name))
    kvffi.PrefixStore(cache, tmp_path).publish(0, range(37), salt="salt")
    (entry,) = tmp_path.glob("*.kv")
    assert entry.read_bytes() == (V1 / "prefixes" / entry.name).read_bytes()
