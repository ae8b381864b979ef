"""A compiled module calls `tvm.contrib.vllm.*`. kvffi is installed, but never imported."""

import tvm
from tvm import relax

HEAD_SIZE, LAYERS, HEADS, BLOCK_SIZE, BLOCKS = 128, 2, 8, 16, 64
keys = relax.TensorType((BLOCKS, HEADS, HEAD_SIZE // 8, BLOCK_SIZE, 8), "float16")
values = relax.TensorType((BLOCKS, HEADS, HEAD_SIZE, BLOCK_SIZE), "float16")

builder = relax.BlockBuilder()
with builder.function("allocate", []):
    sizes = map(relax.prim_value, (HEAD_SIZE, LAYERS, HEADS, BLOCK_SIZE, BLOCKS))
    result = relax.TupleType([keys, values] * LAYERS)
    call = relax.call_pure_packed("tvm.contrib.vllm.allocate_kv_cache", *sizes, ty_args=result)
    builder.emit_func_output(call)

caches = relax.VirtualMachine(tvm.compile(builder.get(), "llvm"), tvm.cpu())["allocate"]()
print(f"{len(caches)} caches; keys {tuple(caches[0].shape)}, values {tuple(caches[1].shape)}")
