"""PyTorch's attention and zentorch's, on contiguous keys and values, with no append."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable

import torch

from .problem import Array, Problem, Runner, UnsupportedError, has_bfloat16


def attention(problem: Problem, dtype: str) -> Runner:
    attend = torch.nn.functional.scaled_dot_product_attention
    return _runner(problem, dtype, functools.partial(attend, enable_gqa=problem.past == 0))


def zentorch_attention(problem: Problem, dtype: str) -> Runner:
    if not has_bfloat16():
        raise UnsupportedError
    importlib.import_module("zentorch")
    attend = torch.ops.zentorch.zentorch_sdpa
    return _runner(problem, dtype, lambda *qkv, **options: attend(*qkv, **options)[0])


def _runner(problem: Problem, dtype: str, attend: Callable[..., torch.Tensor]) -> Runner:
    shape, work = problem.shape, problem.work
    q, k, v = (
        torch.from_numpy(x).transpose(1, 2).to(getattr(torch, dtype)).contiguous()
        for x in (problem.q, problem.k, problem.v)
    )
    kv_bytes = problem.kv_bytes(k.element_size())
    layers = [(k.clone(), v.clone()) for _ in range(problem.layers(kv_bytes))]
    prefill, mask, query = problem.past == 0, None, q
    if not prefill:
        # As rows of one head, a group's queries share a pass over the keys, which is much faster.
        query = q.view(work.batch, shape.kv_heads, -1, shape.dim)
        if work.new > 1:
            mask = torch.ones(work.new, work.context, dtype=torch.bool).tril(problem.past)
            mask = mask.repeat(shape.q_heads // shape.kv_heads, 1)
    result = q

    def run() -> None:
        nonlocal result
        for keys, values in layers:
            result = attend(query, keys, values, attn_mask=mask, is_causal=prefill)

    def output() -> Array:
        return result.reshape(q.shape).transpose(1, 2).float().numpy()

    return Runner(run, len(layers), kv_bytes, output, 1e-2 if dtype == "bfloat16" else 2e-3)
