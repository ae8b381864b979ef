"""Prompts whose keys and values follow from their number, and a store as a user might write it."""

import collections
import threading

import numpy as np

import kvffi
from gpu import cache_on
from reference import read

SHAPE = {"num_layers": 2, "num_qo_heads": 4, "num_kv_heads": 2, "head_dim": 32}
CHUNK_BYTES = 32 * 2 * 2 * 2 * 32 * 2  # and a header


def new_cache(device="cpu", **options):
    return cache_on(device, **SHAPE | {"model_id": "m", "max_tokens": 2048} | options)


def prompt(number, length):
    """With one token more than `length`, since a hit leaves the last over."""
    return [number * 100_000 + i for i in range(length + 1)]


def contents(number, length):
    rows = np.random.default_rng(number).standard_normal((length, 2, 2, 2, 32), np.float32)
    return np.ascontiguousarray(rows.astype(np.float16).transpose(1, 2, 0, 3, 4))


def compute(cache, number, length, through=None, salt=""):
    """Writes and publishes a prompt, lets go of it, and returns what the cache had of it."""
    cache.add_sequence(0)
    cache.write(0, *contents(number, length))
    (through or cache).publish(0, prompt(number, length), salt=salt)
    kept = read(cache, 0)
    cache.remove_sequence(0)
    return kept


def publish(store, number, length, **options):
    """As another process would. Returns its statistics."""
    cache = new_cache(max_tokens=length)
    prefixes = kvffi.PrefixStore(cache.cache, store, timeout=60, **options)
    compute(cache, number, length, prefixes)
    return prefixes.stats()


def hit(store, number, length, salt="", **options):
    """What another process would reuse, which is checked."""
    cache = new_cache(max_tokens=length, **options)
    prefixes = kvffi.PrefixStore(cache.cache, store, timeout=60)
    reused = prefixes.add_sequence(0, tokens=prompt(number, length), salt=salt)
    if reused:
        np.testing.assert_array_equal(read(cache, 0), contents(number, length)[:, :, :reused])
    return reused


class OwnStore(kvffi.Store):
    """Plain LRU over a number of entries. Calls wait while `running` is clear."""

    def __init__(self, capacity=10**6):
        self.entries, self.capacity, self.written = collections.OrderedDict(), capacity, []
        self.running, self.called, self.error = threading.Event(), threading.Event(), None
        self.running.set()

    def __str__(self):
        return "own"

    def get(self, key):
        self.called.set()
        self.running.wait()
        if self.error:
            raise self.error
        if key in self.entries:
            self.entries.move_to_end(key)
        return self.entries.get(key)

    def put(self, key, data, *, ttl=None, replace=True):
        self.get(key)
        self.entries[key] = bytes(data)
        self.written.append(key)
        if len(self.entries) > self.capacity:
            self.entries.popitem(last=False)
        return True

    def take(self, key):
        return self.entries.pop(key, None)

    def delete(self, key):
        return self.take(key) is not None

    def exists(self, key):
        return self.get(key) is not None
