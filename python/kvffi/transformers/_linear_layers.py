"""Has a model's linear layers call another function, on one thread and for one pass."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ._foreign_code import GLOBAL_HOOKS, home_of
from ._interrupts import Result, run_then

TORCH_LINEAR = torch._C._nn.linear
_SLOT = "_compiled_call_impl"
_SHARED: weakref.WeakSet[Any] = weakref.WeakSet()  # modules of several attached models


def _call(module: Any, linear: Any, thread: int, *args: Any, **keywords: Any) -> Any:
    """Stands for a call of the module. Other threads may be running it as a plain model."""
    if threading.get_ident() != thread or len(args) != 1 or keywords:
        return module._call_impl(*args, **keywords)
    return linear(args[0], module.weight, module.bias)


def leave_shared_layers(model: Any, others: Iterable[Any]) -> None:
    """Another attached model would take `_call` on a layer of its own for a change."""
    for other in others:
        _SHARED.update(set(model.modules()).intersection(other.modules()))


def redirected(layers: Iterable[Any], linear: Any, work: Callable[[], Result]) -> Result:
    """Runs `work`, in which these layers call `linear` in place of PyTorch's function.

    Meanwhile they have `_call` in the place where `Module.compile` puts its function. Copies and
    pickles leave that out, and unlike a `TorchFunctionMode` it costs other operations nothing.
    """
    is_patched = (
        torch.nn.functional.linear is not TORCH_LINEAR
        or home_of(torch.nn.Linear.forward) != torch.nn.Linear.__module__
    )
    if is_patched or any(GLOBAL_HOOKS):
        return work()
    thread = threading.get_ident()
    taken = [
        (vars(own), functools.partial(_call, own, linear, thread))
        for own in layers
        if type(own) is torch.nn.Linear
        and own not in _SHARED
        and not (own._forward_hooks or own._forward_pre_hooks or own._compiled_call_impl)
        and "forward" not in vars(own)
    ]

    def take_and_work() -> Result:
        for fields, call in taken:
            fields[_SLOT] = call
        return work()

    def give_back() -> None:
        for fields, call in taken:
            if fields.get(_SLOT) is call:  # or the layer has been compiled meanwhile
                del fields[_SLOT]

    return run_then(take_and_work, give_back)
