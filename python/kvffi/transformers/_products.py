"""Chooses who computes a pass's linear layers on a CPU.

A decode step has few rows, and its time goes into reading the weights. kvffi's kernel does that at
the memory's speed, which PyTorch's do not. For many float32 rows on AMD's processors, oneDNN is
faster than MKL, to which PyTorch would give them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .. import _native
from ._description import PLAIN_TENSORS
from ._interrupts import Result
from ._linear_layers import TORCH_LINEAR, redirected

_TYPES = (torch.float32, torch.bfloat16, torch.float16)


@functools.cache
def _most_rows(dtype: torch.dtype) -> int:
    """For kvffi's kernel, which computes in float32. 16-bit arithmetic overtakes it sooner."""
    has_bfloat16 = any(on for name, on in torch.cpu.get_capabilities().items() if "bf16" in name)
    return 8 if has_bfloat16 and dtype != torch.float32 else _native.constants()["kMostLinearRows"]


@functools.cache
def _mkl_is_slow() -> bool:
    is_amd = "AMD" in str(torch.cpu.get_capabilities()["cpu_name"])
    return is_amd and bool(torch.backends.mkldnn.is_available())


def _is_plain(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """Both kernels check less than PyTorch does."""
    return (
        type(rows) in PLAIN_TENSORS
        and type(weight) in PLAIN_TENSORS
        and rows.dtype == weight.dtype
        and rows.dtype in _TYPES
        and weight.layout == rows.layout == torch.strided
        and weight.is_cpu
        and weight.ndim == 2
        and weight.is_contiguous()
        and (weight.data_ptr() | rows.data_ptr()) % weight.element_size() == 0
        and not (weight.is_neg() or rows.is_neg() or torch.is_autocast_enabled("cpu"))
        and rows.numel() >= rows.shape[-1] == weight.shape[1] > 0
        and (
            bias is None
            or (bias.dtype, bias.shape, bias.stride()) == (rows.dtype, weight.shape[:1], (1,))
        )
    )


def linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
    """As `torch.nn.functional.linear` on a CPU, without gradients."""
    if _is_plain(rows, weight, bias):
        (width, depth), is_float32 = weight.shape, rows.dtype == torch.float32
        count = rows.numel() // depth
        # The bias is added afterwards, which would round a 16-bit result twice.
        if count <= _most_rows(rows.dtype) and depth % 16 == 0 and (bias is None or is_float32):
            out = rows.new_empty((*rows.shape[:-1], width))
            flat = rows.detach().contiguous().view(count, depth)
            _native.linear(flat, weight.detach(), out.view(count, width))
            return out if bias is None else out.add_(bias)
        if is_float32 and _mkl_is_slow() and torch.backends.mkldnn.enabled:
            return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return TORCH_LINEAR(rows, weight, bias)


def with_fast_products(layers: Iterable[Any], work: Callable[[], Result]) -> Result:
    """Runs `work`, which is a pass of a model on a CPU that has these linear layers."""
    return work() if torch.is_grad_enabled() else redirected(layers, linear, work)
