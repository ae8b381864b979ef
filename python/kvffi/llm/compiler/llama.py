"""The Llama architecture in Relax, with the functions that a function table expects.

The layers are one private function that every entry point calls. With shards, each worker holds
some heads and feed-forward channels, and the workers add up their parts twice a layer. With
stages, each entry point exists once per stage, as ``prefill_stage0`` and so on.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax.frontend.nn.llm.kv_cache import RopeMode, TIRPagedKVCache

from ..files.config import PREFILL_CHUNK, LlamaConfig
from . import gpu_kernels, kernels
from .weights import parameters

_SUM = 0  # Disco's number for this reduction
_STEP_ATTRS = {
    # Buffers are planned for the largest step, so the pool does not keep one of every size.
    "tir_var_upper_bound": {"n": PREFILL_CHUNK, "count": PREFILL_CHUNK},
    "relax.memory_plan_dynamic_func_output": True,
}


def build_module(config: LlamaConfig, shards: int, stages: int, target: Any) -> Any:
    """The model's ``IRModule``."""
    builder = _Builder(
        config, shards, stages, gpu_kernels if target.kind.name == "cuda" else kernels
    )
    with target:
        for stage in range(stages):
            builder.add_stage(stage)
    builder.add_cache_constructor(target)
    builder.add_metadata()
    return builder.bb.finalize()


def _tensor(name: str, shape: tuple[Any, ...], dtype: str = "float32") -> Any:
    return relax.Var(name, relax.TensorType(shape, dtype))


def _any(name: str) -> Any:
    return relax.Var(name, relax.AnyType())


def _size(name: str) -> Any:
    return tirx.Var(name, "int64")


