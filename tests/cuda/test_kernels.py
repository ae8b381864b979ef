"""The CUDA kernels, on a GPU or on the emulator: the CPU's own cases, and those of a GPU alone."""

import numpy as np
import pytest

from gpu import Remote, get, put, scratch_for, view
from kvffi import vllm
from reference import assert_close, normal, to_numpy, wide

from ..vllm import test_cpu
from ..vllm.test_cpu import (  # noqa: F401  (pytest collects them here too)
    Batch,
    test_attention_ignores_nan_in_unused_slots,
    test_copy_blocks,
    test_head_groups,
    test_head_sizes,
    test_large_logits,
    test_layout_is_vllms,
    test_strided_views_and_wide_indices,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def remote(monkeypatch):
    """Sends the calls of the CPU's cases to the GPU."""
    monkeypatch.setattr(test_cpu, "vllm", Remote(split=False))
    return test_cpu.vllm


@pytest.fixture(params=["whole", "split"])
def isa(request, remote):
    """Where the CPU has instruction sets, a GPU has v1 and v2."""
    remote.split = request.param == "split"


def on_gpu(arguments):
    return {name: x if isinstance(x, int) else put(x) for name, x in arguments.items()}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("heads", "size"),
    [((2, 2), 128), ((4, 2), 24), ((8, 2), 128), ((19, 1), 64), ((8, 1), 512), ((5, 1), 1024)],
)
def test_every_instance_of_the_kernel(isa, rng, heads, size, dtype):
    batch = Batch(rng, [64, 577], heads=heads, size=size, dtype=dtype)
    assert_close(batch.attend(), batch.expected(), dtype)


def test_lengths_around_tiles_and_parts(isa, rng):
    batch = Batch(rng, [7, 8, 9, 63, 65, 256, 257, 511, 512, 513, 1025], heads=(2, 1), size=16)
    assert_close(batch.attend(), batch.expected())


def test_a_large_batch_gets_longer_parts(remote, rng):
    remote.split = True
    batch = Batch(rng, [2100] + [1] * 700, heads=(1, 1), size=8)
    assert_close(batch.attend(), batch.expected())


def test_out_may_be_the_query(rng):
    batch = Batch(rng, [600, 5], heads=(12, 1))
    arguments = on_gpu(batch.arguments(**scratch_for(batch.query, 600)))
    vllm.single_query_cached_kv_attention(**arguments | {"out": arguments["query"]})
    assert_close(get(arguments["query"]), batch.expected())


