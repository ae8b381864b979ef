// The arguments of tvm.contrib.vllm.*, checked as far as they can be without reading a device's
// memory. With x = 16 / element size:
//
//   key cache     [num_blocks, num_heads, head_size / x, block_size, x]
//   value cache   [num_blocks, num_heads, head_size, block_size]
//   slot          block * block_size + offset, or -1 for padding
#pragma once

#include <tvm/ffi/container/array.h>

#include <utility>
#include <vector>

#include "backend/rows.h"
#include "format/tile.h"
#include "support/tensor.h"

namespace kvffi::vllm {

inline constexpr int64_t kPaddingSlot = -1;
inline constexpr int64_t kPartitionTokens = 512;  // of the scratch tensors of v2

inline int64_t KeyChunk(Dtype type) { return 16 / ElementBytes(type); }  // x

// One layer's caches, both contiguous.
struct Cache {
  std::byte* keys;
  std::byte* values;
  DLDevice device;
  Dtype type;
  int64_t num_blocks;
  int64_t num_heads;
  int64_t head_size;
  int64_t block_size;

  // One head of one block, in either cache.
  int64_t head_bytes() const { return head_size * block_size * ElementBytes(type); }
};

// Tokens on their way into or out of their slots.
struct Transfer {
  Cache cache;
  HeadRows keys;
  HeadRows values;
  TensorArg slots;
};

struct BlockCopies {
  std::vector<Cache> layers;
  std::vector<std::pair<int64_t, int64_t>> pairs;  // source, target; no order matters
};

struct Decode {
  Cache cache;
  int64_t num_seqs;
  int64_t num_query_heads;
  int64_t max_context_len;
  HeadRows query;
  HeadRows out;
  TensorArg block_tables;
  TensorArg context_lens;
};

// The scratch tensors of v2, contiguous.
struct Partitions {
  float* exp_sums;
  float* max_logits;
  std::byte* tmp_out;
  int64_t count;
};

void CheckHeadSize(int64_t head_size, Dtype type);
Cache CheckCache(ffi::TensorView key_cache, ffi::TensorView value_cache);
TensorArg CheckSlots(const Cache& cache, ffi::TensorView slot_mapping);
Transfer CheckTransfer(const Cache& cache, ffi::TensorView key, ffi::TensorView value,
                       const TensorArg& slots);
BlockCopies CheckBlockCopies(const ffi::Array<ffi::Any>& caches, ffi::TensorView block_mapping);
Decode CheckDecode(ffi::TensorView query, const Cache& cache, ffi::TensorView block_tables,
                   ffi::TensorView context_lens, int64_t block_size,
                   ffi::TensorView max_context_len, ffi::TensorView out);
Partitions CheckPartitions(const Decode& decode, ffi::TensorView exp_sums,
                           ffi::TensorView max_logits, ffi::TensorView tmp_out,
                           ffi::TensorView query, ffi::TensorView out);

}  // namespace kvffi::vllm
