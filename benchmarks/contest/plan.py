"""Who competes, and on what."""

from __future__ import annotations

import importlib
from typing import NamedTuple

from .problem import Problem, Runner, Shape, Work


class Contender(NamedTuple):
    title: str
    module: str  # imported on first use, so that a run needs only the peers that it names
    function: str
    arguments: tuple[str, ...] = ()

    @property
    def in_bfloat16(self) -> bool:
        """Whether it may round the operands of both products to bfloat16, for a higher peak."""
        return "bfloat16" in self.arguments

    @property
    def is_quantized(self) -> bool:
        return any(name in self.arguments for name in ("q8", "q4", "r4", "r3", "u8", "u4"))

    @property
    def is_peer(self) -> bool:
        return self.module != "ours"

    def prepare(self, problem: Problem) -> Runner:
        module = importlib.import_module(f"{__package__}.{self.module}")
        runner: Runner = getattr(module, self.function)(problem, *self.arguments)
        return runner


CONTENDERS = {
    "kvffi:float16": Contender("kvffi float16", "ours", "paged_cache", ("float16",)),
    "kvffi:bfloat16": Contender("kvffi bfloat16", "ours", "paged_cache", ("bfloat16",)),
    "kvffi:q8": Contender("kvffi q8", "ours", "paged_cache", ("q8",)),
    "kvffi:q4": Contender("kvffi q4", "ours", "paged_cache", ("q4",)),
    "kvffi:r4": Contender("kvffi r4", "ours", "paged_cache", ("r4",)),
    "kvffi:r3": Contender("kvffi r3", "ours", "paged_cache", ("r3",)),
    "kvffi:vllm": Contender("kvffi, vLLM layout", "ours", "vllm_layout"),
    **{
        f"{library}:{dtype}": Contender(f"{title} {dtype}", module, function, (dtype,))
        for library, title, module, function in (
            ("openvino", "OpenVINO", "openvino_peer", "attention"),
            ("zentorch", "zentorch", "torch_peer", "zentorch_attention"),
            ("torch", "PyTorch", "torch_peer", "attention"),
        )
        for dtype in ("float32", "bfloat16")
    },
    "openvino:u8": Contender("OpenVINO u8", "openvino_peer", "attention", ("u8",)),
    "openvino:u4": Contender("OpenVINO u4", "openvino_peer", "attention", ("u4",)),
    "onnx:float32": Contender("ONNX Runtime float32", "onnx_peer", "attention", ("float32",)),
    "tvm:float16": Contender("TVM float16", "tvm_peer", "paged_cache"),
}
ONE_THREAD = Contender("kvffi float16, one thread", "ours", "on_one_thread")

SHAPES = {
    "A": Shape(32, 8, 128),
    "B": Shape(9, 3, 64),
    "one-head": Shape(8, 1, 128),
    **{f"group{group}": Shape(8 * group, 8, 128) for group in (1, 2, 3, 5, 6, 7, 8, 12, 16)},
    **{f"dim{dim}": Shape(32, 8, dim) for dim in (64, 80, 96, 192, 256)},
}

WORKS = {
    "d4k": Work("decode 4k", 1, 1, 4096),
    "d32k": Work("decode 32k", 1, 1, 32768),
    "b16": Work("decode 16 x 1k", 16, 1, 1024),
    "shared": Work("decode 16 that share 4k", 16, 1, 4112, shared=4096),
    # A prefill's keys come from its arguments, so more layers would not make them colder.
    "p2k": Work("prefill 2k", 1, 2048, 2048, layers=1),
    # Unlike a prefill in one step, this reads pages, and so feels how they are stored.
    "c512": Work("prefill 512 after 2k", 1, 512, 2560, layers=1),
    # As many layers as a model has: with thousands, a step's overhead would vanish among them.
    "d64": Work("decode 64", 1, 1, 64, layers=32),
    "d256": Work("decode 256", 1, 1, 256, layers=32),
    "d1k": Work("decode 1k", 1, 1, 1024),
    **{f"s{new}": Work(f"{new} tokens after 4k", 1, new, 4096) for new in (2, 4, 8, 16)},
}
LONG = Work("decode 320k", 1, 1, 10 * WORKS["d32k"].context)

MAIN_CASES = [(shape, work) for shape in "AB" for work in ("d4k", "d32k", "b16", "p2k")]
DEFAULT_CASES = [*MAIN_CASES, ("A", "shared"), ("B", "shared"), ("one-head", "d32k")]
SWEEP_CASES = [
    *((shape, "d4k") for shape in SHAPES if shape != "one-head"),
    *((shape, work) for shape in "AB" for work in WORKS if (shape, work) not in DEFAULT_CASES),
]