@pytest.mark.parametrize("block", [5, 16])
@pytest.mark.parametrize("bad", [-1, "capacity", 2**31 - 1, 2**32, -(2**63)])
def test_a_bad_block_makes_its_sequence_nan(isa, rng, block, bad):
    batch = Batch(rng, [20, 600, 9], size=8, block=block)
    tables = batch.tables.astype(np.int64)
    tables[1, 550 // block] = batch.caches[0].shape[0] if bad == "capacity" else bad
    out = batch.attend(block_tables=tables)
    assert np.isnan(out[1]).all()
    assert_close(out[::2], batch.expected()[::2])


@pytest.mark.parametrize(("length", "longest"), [(-1, 600), (601, 600), (2**32, 600), (999, 999)])
def test_a_bad_length_makes_its_sequence_nan(isa, rng, length, longest):
    batch = Batch(rng, [20, 600], size=8)
    out = batch.attend(
        block_tables=batch.tables[:, :-1].copy(),
        context_lens=np.array([20, length]),
        max_context_len=longest,
    )
    assert np.isnan(out[1]).all()
    assert_close(out[0], batch.expected()[0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_padding_and_bad_slots_touch_nothing(rng, dtype):
    caches = vllm.allocate_kv_cache(16, 1, 2, 4, 2, dtype=dtype, device="cuda")
    bad = [8, -2, 2**32, 2**63 - 1]
    kv = normal(rng, (2, 7, 2, 16), dtype)
    vllm.reshape_and_cache(*map(put, kv), *caches, [0, -1, 5, *bad])
    want = np.zeros((2, 13, 2, 16))
    want[:, [0, 5]], want[:, 9:] = wide(kv[:, [0, 2]]), np.nan
    got = vllm.reconstruct_from_cache(*caches, [*range(8), -1, *bad])
    np.testing.assert_array_equal([wide(get(x)) for x in got], want)


def test_offsets_beyond_32_bits(rng):
    blocks = 131_073
    caches = vllm.allocate_kv_cache(128, 1, 8, 16, blocks, device="cuda")
    q, k, v = normal(rng, (3, 1, 8, 128))
    vllm.reshape_and_cache(put(k), put(v), *caches, [(blocks - 1) * 16])
    vllm.copy_blocks(caches, [blocks - 1, blocks - 2])
    for block in (blocks - 1, blocks - 2):
        out = put(q)
        vllm.single_query_cached_kv_attention_v1(put(q), *caches, [[block]], [1], 16, 1, out)
        np.testing.assert_array_equal(get(out), v)
    assert not any(get(x).any() for x in vllm.reconstruct_from_cache(*caches, range(16)))


def test_copies_that_need_several_launches(remote, rng):
    layers = [(8, 1, 1, 1, 300)] * 32 + [(24, 1, 3, 5, 300)]
    caches = [x for sizes in layers for x in vllm.allocate_kv_cache(*sizes, device="cpu")]
    for cache in caches:
        to_numpy(cache)[...] = normal(rng, tuple(cache.shape))
    before = [wide(cache) for cache in caches]
    mapping, origin = rng.permutation(300)[:260], np.arange(300)
    origin[mapping[1::2]] = mapping[::2]
    remote.copy_blocks(caches, mapping)
    for cache, old in zip(caches, before, strict=True):
        np.testing.assert_array_equal(wide(cache), old[origin])


def test_nothing_to_do():
    caches = vllm.allocate_kv_cache(8, 1, 1, 16, 0, device="cuda")
    key, value = vllm.reconstruct_from_cache(*caches, [])
    assert key.shape == (0, 1, 8)
    vllm.reshape_and_cache(key, value, *caches, [])
    vllm.copy_blocks(caches, [])
    tables = put(np.zeros((0, 1), np.int32))
    vllm.single_query_cached_kv_attention_v1(key, *caches, tables, [], 16, 0, value)
    out = put(np.ones((1, 1, 8), np.float16))
    vllm.single_query_cached_kv_attention_v1(out, *caches, [[]], [0], 16, 0, out)
    assert not get(out).any()


@pytest.mark.parametrize(
    "name", ["query", "value_cache", "block_tables", "context_lens", "exp_sums", "tmp_out", "out"]
)
def test_mixed_devices_are_refused(rng, name):
    batch = Batch(rng, [9])
    arguments = batch.arguments(**scratch_for(batch.query, 9))
    with pytest.raises(ValueError, match=f"{name} must be on cuda:0, but is on cpu"):
        vllm.single_query_cached_kv_attention(**on_gpu(arguments) | {name: arguments[name]})


def test_what_the_host_reads_must_be_on_the_cpu(rng):
    arguments = on_gpu(Batch(rng, [9]).arguments(max_context_len=np.array([9])))
    with pytest.raises(ValueError, match="max_context_len must be on cpu"):
        vllm.single_query_cached_kv_attention_v1(**arguments)
    with pytest.raises(ValueError, match="block_mapping must be on cpu"):
        vllm.copy_blocks([arguments["key_cache"], arguments["value_cache"]], put(np.arange(2)))


def test_caches_that_the_kernels_cannot_read_are_refused():
    with pytest.raises(TypeError, match="float16 or bfloat16, not float32"):
        vllm.allocate_kv_cache(8, 1, 1, 16, 1, dtype="float32", device="cuda")
    with pytest.raises(MemoryError, match="bytes on cuda:0"):
        vllm.allocate_kv_cache(128, 1, 8, 16, 2**30, device="cuda")
    keys, values = vllm.allocate_kv_cache(8, 1, 1, 16, 1, device="cuda")
    shifted = view(put(np.zeros(999, np.uint8)), 2, get(values))
    with pytest.raises(ValueError, match="aligned to 16 bytes"):
        vllm.reconstruct_from_cache(keys, shifted, [0])
