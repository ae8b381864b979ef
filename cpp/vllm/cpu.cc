// tvm.contrib.vllm.* on the CPU. Every index is checked before anything is written.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "attention/driver.h"
#include "kernels/dispatch.h"
#include "support/memory.h"
#include "support/threads.h"
#include "vllm/backend.h"

namespace kvffi::vllm {
namespace {

// Where one token of one head starts in each cache.
struct Token {
  Token(const Cache& cache, int64_t block, int64_t offset, int64_t head) {
    const int64_t start = (block * cache.num_heads + head) * cache.head_bytes();
    key = cache.keys + start + offset * 16;
    value = cache.values + start + offset * ElementBytes(cache.type);
  }

  std::byte* key;
  std::byte* value;
};

template <typename Element, bool kWrite>
void CopyToken(const Cache& cache, Token token, std::byte* key, std::byte* value) {
  const auto copy = [](std::byte* stored, std::byte* plain, size_t bytes) {
    std::memcpy(kWrite ? stored : plain, kWrite ? plain : stored, bytes);
  };
  const int64_t size = cache.head_size;
  const int64_t stride = cache.block_size;
  for (size_t at = 0; at < size * sizeof(Element); at += 16)
    copy(token.key + at * stride, key + at, 16);
  for (size_t at = 0; at < size * sizeof(Element); at += sizeof(Element)) {
    copy(token.value + at * stride, value + at, sizeof(Element));
  }
}

template <bool kWrite>
void CopyTokens(const Transfer& transfer) {
  const Cache& cache = transfer.cache;
  const int64_t count = transfer.slots.size(0);
  std::vector<int64_t> slots(count);  // a copy, which no write can change after the check
  for (int64_t i = 0; i < count; ++i) {
    slots[i] = CheckRange("a slot", transfer.slots.index(i), kPaddingSlot,
                          cache.num_blocks * cache.block_size - 1);
  }
  const auto copy =
      cache.type == Dtype::kFloat32 ? CopyToken<uint32_t, kWrite> : CopyToken<uint16_t, kWrite>;
  // By head, so that of two tokens with one slot the later always stays.
  ParallelRanges(
      cache.num_heads, count < 32 ? cache.num_heads : 1, [&](int64_t begin, int64_t end) {
        for (int64_t i = 0; i < count; ++i) {
          for (int64_t head = begin; head < end && slots[i] != kPaddingSlot; ++head) {
            copy(cache,
                 Token(cache, slots[i] / cache.block_size, slots[i] % cache.block_size, head),
                 transfer.keys.at(i, head), transfer.values.at(i, head));
          }
        }
      });
}

void CopyBlocks(const BlockCopies& copies) {
  ParallelFor(std::ssize(copies.layers), [&](int64_t layer) {
    const Cache& cache = copies.layers[layer];
    const int64_t bytes = cache.num_heads * cache.head_bytes();
    for (const auto& [source, target] : copies.pairs) {
      std::memcpy(cache.keys + target * bytes, cache.keys + source * bytes, bytes);
      std::memcpy(cache.values + target * bytes, cache.values + source * bytes, bytes);
    }
  });
}

// Transposes each block into tiles just before the kernels read it, while it is in the nearest
// caches. That hides behind the wait for memory, so this layout needs no kernels of its own.
class BlockTables final : public KeySource {
 public:
  explicit BlockTables(const Decode& decode)
      : decode_(decode),
        cache_(decode.cache),
        record_bytes_(RecordBytes(cache_.type, Side::kKey, RoundUp(cache_.head_size, 16))) {}

  void Scan(const KeyRange& range, BlockSink& sink) const override {
    thread_local Scratch scratch;
    auto* staged = scratch.Get<std::byte>(2 * record_bytes_ * kBlockTiles);
    for (int64_t start = range.begin; start < range.end; start += kBlockTokens) {
      Block block;
      block.format = {cache_.type, cache_.type};
      block.count = static_cast<int>(CeilDiv(std::min(kBlockTokens, range.end - start), 16));
      for (int64_t t = 0; t < block.count; ++t) {
        const int64_t index = start + t * 16;
        std::byte* k = staged + 2 * t * record_bytes_;
        std::byte* v = k + record_bytes_;
        const auto lanes = static_cast<int>(std::min<int64_t>(16, range.end - index));
        block.tiles[t] = {k, v, index, 0, lanes};
        Stage(range, index, lanes, k, v);
        AimPrefetch(range, index + kBlockTokens < range.end ? index + kBlockTokens : index, block,
                    t);
      }
      sink.Take(block);
    }
  }

 private:
  Token Find(const KeyRange& range, int64_t index) const {
    const TensorArg& tables = decode_.block_tables;
    const int64_t block =
        tables.index(range.span.first_token * tables.view().stride(0) + index / cache_.block_size);
    return {cache_, block, index % cache_.block_size, range.head};
  }