class _Builder:
    def __init__(self, config: LlamaConfig, shards: int, stages: int, code: ModuleType) -> None:
        self.config, self.shards, self.stages, self.code = config, shards, stages, code
        self.heads, self.kv_heads = config.heads // shards, config.kv_heads // shards
        self.parameters = parameters(config, shards, stages)
        self.index = {parameter.name: i for i, parameter in enumerate(self.parameters)}
        self.bb = relax.BlockBuilder()
        self.kernels: dict[tuple[Any, ...], Any] = {}

    def run(self, kernel: tuple[Any, ...], args: list[Any], shape: Any, dtype: str) -> Any:
        """Call the kernel that ``kernel[0](*kernel[1:])`` makes."""
        if kernel not in self.kernels:
            make, *settings = kernel
            self.kernels[kernel] = self.bb.add_func(make(*settings), f"{make.__name__}_kernel")
        result = relax.TensorType(shape, dtype)
        return self.bb.emit(relax.call_tir(self.kernels[kernel], args, result))

    def extern(self, name: str, args: list[Any], shape: Any, dtype: str = "float32") -> Any:
        return self.bb.emit(relax.call_dps_packed(name, args, relax.TensorType(shape, dtype)))

    def reshape(self, x: Any, *shape: Any) -> Any:
        return self.bb.emit(relax.op.reshape(x, shape))

    def weight(self, params: Any, name: str) -> Any:
        # By index from an untyped list, since a worker has None for other stages' weights.
        index = self.index[name]
        kind = relax.TensorType(self.parameters[index].shape, self.parameters[index].dtype)
        get = "vm.builtin.tuple_getitem"
        return self.bb.emit(
            relax.call_pure_packed(get, params, relax.prim_value(index), ty_args=kind)
        )

    def norm(self, x: Any, weight: Any) -> Any:
        kernel = (self.code.rms_norm, self.config.hidden, self.config.norm_eps)
        return self.run(kernel, [x, weight], x.ty.shape, "float32")

    def matmul(self, x: Any, weight: Any, width: int, dtype: str) -> Any:
        n, depth = x.ty.shape
        kernel = (self.code.matmul, int(depth), width, dtype, None)
        return self.run(kernel, [x, weight], (n, width), dtype)

    def add_projection(self, residual: Any, x: Any, weight: Any) -> Any:
        """``residual + x @ weight.T``. Each shard adds its share of the residual."""
        shape = residual.ty.shape
        depth = int(x.ty.shape[1])
        kernel = (self.code.matmul, depth, self.config.hidden, "float32", 1 / self.shards)
        x = self.run(kernel, [x, weight, residual], shape, "float32")
        if self.shards == 1:
            return x
        args = [x, relax.ShapeExpr([_SUM]), relax.prim_value(True)]
        return self.extern("runtime.disco.allreduce", args, shape)

    def from_worker0(self, indices: Any) -> Any:
        if self.shards * self.stages == 1:
            return indices
        args = [indices, relax.prim_value(False)]
        return self.extern("runtime.disco.broadcast_from_worker0", args, indices.ty.shape, "int32")

    def layer(self, x: Any, cache: Any, params: Any, layer: int) -> Any:
        def weight(name: str) -> Any:
            return self.weight(params, f"layers.{layer}.{name}")

        n, dim = x.ty.shape[0], self.config.head_dim
        fused, width = self.heads + 2 * self.kv_heads, self.heads * dim
        normed = self.norm(x, weight("attention_norm"))
        qkv = self.reshape(
            self.matmul(normed, weight("qkv"), fused * dim, "float16"), n, fused, dim
        )
        attended = self.extern(
            "vm.builtin.attention_kv_cache_attention_with_fused_qkv",
            [cache, relax.prim_value(layer), relax.prim_value(dim**-0.5), qkv],
            (n, self.heads, dim),
            "float16",
        )
        rows = self.reshape(attended, n, width)
        rows = self.run((kernels.widen, self.code.fill, width), [rows], (n, width), "float32")
        x = self.add_projection(x, rows, weight("out"))
        normed = self.norm(x, weight("mlp_norm"))
        inner = self.config.intermediate // self.shards
        both = self.matmul(normed, weight("gate_up"), 2 * inner, "float32")
        gated = self.run((self.code.swiglu, inner), [both], (n, inner), "float32")
        return self.add_projection(x, gated, weight("down"))

    @contextmanager
    def function(self, name: str, stage: int, args: list[Any], **options: bool) -> Iterator[None]:
        name = name if self.stages == 1 else f"{name}_stage{stage}"
        with self.bb.function(name, args, attrs=dict(_STEP_ATTRS), pure=False, **options):
            yield

    def in_dataflow(self, body: Callable[[], Any]) -> Any:
        """Only inside a dataflow block does a reshape become a view."""
        with self.bb.dataflow():
            return self.bb.emit_output(body())

    def add_layers(self, stage: int) -> Any:
        x = _tensor("x", (_size("n"), self.config.hidden))
        cache, params = _any("cache"), _any("params")
        count = self.config.layers // self.stages

        def body() -> Any:
            rows = x
            if stage > 0:
                rows = self.extern("runtime.disco.recv_from_prev_group", [], x.ty.shape)
            for layer in range(stage * count, (stage + 1) * count):
                rows = self.layer(rows, cache, params, layer)
            return rows

        with self.function("layers", stage, [x, cache, params], private=True):
            result = self.in_dataflow(body)
            if stage < self.stages - 1:
                send = relax.ExternFunc("runtime.disco.send_to_next_group")
                self.bb.emit(relax.Call(send, [result], ty_args=[relax.TupleType([])]))
            return self.bb.emit_func_output(result)

    def add_embed(self, stage: int) -> None:
        n, hidden = _size("n"), self.config.hidden
        ids, params = _tensor("ids", (n,), "int32"), _any("params")
        with self.function("embed", stage, [ids, params]):
            shared = self.from_worker0(ids)
            if stage == 0:
                args = [shared, self.weight(params, "embedding")]
                kernel = (kernels.embed, self.code.fill, self.config.vocab, hidden)
                rows = self.run(kernel, args, (n, hidden), "float32")
            else:
                rows = relax.op.zeros((n, hidden), "float32")  # later stages need only the shape
            self.bb.emit_func_output(rows)

    def add_step(self, name: str, stage: int, layers: Any) -> None:
        """An entry point: the layers, then the logits of the rows that ``name`` stands for."""
        hidden, vocab = self.config.hidden, self.config.vocab
        n = 1 if name == "decode" else _size("n")
        x = _tensor("x", (n, 1, hidden) if name == "batch_decode" else (1, n, hidden))
        cache, params = _any("cache"), _any("params")
        wanted = [_tensor("positions", (_size("count"),), "int32")] * (name == "batch_prefill")

        def logits(rows: Any, positions: list[Any]) -> Any:
            kernel: tuple[Any, ...]
            if positions:
                shape = (positions[0].ty.shape[0], hidden)
                kernel = (kernels.take_rows, self.code.fill, hidden)
                rows = self.run(kernel, [rows, *positions], shape, "float32")
            elif name == "prefill":
                kernel = (kernels.last_row, self.code.fill, hidden)
                rows = self.run(kernel, [rows], (1, hidden), "float32")
            rows = self.norm(rows, self.weight(params, "final_norm"))
            head = self.weight(params, "embedding" if self.config.tied else "head")
            batch = (n, 1) if name == "batch_decode" else (1, rows.ty.shape[0])
            return self.reshape(self.matmul(rows, head, vocab, "float32"), *batch, vocab)

        with self.function(name, stage, [x, *wanted, cache, params]):
            positions = [self.from_worker0(indices) for indices in wanted]
            rows = self.in_dataflow(lambda: self.reshape(x, n, hidden))
            result = self.bb.emit(layers(rows, cache, params))
            if stage == self.stages - 1:
                result = self.in_dataflow(lambda: logits(result, positions))
            self.bb.emit_func_output(relax.Tuple([result, cache]))

    def add_stage(self, stage: int) -> None:
        self.add_embed(stage)
        layers = self.add_layers(stage)
        for name in ("prefill", "decode", "batch_prefill", "batch_decode", "batch_verify"):
            self.add_step(name, stage, layers)

    def add_cache_constructor(self, target: Any) -> None:
        """TVM's own cache, exactly as any other compiled model creates it."""
        config = self.config
        names = ("max_batch_size", "max_total_seq_len", "prefill_chunk_size", "page_size")
        sizes = {name: _size(name) for name in (*names, "support_sliding_window")}
        args = [relax.Var(f"{name}_", relax.ShapeType([size])) for name, size in sizes.items()]
        boundaries = range(0, config.layers + 1, config.layers // self.stages)
        with self.bb.function("create_tir_paged_kv_cache", args):
            cache = TIRPagedKVCache(
                attn_kind="mha",
                **sizes,
                layer_partition=relax.ShapeExpr(list(boundaries)),
                num_hidden_layers=config.layers,
                num_attention_heads=self.heads,
                num_key_value_heads=self.kv_heads,
                qk_head_dim=config.head_dim,
                v_head_dim=config.head_dim,
                mla_original_qk_head_dim=0,
                mla_original_v_head_dim=0,
                rope_mode=RopeMode.NORMAL,
                rope_scale=config.rope_scale,
                rope_theta=config.rope_theta,
                rope_scaling=config.rope_scaling,
                rope_ext_factors=relax.prim_value(0),
                rotary_dim=config.head_dim,
                enable_disaggregation=False,
                dtype="float16",
                target=target,
            )
            self.bb.emit_func_output(cache._expr)

    def add_metadata(self) -> None:
        config = self.config
        metadata = {
            "model_type": "llama",
            "quantization": "q0f16",
            "context_window_size": config.context,
            "prefill_chunk_size": PREFILL_CHUNK,
            "max_batch_size": PREFILL_CHUNK,
            "sliding_window_size": -1,
            "tensor_parallel_shards": self.shards,
            "pipeline_parallel_stages": self.stages,
            "kv_state_kind": "kv_cache",
            "kv_cache": {
                "num_hidden_layers": config.layers,
                "num_attention_heads": self.heads,
                "num_key_value_heads": self.kv_heads,
                "head_dim": config.head_dim,
            },
            "params": [
                {
                    "name": parameter.name,
                    "shape": parameter.shape,
                    "dtype": parameter.dtype,
                    "preprocs": [],
                    "pipeline_stages": parameter.stages,
                }
                for parameter in self.parameters
            ],
            "memory_usage": {},
        }
        string = getattr(relax, "StringImm", None) or tvm.ir.StringImm  # it moved in TVM 0.27
        with self.bb.function("_metadata", []):
            self.bb.emit_func_output(string(json.dumps(metadata)))


def _compile(
    fields: dict[str, Any], shards: int, stages: int, machine: dict[str, Any], path: str
) -> None:
    target = tvm.target.Target(machine)
    module = build_module(LlamaConfig(**fields), shards, stages, target)
    # TVM's own cache leaves some of its GPU kernels for this pipeline to schedule.
    pipeline = relax.get_default_pipeline(target) if machine["kind"] == "cuda" else "default"
    tvm.compile(module, target, relax_pipeline=pipeline).export_library(path)


if __name__ == "__main__":
    _compile(*json.loads(sys.argv[1]))
