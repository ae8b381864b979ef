from pathlib import Path

import numpy as np

import kvffi
from reference import read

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


def as_bytes(views):
    return [np.from_dlpack(view).tobytes() for view in views]


def run_layers(cache, seq_id, tokens, after_layer=lambda layer: None):
    """One step that appends `tokens`, as from `random_tokens`."""
    with cache.forward([seq_id], [tokens.shape[2]]):
        for layer, (k, v) in enumerate(zip(*tokens, strict=True)):
            cache.attention(layer, k, k, v)
            after_layer(layer)


def stored_entries(store):
    """How many entries the folder or the server holds, counted behind the store's back."""
    if "://" in str(store):
        import valkey

        with valkey.Valkey.from_url(str(store)) as client:
            return len(client.keys())
    store.exists("anything")  # a folder has no process of its own to clear it
    return len([*Path(str(store)).glob("*.ttl"), *Path(str(store)).glob("*.kv")])


class Side:
    """What one process has."""

    def __init__(self, store, *, ttl=300, max_bytes=None, **options):
        self.cache = make_cache(**options)
        self.manager = kvffi.KvCacheManager(max_bytes=max_bytes)
        self.transfer = kvffi.Transfer(store, manager=self.manager, ttl=ttl)

    def push(self, key, count=37, seed=0, **options):
        """Returns the keys and values as this side has them."""
        self.cache.clear()
        write_tokens(self.cache, 0, count, seed)
        self.manager.bind_sequence(key, self.cache, 0, replace=True)
        self.transfer.push(key, **options)
        return read(self.cache, 0)

    def pull(self, key, timeout=20, **options):
        self.transfer.pull(key, cache=self.cache, timeout=timeout, **options)
        self.manager.fork_sequence(key, 99)
        try:
            return read(self.cache, 99)
        finally:
            self.cache.remove_sequence(99)

    def is_empty(self):
        return self.cache.stats().used_pages == self.manager.stats().bytes == 0
