"""A compiled module calls every function by TVM's name, as a model would."""

import numpy as np
import pytest
import tvm
from tvm import relax

import kvffi
from reference import assert_close, attention, normal, to_numpy, wide

LENGTH, HEADS, KV_HEADS, SIZE = 600, 4, 2, 64
BLOCKS = -(-LENGTH // 16)


def build(arrays):
    def tensor(*shape, dtype="float16"):
        return relax.TensorType(shape, dtype)

    def pure(name, *args, result):
        call = relax.call_pure_packed("tvm.contrib.vllm." + name, *args, ty_args=result)
        return builder.emit(call)

    def attend(suffix, *outputs):
        name = "tvm.contrib.vllm.single_query_cached_kv_attention" + suffix
        inputs = [q, keys, values, table, lengths, relax.prim_value(16), lengths]
        return builder.emit(relax.call_dps_packed(name, inputs, out_ty=list(outputs)))

    def items(pair):
        return [builder.emit(relax.TupleGetItem(pair, i)) for i in range(2)]

    builder = relax.BlockBuilder()
    params = [relax.Var(name, tensor(*x.shape, dtype=x.dtype.name)) for name, x in arrays.items()]
    q, k, v, slots, mapping, table, lengths = params
    caches = [
        tensor(2 * BLOCKS, KV_HEADS, SIZE // 8, 16, 8),
        tensor(2 * BLOCKS, KV_HEADS, SIZE, 16),
    ]
    with builder.function("main", params, pure=False):
        sizes = map(relax.prim_value, (SIZE, 1, KV_HEADS, 16, 2 * BLOCKS))
        empty = pure("allocate_kv_cache", *sizes, result=caches)
        filled = pure("reshape_and_cache", k, v, *items(empty), slots, result=caches)
        builder.emit(relax.ExternFunc("tvm.contrib.vllm.copy_blocks")(filled, mapping))
        keys, values = items(filled)
        read = pure("reconstruct_from_cache", keys, values, slots, result=[k.ty, v.ty])
        scratch = [tensor(1, HEADS, 2, dtype="float32")] * 2 + [tensor(1, HEADS, 2, SIZE)]
        outputs = [attend("_v1", q.ty)]
        for suffix in ("_v2", ""):
            outputs.append(builder.emit(relax.TupleGetItem(attend(suffix, *scratch, q.ty), 3)))
        builder.emit_func_output([*items(read), *outputs])
    pipeline = relax.get_default_pipeline(tvm.target.Target("llvm"))  # it drops unused pure calls
    return tvm.compile(builder.get(), target="llvm", relax_pipeline=pipeline)


@pytest.fixture(scope="module")
def compiled():
    rng = np.random.default_rng(0)
    copies = BLOCKS + rng.permutation(BLOCKS)
    arrays = {
        "q": normal(rng, (1, HEADS, SIZE)),
        "k": normal(rng, (LENGTH, KV_HEADS, SIZE)),
        "v": normal(rng, (LENGTH, KV_HEADS, SIZE)),
        "slots": np.arange(LENGTH, dtype=np.int32),
        "mapping": np.stack([np.arange(BLOCKS), copies], axis=1).ravel(),
        "table": copies.astype(np.int32)[None],
        "lengths": np.array([LENGTH], np.int32),
    }
    return build(arrays), arrays


def test_compiled_module_matches_numpy(isa, compiled, monkeypatch):
    monkeypatch.setenv("KVFFI_DEVICE", "cpu")
    executable, arrays = compiled
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    k, v, *outputs = main(*map(tvm.runtime.tensor, arrays.values()))
    np.testing.assert_array_equal([wide(k), wide(v)], [arrays["k"], arrays["v"]])
    assert len(outputs) == 3
    for out in outputs:
        assert_close(out, attention(arrays["q"], arrays["k"], arrays["v"]))


def test_tensors_without_strides_as_te_extern_passes_them(rng):
    q, (k, v) = normal(rng, (1, HEADS, SIZE)), normal(rng, (2, 20, KV_HEADS, SIZE))
    caches = kvffi.vllm.allocate_kv_cache(SIZE, 1, KV_HEADS, 16, 2, device="cpu")
    kvffi.vllm.reshape_and_cache(k, v, *caches, range(20))
    arrays = [q, *map(to_numpy, caches), np.array([[0, 1]], np.int32), np.array([20], np.int32)]
    inputs = [tvm.te.placeholder(x.shape, x.dtype.name) for x in arrays]
    name = "tvm.contrib.vllm.single_query_cached_kv_attention_v1"
    out = tvm.te.extern(
        q.shape, inputs, lambda i, o: tvm.tirx.call_packed(name, *i, 16, i[-1], *o), dtype="float16"
    )
    function = tvm.tirx.build(tvm.te.create_prim_func([*inputs, out]), target="llvm")
    result = tvm.runtime.empty(q.shape, "float16")
    function(*map(tvm.runtime.tensor, arrays), result)
    assert_close(result, attention(q, k, v))
