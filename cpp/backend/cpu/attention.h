// Runs attention for a batch: cuts it into pieces for the threads, and merges their results. Where
// the keys lie is up to a KeySource.
#pragma once

#include <functional>
#include <span>

#include "backend/cpu/records.h"

namespace kvffi {

// A rotary embedding for each token of a batch: shape.dim cosines, then as many sines.
struct TokenRope {
  RopeShape shape = {};
  const float* table = nullptr;  // null for none

  TokenRope from(int64_t token) const {
    return {shape, table == nullptr ? nullptr : table + token * 2 * shape.dim};
  }

  void Apply(const Kernels& kernels, int64_t token, float* x) const {
    if (table == nullptr) return;
    const float* cos = from(token).table;
    kernels.rotate(shape, cos, cos + shape.dim, x);
  }
};

// One sequence's queries. Each sees the keys up to its own index, in [first_key, num_keys).
struct QuerySpan {
  int64_t first_token;  // in the batch
  int64_t num_tokens;
  int64_t first_index;  // of the first query among the sequence's keys
  int64_t num_keys;
  int64_t first_key = 0;
  int64_t window = 0;  // if positive, a query sees only this many latest positions
  const TreeMask* tree = nullptr;
  const void* keys = nullptr;  // for the KeySource
};

struct AttentionJob {
  std::span<const QuerySpan> spans;
  int64_t num_heads;  // of keys
  int64_t gqa_ratio;  // query heads for each
  int64_t k_dim;
  int64_t v_dim;
  float scale;
  HeadRows q;
  TokenRope rope = {};
  HeadRows out = {};
  float* lse = nullptr;      // optional [token, query head]: the base-2 log of the softmax's sum
  bool heads_apart = false;  // each head reads other tokens, so a KeyRange has one head

  float& LogSum(int64_t token, int64_t head) const {
    return lse[token * num_heads * gqa_ratio + head];
  }
  // Rotated, scaled for base 2, and padded with zeros to a multiple of 16.
  void LoadQuery(const Kernels& kernels, int64_t token, int64_t head, float* row) const;
};

struct KeyRange {
  const QuerySpan& span;
  int64_t head;
  int64_t num_heads;
  int64_t begin;
  int64_t end;
  int64_t num_rows;  // of queries that will read each head
};

class BlockSink {
 public:
  virtual void Take(const Block& block, int64_t head) = 0;

 protected:
  ~BlockSink() = default;
};

class KeySource {
 public:
  // Hands over the range's keys and values, each head's in order. Called from several threads at
  // once.
  virtual void Scan(const KeyRange& range, BlockSink& sink) const = 0;

 protected:
  ~KeySource() = default;
};

// A query that sees no key gives zeros, and a log-sum of minus infinity.
void RunAttention(const AttentionJob& job, const KeySource& source);

// The softmax weights that one query head of one token gives to a tile's 16 lanes.
struct TileWeights {
  const QuerySpan& span;
  int64_t token;  // in the batch
  int64_t query_head;
  const Tile& tile;
  const float* weights;
};

// Reports the weights behind the log-sums in job.lse. One thread reports all of a sequence's head.
void WeighKeys(const AttentionJob& job, const KeySource& source,
               const std::function<void(const TileWeights&)>& report);

}  // namespace kvffi