  // A block's tokens are interleaved, so each tile fetches its share of the block's bytes.
  void AimPrefetch(const KeyRange& range, int64_t index, Block& block, int64_t t) const {
    const int64_t offset = index % cache_.block_size;
    const Token first = Find(range, index - offset);
    block.next_k[t] = first.key + offset * cache_.head_size * ElementBytes(cache_.type);
    block.next_v[t] = first.value + offset * cache_.head_size * ElementBytes(cache_.type);
  }

  void Stage(const KeyRange& range, int64_t index, int lanes, std::byte* k, std::byte* v) const {
    if (cache_.type == Dtype::kFloat32) {
      Gather<uint32_t>(range, index, lanes, k, v);
    } else if (cache_.block_size % 8 != 0) {
      Gather<uint16_t>(range, index, lanes, k, v);
    } else {
      Transpose(Find(range, index), Find(range, lanes > 8 ? index + 8 : index), k, v);
    }
    const int64_t used = cache_.head_size * 16 * ElementBytes(cache_.type);
    std::memset(k + used, 0, record_bytes_ - used);
  }

  // Eight tokens from `low` and eight from `high`.
  void Transpose(Token low, Token high, std::byte* k, std::byte* v) const {
    const auto words = [](std::byte* data) { return reinterpret_cast<uint16_t*>(data); };
    const auto transpose = ActiveKernels().transpose;
    const int64_t stride = cache_.block_size;
    const int64_t chunks = cache_.head_size / 16;
    transpose(
        {words(low.key), words(high.key), 8, 8 * stride, words(k), 16, 128, cache_.head_size / 8});
    for (const int64_t half : {0, 1}) {
      const uint16_t* source = words(half == 0 ? low.value : high.value);
      uint16_t* target = words(v) + half * 128;
      transpose({source, source + 8 * stride, stride, 16 * stride, target, 16, 256, chunks});
      if (cache_.head_size % 16 == 0) continue;
      source += chunks * 16 * stride;
      transpose({source, source, stride, 0, target + chunks * 256, 16, 0, 1});
    }
  }

  template <typename Element>
  void Gather(const KeyRange& range, int64_t index, int lanes, std::byte* k, std::byte* v) const {
    constexpr int64_t kX = 16 / sizeof(Element);
    const int64_t stride = cache_.block_size;
    const int64_t size = cache_.head_size;
    for (int64_t lane = 0; lane < lanes; ++lane) {
      const Token token = Find(range, index + lane);
      const auto* key = reinterpret_cast<const Element*>(token.key);
      const auto* value = reinterpret_cast<const Element*>(token.value);
      for (int64_t d = 0; d < size; d += kX) {
        Element* keys = reinterpret_cast<Element*>(k) + d * 16 + lane;
        Element* values = reinterpret_cast<Element*>(v) + (d / 16 * 16 + lane) * 16 + d % 16;
#pragma GCC unroll 8
        for (int64_t i = 0; i < kX; ++i) {
          keys[i * 16] = key[d * stride + i];
          values[i] = value[(d + i) * stride];
        }
      }
    }
  }

  const Decode& decode_;
  const Cache& cache_;
  const int64_t record_bytes_;
};

int64_t CheckedLength(const Decode& decode, int64_t seq) {
  const Cache& cache = decode.cache;
  const TensorArg& tables = decode.block_tables;
  const int64_t length = decode.context_lens.index(seq);
  if (length < 0 || length > decode.max_context_len) {
    Fail(Error::kValue, "context_lens[", seq, "] must be from 0 to max_context_len (",
         decode.max_context_len, "), but is ", length);
  }
  const int64_t blocks = CeilDiv(length, cache.block_size);
  if (blocks > tables.size(1)) {
    Fail(Error::kValue, "context_lens[", seq, "] is ", length, " and needs ", blocks,
         " blocks, but block_tables has ", tables.size(1), " for each sequence");
  }
  for (int64_t i = 0; i < blocks; ++i) {
    const int64_t block = tables.index(seq * tables.view().stride(0) + i);
    if (block < 0 || block >= cache.num_blocks) {
      Fail(Error::kValue, "block_tables[", seq, ", ", i, "] must be from 0 to ",
           cache.num_blocks - 1, ", but is ", block);
    }
  }
  return length;
}

void Attend(const Decode& decode, const Partitions* /*scratch*/) {
  thread_local std::vector<QuerySpan> spans;
  spans.clear();
  for (int64_t seq = 0; seq < decode.num_seqs; ++seq) {
    const int64_t length = CheckedLength(decode, seq);
    spans.push_back({seq, 1, length, length});
  }
  const Cache& cache = decode.cache;
  RunAttention({.spans = spans,
                .num_heads = cache.num_heads,
                .group = decode.num_query_heads / cache.num_heads,
                .k_dim = cache.head_size,
                .v_dim = cache.head_size,
                .scale = 1 / std::sqrt(static_cast<float>(cache.head_size)),
                .q = decode.query,
                .out = decode.out},
               BlockTables(decode));
}

void TakeAnyType(Dtype /*type*/) {}

}  // namespace

const Backend& CpuBackend() {
  static constexpr Backend kBackend = {TakeAnyType, CopyTokens<true>, CopyTokens<false>, CopyBlocks,
                                       Attend};
  return kBackend;
}

}  // namespace kvffi::vllm
