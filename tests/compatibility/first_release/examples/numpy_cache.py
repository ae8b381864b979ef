"""The cache on NumPy arrays, with no TVM loaded: prefill, fork, and decode both in one batch."""

import numpy as np

import kvffi

cache = kvffi.PagedKVCache(
    num_layers=1, num_qo_heads=4, num_kv_heads=4, head_dim=64, max_tokens=1024, kv_dtype="q8"
)
q, k, v = np.random.default_rng(0).standard_normal((3, 102, 4, 64)).astype(np.float16)

cache.add_sequence(0)
with cache.forward([0], [100]):
    cache.attention(0, q[:100], k[:100], v[:100])  # [token, head, dim]

cache.fork_sequence(0, 1)  # shares the pages
with cache.forward([0, 1], [1, 1]):
    out = np.from_dlpack(cache.attention(0, q[100:], k[100:], v[100:]))

# Sequence 0's new token, the plain way.
weights = np.exp(np.einsum("hd,thd->ht", q[100], k[:101], dtype=float) / 8)
want = np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), v[:101])
np.testing.assert_allclose(out[0], want, atol=0.01)
print(f"Two sequences of {cache.length(0)} tokens take {cache.stats().used_pages} pages.")
