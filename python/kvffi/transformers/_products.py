"""Chooses who computes a pass's linear layers on a CPU.

A decode step has few rows, and its time goes into reading the weights. kvffi's kernel does that at
the memory's speed, which PyTorch's do not. For many float32 rows on AMD's processors, oneDNN is
faster than MKL, to which PyTorch would give them. A 16-bit type that oneDNN cannot compute on the
processor is several times as fast in kvffi's kernel, however many rows there are.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .. import _native
from ._description import PLAIN_TENSORS
from ._interrupts import Result
from ._linear_layers import TORCH_LINEAR, redirected

_TYPES = (torch.float32, torch.bfloat16, torch.float16)


@functools.cache
def _most_rows(dtype: torch.dtype) -> float:
    """For kvffi's kernel, which computes in float32. 16-bit arithmetic overtakes it sooner."""
    if dtype == torch.float32:
        return 64
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    has_onednn = torch.backends.mkldnn.is_available()
    if not (has_onednn and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()):
        return math.inf
    return 8 if any(on for own, on in torch.cpu.get_capabilities().items() if "bf16" in own) else 64


@functools.cache
def _mkl_is_slow() -> bool:
    is_amd = "AMD" in str(torch.cpu.get_capabilities()["cpu_name"])
    return is_amd and bool(torch.backends.mkldnn.is_available())


def _is_dense(parameter: torch.Tensor) -> bool:
    return (
        type(parameter) in PLAIN_TENSORS
        and parameter.layout == torch.strided
        and parameter.is_cpu
        and parameter.is_contiguous()
        and parameter.data_ptr() % parameter.element_size() == 0
        and not parameter.is_neg()
    )


def _is_plain(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """Both kernels check less than PyTorch does."""
    return (
        type(rows) in PLAIN_TENSORS
        and _is_dense(weight)
        and rows.dtype == weight.dtype
        and rows.dtype in _TYPES
        and rows.layout == torch.strided
        and weight.ndim == 2
        and rows.data_ptr() % rows.element_size() == 0
        and not (rows.is_neg() or torch.is_autocast_enabled("cpu"))
        and rows.numel() >= rows.shape[-1] == weight.shape[1] > 0
        and (
            bias is None
            or (_is_dense(bias) and (bias.dtype, bias.shape) == (rows.dtype, weight.shape[:1]))
        )
    )


def linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
    """As `torch.nn.functional.linear` on a CPU, without gradients."""
    if _is_plain(rows, weight, bias):
        width, depth = weight.shape
        count = rows.numel() // depth
        if count <= _most_rows(rows.dtype) and depth % 16 == 0:
            out = rows.new_empty((*rows.shape[:-1], width))
            flat = rows.detach().contiguous().view(count, depth)
            added = None if bias is None else bias.detach()
            _native.linear(flat, weight.detach(), added, out.view(count, width))
            return out
        if rows.dtype == torch.float32 and _mkl_is_slow() and torch.backends.mkldnn.enabled:
            return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return TORCH_LINEAR(rows, weight, bias)


def with_fast_products(layers: Iterable[Any], work: Callable[[], Result]) -> Result:
    """Runs `work`, which is a pass of a model on a CPU that has these linear layers."""
    return work() if torch.is_grad_enabled() else redirected(layers, linear, work)
