"""TVM's own paged cache, with its kernels compiled for this processor."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm.relax.frontend.nn.llm import kv_cache as sources
from tvm_ffi import Shape as Ints

from .problem import PAGE, Array, Problem, Runner, Shape

DTYPE = "float16"
CHUNK = 2048


def _builtin(name: str) -> Any:
    return tvm.get_global_func(f"vm.builtin.{name}")


@functools.cache
def _kernel(name: str, shape: Shape) -> Any:
    q_heads, kv_heads, dim = shape
    heads = (kv_heads, q_heads, dim)
    source: Callable[[], Any] = {
        "append": lambda: sources._kv_cache_transpose_append(kv_heads, dim, DTYPE),
        "ragged": lambda: sources._attention_prefill_ragged_cpu(*heads, dim, DTYPE, {}),
        "prefill": lambda: sources._attention_prefill_cpu(*heads, DTYPE, False, {}),
        "decode": lambda: sources._attention_decode_cpu(*heads, DTYPE, False, {}),
        "merge": lambda: sources._merge_state_inplace_cpu(DTYPE),
        "split": lambda: sources.llama_rope_with_position_map(
            1e4, 1.0, dim, q_heads, kv_heads, DTYPE, {}
        ),
    }[name]
    function = source().with_attr("global_symbol", "main")
    return tvm.tirx.build(function, target=tvm.target.Target.from_device(tvm.cpu())).main


class _Cache:
    """A cache that skips attention until it is `filled`, or filling it would take hours."""

    def __init__(self, problem: Problem, layers: int) -> None:
        shape, work = problem.shape, problem.work
        self.layers = layers
        # The kernels must not refer to `self`, since no collector sees a cycle through C++.
        self.filled = filled = threading.Event()
        self._attend = _builtin("attention_kv_cache_attention_with_fused_qkv")
        self._scale = shape.dim**-0.5

        def skippable(name: str) -> Any:
            kernel = _kernel(name, shape)
            return tvm.runtime.convert(lambda *args: kernel(*args) if filled.is_set() else None)

        unused = tvm.runtime.convert(lambda *_: None)
        attention = [unused] * 7  # ragged, prefill, decode, two for windows, two for trees
        if work.new == 1:
            attention[2] = _kernel("decode", shape)
        else:
            attention[:2] = skippable("ragged"), skippable("prefill") if problem.past else unused
        capacity = [work.batch, work.batch * work.context, max(CHUNK, work.batch * work.new)]
        self.handle = _builtin("paged_attention_kv_cache_create")(
            *(Ints([*capacity, PAGE, 0]), Ints([0, layers]), *shape, shape.dim),
            *(Ints([0] * layers), False, 0, 1.0, 1e4, None),  # plain attention, no RoPE
            *(tvm.runtime.empty((), DTYPE), _kernel("append", shape), None),
            *(["tirx", kernel] for kernel in attention),
            *([], [skippable("merge")], _kernel("split", shape), unused, unused, unused),
        )

    def begin(self, ids: list[int], length: int) -> None:
        _builtin("kv_state_begin_forward")(self.handle, Ints(ids), Ints([length] * len(ids)))

    def run_layers(self, fused: Any, out: Any) -> None:
        for layer in range(self.layers):
            self._attend(self.handle, layer, self._scale, fused, out)

    def call(self, name: str, *args: int) -> None:
        _builtin(f"kv_state_{name}")(self.handle, *args)


def _tensors(q: Array, k: Array, v: Array) -> tuple[Any, Any]:
    fused = np.concatenate([q, k, v], axis=-2)
    fused = fused.reshape(-1, *fused.shape[-2:])
    return tvm.runtime.tensor(fused), tvm.runtime.empty((len(fused), *q.shape[-2:]), DTYPE)


def _shuffle_free_pages(cache: _Cache, order: list[int]) -> None:
    for seq in range(len(order)):
        cache.call("add_sequence", seq)
        cache.begin([seq], PAGE)
        cache.call("end_forward")
    for seq in order:
        cache.call("remove_sequence", seq)


def paged_cache(problem: Problem) -> Runner:
    """Split, append and attend. RoPE and the beginning and end of the step are not in the time."""
    work, past = problem.work, problem.past
    cache = _Cache(problem, problem.layers(problem.kv_bytes(2)))
    _shuffle_free_pages(cache, problem.shuffled_pages(PAGE).ravel().tolist())
    for seq in range(work.batch):
        cache.call("add_sequence", seq)
        for at in range(0, past, CHUNK):
            k, v = (x[seq, at : min(at + CHUNK, past)] for x in (problem.k, problem.v))
            cache.begin([seq], len(k))
            cache.run_layers(*_tensors(np.zeros((len(k), *problem.q.shape[2:]), DTYPE), k, v))
            cache.call("end_forward")
    cache.filled.set()
    fused, out = _tensors(problem.q, problem.k[:, past:], problem.v[:, past:])
    cache.begin(list(range(work.batch)), work.new)
    run = functools.partial(cache.run_layers, fused, out)
    return Runner(run, cache.layers, problem.kv_bytes(2), out.numpy, 2e-3)
