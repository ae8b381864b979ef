"""ONNX Runtime's GroupQueryAttention, which appends to a contiguous cache in place."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper

from .problem import Array, Problem, Runner

DOMAIN = "com.microsoft"


def _session(problem: Problem, inputs: dict[str, Array], outputs: dict[str, Array]) -> Any:
    heads = {"num_heads": problem.shape.q_heads, "kv_num_heads": problem.shape.kv_heads}
    node = helper.make_node("GroupQueryAttention", [*inputs], [*outputs], domain=DOMAIN, **heads)
    ports = (
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        for arrays in (inputs, outputs)
    )
    model = helper.make_model(
        helper.make_graph([node], "attention", *ports),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, 1)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def attention(problem: Problem, dtype: str) -> Runner:
    onnxruntime.disable_telemetry_events()
    work = problem.work
    q, k, v = (
        x[:, -work.new :].reshape(work.batch, work.new, -1).astype(dtype)
        for x in (problem.q, problem.k, problem.v)
    )
    keys, values = (x.swapaxes(1, 2).astype(dtype, order="C") for x in (problem.k, problem.v))
    last, total = np.full(work.batch, work.context - 1, np.int32), np.int32([work.context])
    inputs = {"q": q, "k": k, "v": v, "keys": keys, "values": values, "last": last, "total": total}
    outputs = {"out": np.zeros_like(q), "new_keys": keys, "new_values": values}
    session = _session(problem, inputs, outputs)
    kv_bytes = keys.nbytes + values.nbytes

    def bind() -> tuple[Any, dict[str, Any]]:
        arrays = inputs | {"out": outputs["out"], "keys": keys.copy(), "values": values.copy()}
        held = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in arrays.items()}
        binding = session.io_binding()
        for name in inputs:
            binding.bind_ortvalue_input(name, held[name])
        for name in outputs:  # each cache is its own result, so nothing is copied
            binding.bind_ortvalue_output(name, held[name.removeprefix("new_")])
        return binding, held

    layers = [bind() for _ in range(problem.layers(kv_bytes))]

    def run() -> None:
        for binding, _ in layers:
            session.run_with_iobinding(binding)

    return Runner(run, len(layers), kv_bytes, lambda: outputs["out"], 2e-3)
