import numpy as np
import pytest

from kvffi import vllm
from reference import DTYPES, assert_close, attention, normal, to_numpy, wide


class Batch:
    """Sequences in shuffled blocks of a cache that is otherwise full of NaN."""

    def __init__(self, rng, lengths, heads=(4, 2), size=64, block=16, dtype="float16"):
        self.block, self.lengths = block, np.array(lengths, np.int32)
        counts = -(-self.lengths // block)
        total = int(counts.sum()) + 2
        self.caches = vllm.allocate_kv_cache(
            size, 1, heads[1], block, total, dtype=dtype, device="cpu"
        )
        for cache in self.caches:
            to_numpy(cache)[...] = np.nan
        self.tables = np.full((len(lengths), counts.max() + 1), -12345, np.int32)
        free = iter(rng.permutation(total))
        self.query = normal(rng, (len(lengths), heads[0], size), dtype)
        self.kv, self.slots = [], []
        for table, length, count in zip(self.tables, lengths, counts, strict=True):
            table[:count] = [next(free) for _ in range(count)]
            index = np.arange(length)
            self.slots.append(table[index // block] * block + index % block)
            self.kv.append(normal(rng, (2, length, heads[1], size), dtype))
            vllm.reshape_and_cache(*self.kv[-1], *self.caches, self.slots[-1])

    def arguments(self, **changes):
        return {
            "query": self.query,
            "key_cache": self.caches[0],
            "value_cache": self.caches[1],
            "block_tables": self.tables,
            "context_lens": self.lengths,
            "block_size": self.block,
            "max_context_len": int(self.lengths.max()),
            "out": np.full_like(self.query, 7),
            **changes,
        }

    def attend(self, **changes):
        arguments = self.arguments(**changes)
        vllm.single_query_cached_kv_attention_v1(**arguments)
        return arguments["out"]

    def expected(self):
        rows = [attention(q[None], *kv) for q, kv in zip(self.query, self.kv, strict=True)]
        return np.concatenate(rows)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block", [1, 5, 8, 16, 24, 32])
def test_attention_ignores_nan_in_unused_slots(isa, rng, dtype, block):
    batch = Batch(rng, [13, 0, 1, 97, 700], block=block, dtype=dtype)
    assert_close(batch.attend(), batch.expected(), dtype)


@pytest.mark.parametrize("size", [8, 32, 80, 104, 144, 256, 512])
def test_head_sizes(isa, rng, size):
    batch = Batch(rng, [37, 200], size=size)
    assert_close(batch.attend(), batch.expected())


@pytest.mark.parametrize("heads", [(28, 4), (24, 6), (14, 2), (9, 3), (8, 1), (2, 2)])
def test_head_groups(isa, rng, heads):
    batch = Batch(rng, [37, 3000], heads=heads)
    assert_close(batch.attend(), batch.expected())


@pytest.mark.parametrize("logit", [96, 10_000])
def test_large_logits(isa, rng, logit):
    batch = Batch(rng, [600], heads=(1, 1))
    batch.query[...] = 1
    batch.kv[0][0, 300] = logit / 8
    vllm.reshape_and_cache(*batch.kv[0], *batch.caches, batch.slots[0])
    assert_close(batch.attend(), wide(batch.kv[0][1, 300:301]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_layout_is_vllms(rng, dtype):
    batch = Batch(rng, [21], block=8, dtype=dtype)
    keys, values = map(wide, batch.caches)
    block, offset = np.divmod(batch.slots[0], 8)
    np.testing.assert_array_equal(
        keys[block, :, :, offset].reshape(21, 2, 64), wide(batch.kv[0][0])
    )
    np.testing.assert_array_equal(values[block, :, :, offset], wide(batch.kv[0][1]))


def test_padding_slots(rng):
    caches = vllm.allocate_kv_cache(16, 1, 2, 4, 2, device="cpu")
    kv = normal(rng, (2, 3, 2, 16))
    with pytest.raises(ValueError, match="slot must be from -1 to 7, but is 8"):
        vllm.reshape_and_cache(*kv, *caches, [0, 1, 8])
    assert not any(wide(cache).any() for cache in caches)
    vllm.reshape_and_cache(*kv, *caches, [0, -1, 5])
    want = np.zeros((2, 9, 2, 16))
    want[:, [0, 5]] = kv[:, [0, 2]]
    got = vllm.reconstruct_from_cache(*caches, [*range(8), -1])
    np.testing.assert_array_equal([wide(x) for x in got], want)


def test_offsets_beyond_32_bits(isa, rng):
    blocks = 131_073
    caches = vllm.allocate_kv_cache(128, 1, 8, 16, blocks, device="cpu")
    q, k, v = normal(rng, (3, 1, 8, 128))
    vllm.reshape_and_cache(k, v, *caches, [(blocks - 1) * 16])
    out = np.empty_like(q)
    vllm.single_query_cached_kv_attention_v1(q, *caches, [[blocks - 1]], [1], 16, 1, out)
    np.testing.assert_array_equal(out, v)
    assert not any(to_numpy(cache)[0].any() for cache in caches)


def test_copy_blocks(rng):
    caches = vllm.allocate_kv_cache(16, 2, 2, 4, 6, device="cpu")
    for cache in caches:
        to_numpy(cache)[...] = normal(rng, tuple(cache.shape))
    before = [wide(cache) for cache in caches]
    for mapping in ([0, 1, 2, 1], [0, 1, 1, 2], [0, 1, 2], [0, 1, 2, 6], [-1, 0]):
        with pytest.raises(ValueError, match="block"):
            vllm.copy_blocks(caches, mapping)
    vllm.copy_blocks(caches, [0, 3, 0, 4, 1, 5, 2, 2])
    for cache, old in zip(caches, before, strict=True):
        np.testing.assert_array_equal(wide(cache), old[[0, 1, 2, 0, 0, 1]])


def test_strided_views_and_wide_indices(rng):
    batch = Batch(rng, [40, 9])
    fused = np.zeros((2, 12, 64), np.float16)
    fused[::-1, ::3] = batch.query
    fused.flags.writeable = False
    tables = np.repeat(batch.tables.astype(np.int64), 2, axis=0)[::2]
    assert_close(batch.attend(query=fused[::-1, ::3], block_tables=tables), batch.expected())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": np.zeros((2, 4, 64), np.float32)}, TypeError, "query must be float16"),
        ({"query": np.zeros((2, 3, 64), np.float16)}, ValueError, "multiple of the cache's 2"),
        ({"query": np.zeros((2, 4, 128), np.float16)[..., ::2]}, ValueError, "query .* last axis"),
        ({"context_lens": [40, -1]}, ValueError, r"context_lens\[1\]"),
        ({"context_lens": [41, 9]}, ValueError, "max_context_len"),
        ({"context_lens": [999, 9], "max_context_len": 999}, ValueError, "needs 63 blocks"),
        ({"context_lens": [40, 17]}, ValueError, r"block_tables\[1, 1\]"),
        ({"context_lens": np.zeros(2, np.float32)}, TypeError, "int32 or int64"),
        ({"block_size": 8}, ValueError, "block_size is 8"),
        ({"block_size": 2**32 + 16}, ValueError, "block_size"),
        ({"key_cache": None}, TypeError, "key_cache"),
    ],
)
def test_bad_arguments_write_nothing(rng, change, error, message):
    arguments = Batch(rng, [40, 9]).arguments(**change)
    with pytest.raises(error, match=message):
        vllm.single_query_cached_kv_attention_v1(**arguments)
    assert (arguments["out"] == 7).all()


def test_too_little_scratch_is_refused(rng):
    scratch = {name: np.zeros((1, 4, 1), np.float32) for name in ("exp_sums", "max_logits")}
    arguments = Batch(rng, [513]).arguments(**scratch, tmp_out=np.zeros((1, 4, 1, 64), np.float16))
    with pytest.raises(ValueError, match="parts"):
        vllm.single_query_cached_kv_attention_v2(**arguments)


@pytest.mark.parametrize(
    ("sizes", "error"),
    [
        ((100, 1, 1, 16, 1), ValueError),
        ((64, 0, 1, 16, 1), ValueError),
        ((64, 1, 1, 0, 1), ValueError),
        ((64, 1, 1, 16, -1), ValueError),
        ((64, 1, 2**40, 16, 2**40), MemoryError),
        ((64, 1, 8, 16, 2**44), MemoryError),
    ],
)
def test_bad_sizes(sizes, error):
    with pytest.raises(error):
        vllm.allocate_kv_cache(*sizes, device="cpu")
