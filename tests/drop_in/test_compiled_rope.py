"""kvffi must rotate as the kernel that was compiled into the model does."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import tvm
from tvm.relax.frontend.nn.llm import position_embedding
from tvm.s_tir import dlight

import tvm_cache
from reference import assert_close, attention, normal
from tvm_cache import HEADS, KV_HEADS, Host

LENGTHS = {"original_max_position_embeddings": 32, "max_position_embeddings": 128, "factor": 8.0}
SCALINGS = {
    "partial": {},
    "gptj": {"rope_type": "gptj"},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **LENGTHS},
    "yarn": {
        "rope_type": "yarn",
        "beta_fast": 32,
        "beta_slow": 1,
        "inv_theta_log_scale": 0.05,
        **LENGTHS,
    },
    "longrope": {"rope_type": "longrope", **LENGTHS},
}


def arguments(name, dtype, mode, device="cpu"):
    rotary_dim = 24 if name in ("partial", "gptj") else 64
    # TVM asks for the truth of longrope's factors, which its own expressions refuse.
    operand = getattr(tvm.ir.expr, "ExprOperand", tvm.ir.expr.Var)  # it came with TVM 0.27
    truthful = mock.patch.object(operand, "__bool__", lambda _: True)
    with truthful if name == "longrope" else nullcontext():
        source = position_embedding.llama_rope_with_position_map(
            5e4, 0.5, 64, HEADS, KV_HEADS, dtype, SCALINGS[name], rotary_dim
        )
    args = tvm_cache.arguments(rope=mode)
    device = tvm.device(device)
    args[12] = tvm.runtime.empty((), dtype, device)
    module, target = tvm.IRModule({"main": source.with_attr("global_symbol", "main")}), "llvm"
    if device.type == "cuda":
        with tvm.target.Target.from_device(device) as target:
            module = dlight.ApplyDefaultSchedule(dlight.gpu.Fallback())(module)
    args[24] = tvm.tirx.build(module, target=target).main
    if name == "longrope":
        args[11] = tvm.runtime.tensor(np.linspace(1, 4, 64, dtype=np.float32), device)
    return args


def kernel_result(args, qkv, first):
    device = args[12].device
    results = [
        tvm.runtime.empty((len(qkv), n, 64), qkv.dtype.name, device)
        for n in (HEADS, KV_HEADS, KV_HEADS)
    ]
    inputs = (
        tvm.runtime.tensor(x, device)
        for x in (qkv, np.arange(first, first + len(qkv), dtype=np.int32))
    )
    args[24](*inputs, *results, 1 if isinstance(args[11], int) else args[11])
    return np.concatenate([x.numpy().astype(float) for x in results], axis=1)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("name", "mode"), [*((name, 1) for name in SCALINGS), ("yarn", 2), ("gptj", 2)]
)
def test_scaling(rng, name, mode, dtype):
    check_scaling(rng, name, mode, dtype, "cpu")


def check_scaling(rng, name, mode, dtype, device):
    args = arguments(name, dtype, mode, device)
    host = Host(args, ours=True)
    host.add_sequence(0)
    turned = np.zeros((0, HEADS + 2 * KV_HEADS, 64))
    for count in (150, 9, 1):
        qkv = normal(rng, (2, count, *turned.shape[1:]), dtype)
        turned = np.concatenate([turned, kernel_result(args, qkv[0], len(turned))])
        q, k, v = np.split(turned, [HEADS, HEADS + KV_HEADS], axis=1)
        assert_close(host.step([0], [count], qkv)[1][0], attention(q[-count:], k, v), dtype, 2)
    if mode == 1:
        held = host.held(0, 160)[0][0]
        assert_close(held, k, dtype)
        # Sines rounded to float16 would change a third of the keys in their last place.
        assert dtype == "float32" or np.mean(held != k) < (0.01 if device == "cpu" else 0.05)


def test_longrope_cannot_be_inline():
    with pytest.raises(ValueError, match="inline"):
        Host(arguments("longrope", "float32", 2), ours=True)
