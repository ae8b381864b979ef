"""Attention in float64 NumPy, and small helpers that many tests share."""

from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np

import kvffi
from kvffi import _arrays, _ffi

DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32}
TOLERANCE = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-5}


def normal(rng, shape, dtype="float16"):
    return rng.standard_normal(shape, np.float32).astype(DTYPES[dtype])


def to_numpy(tensor):
    return tensor if isinstance(tensor, np.ndarray) else _arrays.as_numpy(tensor)


def wide(tensor):
    return to_numpy(tensor).astype(np.float64)


def causal_mask(queries, keys):
    return np.arange(keys) <= np.arange(keys - queries, keys)[:, None]


def attention_weights(q, k, mask=None, scale=None):
    """Softmax weights [query, head, key] and base-2 log-sums. The mask is causal by default."""
    q, k = wide(q), wide(k)
    k = np.repeat(k, q.shape[1] // k.shape[1], axis=1)
    scores = (q.transpose(1, 0, 2) @ k.transpose(1, 2, 0)).transpose(1, 0, 2)
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    mask = causal_mask(len(q), len(k)) if mask is None else mask
    scores = np.where(mask if mask.ndim == 3 else mask[:, None], scores, -np.inf)
    top = scores.max(-1, keepdims=True, initial=-1e300)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        return weights / np.maximum(total, 1e-300), ((top + np.log(total)) / np.log(2))[..., 0]


def attention(q, k, v, mask=None, scale=None):
    """All arrays are [token, head, dim]. The queries are the last of the keys' tokens."""
    weights, _ = attention_weights(q, k, mask, scale)
    v = np.repeat(wide(v), weights.shape[1] // v.shape[1], axis=1)
    return (weights.transpose(1, 0, 2) @ v.transpose(1, 0, 2)).transpose(1, 0, 2)


def rotate(x, positions, theta=10000.0, dim=None, interleaved=False, frequencies=None):
    x = wide(x)
    dim = dim or x.shape[-1]
    if frequencies is None:
        frequencies = theta ** (-np.arange(0, dim, 2) / dim)
    turn = np.exp(1j * np.multiply.outer(np.asarray(positions, float), frequencies))[:, None]
    a, b = np.s_[0:dim:2, 1:dim:2] if interleaved else np.s_[: dim // 2, dim // 2 : dim]
    turned = (x[..., a] + 1j * x[..., b]) * turn
    x[..., a], x[..., b] = turned.real, turned.imag
    return x


def assert_close(got, want, dtype="float16", factor=1):
    tolerance = TOLERANCE[dtype] * factor
    assert np.isfinite(want).all()
    np.testing.assert_allclose(wide(got), want, rtol=tolerance, atol=tolerance)


def relative_error(got, want):
    return np.linalg.norm(wide(got) - want) / np.linalg.norm(want)


def make_cache(groups=None, **options):
    """A small cache; any option can be overridden. `groups` deals its layers to that many pools."""
    sizes = {"num_layers": 2, "num_qo_heads": 4, "num_kv_heads": 2, "head_dim": 32}
    if groups:
        construct = _ffi.construct
        with mock.patch.object(
            _ffi, "construct", lambda *args: construct(*args[:2], args[2] | {"_num_groups": groups})
        ):
            return make_cache(**options)
    return kvffi.PagedKVCache(**{**sizes, "max_tokens": 1024, **options})


def config_of(cache):
    return SimpleNamespace(**cache.config)


def random_kv(rng, cache, tokens):
    """[2, layer, token, head, dim], for `cache.write(seq, *kv)`."""
    c = config_of(cache)
    return normal(rng, (2, c.num_layers, tokens, c.num_kv_heads, c.head_dim), c.dtype)


def fill(rng, cache, seq, tokens):
    """Adds the sequence if it is new, and writes random tokens to it."""
    if seq not in cache:
        cache.add_sequence(seq)
    kv = random_kv(rng, cache, tokens)
    cache.write(seq, *kv)
    return kv


def read(cache, seq):
    """The sequence's keys and values in one array, in the cache's dtype."""
    return np.stack([to_numpy(side) for side in cache.read(seq)])


def stored(cache, seq):
    return wide(read(cache, seq))


def poison(cache):
    """Leaves NaN in every page of the pool."""
    stats = cache.stats()
    kv = random_kv(np.random.default_rng(0), cache, stats.total_pages * stats.page_size)
    cache.add_sequence(-1)
    cache.write(-1, *np.full_like(kv, np.nan))
    cache.remove_sequence(-1)


def check_step(rng, cache, histories, lengths, factor=1):
    """Runs a step without RoPE, and checks it against `histories`, {seq: kv}, which it extends."""
    c = config_of(cache)
    new = [random_kv(rng, cache, n) for n in lengths]
    q = normal(rng, (c.num_layers, sum(lengths), c.num_qo_heads, c.head_dim), c.dtype)
    for seq, kv in zip(histories, new, strict=True):
        histories[seq] = np.concatenate([wide(histories[seq]), wide(kv)], axis=2)
    k, v = np.concatenate(new, axis=2)
    with cache.forward(list(histories), lengths):
        for layer in range(c.num_layers):
            queries = np.split(q[layer], np.cumsum(lengths)[:-1])
            pairs = zip(queries, histories.values(), strict=True)
            want = np.concatenate([attention(own, *kv[:, layer]) for own, kv in pairs])
            assert_close(
                cache.attention(layer, q[layer], k[layer], v[layer]), want, c.dtype, factor
            )
