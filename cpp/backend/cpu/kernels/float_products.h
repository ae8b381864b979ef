// The two products of attention over float records, for R query rows at a time.
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/vec.h"

namespace kvffi::KVFFI_ISA {

// Some query rows at work on the first `tiles` tiles of a block.
struct Pass {
  const QueryRows& rows;
  const Block& block;
  int64_t first;  // row
  int tiles;
  float* scores;      // [R, kBlockTokens]: written by the first product, read by the second
  const float* keep;  // [R]: the share of the earlier output that the second product keeps
};

KVFFI_INLINE void Prefetch(const std::byte* address) { __builtin_prefetch(address, 0, 2); }

// Walks the next block's value records in address order, whatever order this block is read in.
class ValuePrefetcher {
 public:
  KVFFI_INLINE ValuePrefetcher(const Block& block, int64_t piece, int64_t pieces)
      : record_(block.next_v), piece_(piece), end_(piece * pieces) {}

  KVFFI_INLINE const std::byte* Next() {
    if (offset_ == end_) {
      ++record_;
      offset_ = 0;
    }
    offset_ += piece_;
    return *record_ + offset_ - piece_;
  }

 private:
  const std::byte* const* record_;
  int64_t piece_;
  int64_t end_;
  int64_t offset_ = 0;
};

// sum[r] += x[r][i] * matrix[i], over rows i. With few query rows, alternate matrix rows go to
// separate sums, so that each multiply-add need not wait for the one before.
template <Dtype kType, int R>
class FloatSums {
 public:
  static constexpr int64_t kRowBytes = 16 * ElementBytes(kType);

  KVFFI_INLINE void AddRow(int chain, const std::byte* row, const float* x, int64_t x_stride) {
    const Vec entries = Load<kType>(row);
    KVFFI_UNROLL
    for (int r = 0; r < R; ++r) sum_[chain][r] = sum_[chain][r] + entries * x[r * x_stride];
  }

  // `count` is a multiple of 4.
  KVFFI_INLINE void AddRows(const std::byte* matrix, int64_t count, const float* x,
                            int64_t x_stride, const std::byte* next) {
    KVFFI_NO_UNROLL
    for (int64_t i = 0; i < count; i += 4) {
      KVFFI_UNROLL
      for (int j = 0; j < 4; ++j) {
        if (j * kRowBytes % kCacheLine == 0) Prefetch(next + (i + j) * kRowBytes);
        AddRow(j % kChains, matrix + (i + j) * kRowBytes, x + i + j, x_stride);
      }
    }
  }

  KVFFI_INLINE Vec Total(int r) const {
    Vec total = sum_[0][r];
    KVFFI_UNROLL
    for (int chain = 1; chain < kChains; ++chain) total = total + sum_[chain][r];
    return total;
  }

 private:
  static constexpr int kChains = R * kParts <= 2 ? 4 : R * kParts <= 6 ? 2 : 1;

  Vec sum_[kChains][R] = {};
};

template <Dtype kType, int R>
[[gnu::noinline]] void FloatScores(const Pass& pass) {
  const int64_t dim = pass.rows.k_dim;
  const float* q = pass.rows.q + pass.first * dim;
  for (int64_t t = 0; t < pass.tiles; ++t) {
    FloatSums<kType, R> sums;
    sums.AddRows(pass.block.tiles[t].k, dim, q, dim, pass.block.next_k[t]);
    KVFFI_UNROLL
    for (int r = 0; r < R; ++r) Store(pass.scores + r * kBlockTokens + t * 16, sums.Total(r));
  }
}

template <Dtype kType, int R>
[[gnu::noinline]] void FloatValues(const Pass& pass) {
  using Sums = FloatSums<kType, R>;
  const int64_t dim = pass.rows.v_dim;
  float* out = pass.rows.out + pass.first * dim;
  ValuePrefetcher prefetcher(pass.block, 16 * Sums::kRowBytes, dim / 16);
  for (int64_t channel = 0; channel < dim; channel += 16) {
    Sums sums;
    for (int64_t t = 0; t < pass.tiles; ++t) {
      const Tile& tile = pass.block.tiles[t];
      const std::byte* matrix = tile.v + channel * Sums::kRowBytes;
      const float* weights = pass.scores + t * 16;
      const std::byte* next = prefetcher.Next();
      if (tile.end - tile.begin == 16) [[likely]] {
        sums.AddRows(matrix, 16, weights, kBlockTokens, next);
        continue;
      }
      // A weight of zero would not silence NaN in the other lanes.
      for (int i = tile.begin; i < tile.end; ++i) {
        sums.AddRow(0, matrix + i * Sums::kRowBytes, weights + i, kBlockTokens);
      }
    }
    KVFFI_UNROLL
    for (int r = 0; r < R; ++r) {
      float* at = out + r * dim + channel;
      Store(at, Load(at) * pass.keep[r] + sums.Total(r));
    }
  }
}

}  // namespace kvffi::KVFFI_ISA
