import time

import numpy as np

import kvffi

LAYERS, HEADS, DIM = 3, 2, 32


def make_cache(**options):
    sizes = {"num_layers": LAYERS, "num_qo_heads": HEADS, "num_kv_heads": HEADS, "head_dim": DIM}
    return kvffi.PagedKVCache(**{**sizes, "max_tokens": 1024, "model_id": "tiny", **options})


def random_tokens(count, seed=0):
    """Keys and values, as [2, layer, token, head, dim]."""
    shape = (2, LAYERS, count, HEADS, DIM)
    return np.random.default_rng(seed).normal(size=shape).astype(np.float16)


def write_tokens(cache, seq_id, count, seed=0):
    if seq_id not in cache:
        cache.add_sequence(seq_id)
    cache.write(seq_id, *random_tokens(count, seed))


def read(cache, seq_id):
    return np.stack([np.from_dlpack(side) for side in cache.read(seq_id)])


def as_bytes(views):
    return [np.from_dlpack(view).tobytes() for view in views]


def eventually(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
