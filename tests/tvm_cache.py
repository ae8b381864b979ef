"""TVM's own cache and kvffi's, made from the same arguments and driven by the same calls."""

import functools
import inspect
import os
from unittest import mock

import numpy as np
import tvm
from tvm import relax
from tvm.relax.frontend.nn.llm import kv_cache
from tvm_ffi import Shape

import kvffi

os.environ.setdefault("TVM_CUDA_COMPILE_MODE", "nvcc")  # the default needs another package

CREATE = "vm.builtin.paged_attention_kv_cache_create"
LAYERS, HEADS, KV_HEADS, LAYER_WINDOW = 2, 4, 2, 24
NO_ROPE, NORMAL_ROPE, INLINE_ROPE = range(3)
HAS_LAYER_WINDOW = (
    "layer_sliding_window_size" in inspect.signature(kv_cache.TIRPagedKVCache).parameters
)


@functools.cache
def compiled_arguments(dtype, size, device="cpu"):
    """What a model compiled with TIRPagedKVCache passes to TVM's constructor."""
    builder = relax.BlockBuilder()
    target = tvm.target.Target.from_device(tvm.device(device))
    window = {"layer_sliding_window_size": LAYER_WINDOW} if HAS_LAYER_WINDOW else {}
    with builder.function("create", []):
        cache = kv_cache.TIRPagedKVCache(
            *("mha", 8, 1024, 256, 16, 0, relax.ShapeExpr([0, LAYERS]), LAYERS, HEADS, KV_HEADS),
            *(
                size,
                size,
                0,
                0,
                NO_ROPE,
                1,
                10000,
                {},
                relax.prim_value(0),
                size,
                False,
                dtype,
                target,
            ),
            **window,
        )
        builder.emit_func_output(cache._expr)
    pipeline = "default" if device == "cpu" else relax.get_default_pipeline(target)
    executable = tvm.compile(builder.get(), target=target, relax_pipeline=pipeline)
    original, recorder = tvm.get_global_func(CREATE), mock.Mock(return_value=None)
    tvm.register_global_func(CREATE, lambda *args: recorder(*args), override=True)
    try:
        relax.VirtualMachine(executable, tvm.device(device))["create"]()
    finally:
        tvm.register_global_func(CREATE, original, override=True)
    return recorder.call_args.args, executable  # the kernels live in the executable


def arguments(
    dtype="float32", size=64, rope=NO_ROPE, window=False, kinds=(0, 0), sizes=None, **model
):
    """`sizes` are the sequences, tokens, prefill chunk and page size."""
    args = list(compiled_arguments(dtype, size, **model)[0])
    args[0] = Shape([*(sizes or args[0][:4]), int(window), *args[0][5:]])
    args[6], args[8] = Shape(kinds), rope
    return args


class Host:
    """Calls `vm.builtin.*` on one cache: `host.popn(0, 3)`."""

    def __init__(self, args, ours, **options):
        with kvffi.install(**{"devices": ("cpu", "cuda")} | options):
            if not ours:
                kvffi.uninstall()
            self.cache = tvm.get_global_func(CREATE)(*args)
        assert isinstance(self.cache, kvffi.PagedKVCache) == ours
        self.size, self.dtype, self.device = args[4], str(args[12].dtype), args[12].device

    def __getattr__(self, name):
        function = tvm.get_global_func("vm.builtin.kv_state_" + name, allow_missing=True)
        function = function or tvm.get_global_func("vm.builtin.attention_kv_cache_" + name)
        cache = self.cache

        def call(*args):
            return function(cache, *(Shape(x) if isinstance(x, list) else x for x in args))

        setattr(self, name, call)
        return call

    def results(self, name, *args, shapes):
        """Calls a function that writes its results, and returns them."""
        tensors = [
            tvm.runtime.tensor(x, self.device) if isinstance(x, np.ndarray) else x for x in args
        ]
        types = [self.dtype if len(shape) > 2 else "float32" for shape in shapes]
        outputs = [
            tvm.runtime.empty(*both, self.device) for both in zip(shapes, types, strict=True)
        ]
        getattr(self, name)(*tensors, *outputs)
        return [x.numpy() for x in outputs]

    def fused(self, layer, qkv):
        shape = len(qkv), HEADS, self.size
        return self.results(
            "attention_with_fused_qkv", layer, self.size**-0.5, qkv, shapes=[shape]
        )[0]

    def step(self, ids, lengths, qkv):
        self.begin_forward(ids, lengths)
        positions = self.get_query_positions().numpy()
        outputs = [self.fused(layer, rows) for layer, rows in enumerate(qkv)]
        self.end_forward()
        return positions, outputs

    def held(self, seq, length):
        shape = LAYERS, length, KV_HEADS, self.size
        return self.results("debug_get_kv", seq, 0, length, shapes=[shape, shape])


def both(**options):
    return Host(arguments(**options), ours=True), Host(arguments(**options), ours=False)


def random_qkv(rng, host, tokens):
    return rng.uniform(-1, 1, (LAYERS, tokens, HEADS + 2 * KV_HEADS, host.size)).astype(host.dtype)


def assert_agree(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)


def step_both(rng, hosts, ids, lengths):
    qkv = random_qkv(rng, hosts[0], sum(lengths))
    ours, theirs = (host.step(ids, lengths, qkv) for host in hosts)
    np.testing.assert_array_equal(ours[0], theirs[0])
    assert_agree(ours[1], theirs[1])


def start_tvms_pool():
    """As a compiled model does, by running a parallel loop."""
    out = tvm.te.compute((64,), lambda i: i)
    schedule = tvm.s_tir.Schedule(tvm.te.create_prim_func([out]))
    schedule.parallel(schedule.get_loops(schedule.get_sblock("compute"))[0])
    tvm.tirx.build(schedule.mod, target="llvm").main(tvm.runtime.empty((64,), out.dtype))
