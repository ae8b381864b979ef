"""Modules with linear layers, written as MLC-LLM writes them, and their answers in float64."""

from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (gives NumPy bfloat16)
import numpy as np
import tvm
from tvm import relax, te, tirx

import kvffi

CPUS = {"avx512": "skylake-avx512", "avx2": "haswell", "sse": "x86-64"}
NEON = {"kind": "llvm", "mtriple": "aarch64-linux-gnu"}
# The largest relative error of one rounding.
ROUNDING = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def host():
    return tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})


def dequantize(words, scales, depth, *, zero=7, mask=15, group=32, interleaved=False):
    """In two stages, as MLC-LLM has it. The options make functions that only look like it."""
    shape, dtype = (words.shape[0], tirx.IntImm("int64", depth)), scales.dtype

    def code(i, k):
        place = k % 8 % 2 * 4 + k % 8 // 2 if interleaved else k % 8
        shifted = tirx.shift_right(words[i, k // 8], (place * 4).astype("uint32"))
        return tirx.bitwise_and(shifted, tirx.const(mask, "uint32")).astype(dtype)

    codes = te.compute(shape, code)
    return te.compute(
        shape,
        lambda i, k: tirx.Mul(
            tirx.Sub(codes[i, k], tirx.const(zero, dtype)), scales[i, k // group]
        ),
        name="dequantize",
    )


def tensor(name, shape, dtype):
    return relax.Var(name, relax.TensorType(shape, dtype))


def size(name):
    return tirx.Var(name, "int64")


@dataclass(frozen=True)
class Layer:
    """`x @ weight.T`, for any number of rows and any width."""

    depth: int
    dtype: str
    four_bit: bool = False
    out_dtype: str | None = None

    def __str__(self):
        return f"{'q4' * self.four_bit}{self.dtype}-{self.depth}-{self.out_dtype or 'same'}"

    def parameters(self, width):
        groups = -(-self.depth // 32)
        if not self.four_bit:
            return [tensor("weight", (width, self.depth), self.dtype)]
        words = tensor("words", (width, groups * 4), "uint32")
        return [words, tensor("scales", (width, groups), self.dtype)]

    def emit_weight(self, builder, stored, **options):
        if not self.four_bit:
            return stored[0]
        return builder.emit_te(dequantize, *stored, self.depth, **options)

    def module(self, leading=None, width=None, **options):
        leading = (size("n"),) if leading is None else leading
        x = tensor("x", (*leading, self.depth), self.dtype)
        stored, builder = self.parameters(width or size("width")), relax.BlockBuilder()
        with builder.function("main", [x, *stored]):
            with builder.dataflow():
                weight = self.emit_weight(builder, stored, **options)
                out = builder.emit_output(relax.op.linear(x, weight, out_dtype=self.out_dtype))
            builder.emit_func_output(out)
        return builder.get()

    def weights(self, rng, width):
        """Random weights as they are stored, and in float64."""
        if not self.four_bit:
            weight = rng.standard_normal((width, self.depth)).astype(self.dtype)
            return [weight], weight.astype(float)
        groups = -(-self.depth // 32)
        codes = rng.integers(0, 16, (width, groups * 32), np.uint32)
        scales = rng.uniform(0.1, 0.4, (width, groups)).astype(self.dtype)
        shifts = np.arange(0, 32, 4, dtype=np.uint32)
        words = (codes.reshape(width, -1, 8) << shifts).sum(2, dtype=np.uint32)
        weight = (codes - 7.0) * scales.astype(float).repeat(32, 1)
        return [words, scales], weight[:, : self.depth]

    def check(self, out, x, weight):
        """Each result is within one rounding, and a small share of its terms' usual size."""
        x, dtype = x.astype(float), self.out_dtype or self.dtype
        expected = x @ weight.T
        usual = np.sqrt((x**2).sum(-1, keepdims=True) * (weight**2).mean(1))
        share = 1e-5 if self.dtype == "float32" else 2e-4 if dtype == "float32" else 1e-3
        assert out.shape == expected.shape and out.dtype == dtype
        error = np.abs(out.astype(float) - expected)
        assert (error <= ROUNDING[dtype] * np.abs(expected) + share * usual + 1e-7).all()


def names(module):
    return {name.name_hint for name in module.get_global_vars()}


def module_of(inputs, body):
    builder = relax.BlockBuilder()
    with builder.function("main", inputs):
        builder.emit_func_output(body(builder, *inputs))
    return builder.get()


def scheduled(module, target):
    with target:
        return kvffi.transform.ScheduleMatmul()(module)


def runner(module, target):
    """The compiled function, on NumPy arrays."""
    function = relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]
    return lambda *arrays: function(*map(tvm.runtime.tensor, arrays)).numpy()
