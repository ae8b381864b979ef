// The arguments of the kernels of tvm.contrib.vllm.*. Elements are 16 bits wide, and strides count
// elements.
#pragma once

#include <cstdint>

namespace kvffi::cuda::vllm {

// One layer's caches in the vLLM layout, both aligned to 16 bytes.
struct Pages {
  uint16_t* keys;
  uint16_t* values;
  int64_t num_blocks;
  int64_t num_heads;
  int head_size;
  int block_size;
};

// [token, head, channel]
struct Rows {
  uint16_t* data;
  int64_t token_stride;
  int64_t head_stride;
};

// No host has seen these, so the kernels must not trust them.
struct Indices {
  const void* data;
  bool wide;  // int64, and not int32
};

struct TokenCopy {
  Pages pages;
  Rows keys;
  Rows values;
  Indices slots;
  int64_t count;
};

// It travels as the kernel's argument, which may take 4 KiB, so nothing has to be uploaded.
struct BlockCopy {
  static constexpr int kMaxCaches = 64;
  static constexpr int kMaxPairs = 128;

  struct Cache {
    void* data;
    int64_t block_bytes;
  };
  struct Pair {
    int64_t source;
    int64_t target;
  };

  Cache caches[kMaxCaches];
  Pair pairs[kMaxPairs];
  int num_caches;
  int num_pairs;
};

// Room for the results of `count` parts of each context: [seq, head, part], and channels in `out`.
struct Parts {
  float* sums;
  float* maxima;
  uint16_t* out;
  int64_t count;  // 0 if there is no room
};

struct Attention {
  Pages pages;
  bool bfloat16;
  int64_t num_seqs;
  int64_t group;  // query heads for each KV head
  Rows query;
  Rows out;
  Indices tables;
  int64_t table_stride;
  Indices lengths;
  int64_t max_length;  // fits in 31 bits and in a row of the tables
  Parts parts;
};

}  // namespace kvffi::cuda::vllm
