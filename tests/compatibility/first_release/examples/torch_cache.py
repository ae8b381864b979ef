"""The cache on PyTorch tensors, checked against PyTorch's own attention."""

import torch

import kvffi

cache = kvffi.PagedKVCache(
    num_layers=1, num_qo_heads=8, num_kv_heads=2, head_dim=64, max_tokens=1024, dtype=torch.bfloat16
)
torch.manual_seed(0)
q, k, v = (torch.randn(heads, 50, 64, dtype=torch.bfloat16) for heads in (8, 2, 2))

cache.add_sequence(0)
outputs = []
for tokens in (slice(0, 49), slice(49, 50)):  # prefill, then decode
    rows = [x[:, tokens].transpose(0, 1) for x in (q, k, v)]  # [token, head, dim], without a copy
    with cache.forward([0], [len(rows[0])]):
        outputs.append(torch.from_dlpack(cache.attention(0, *rows)))

want = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
torch.testing.assert_close(torch.cat(outputs).transpose(0, 1), want, atol=0.02, rtol=0.02)
print(f"{cache.length(0)} tokens agree with PyTorch.")
