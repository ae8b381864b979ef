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

// For what is read within the next block's time. Zen 5 then reads a tenth faster into its first
// cache, and only AMD's processors choose the build with bfloat16 dot products.
KVFFI_INLINE void PrefetchSoon(const std::byte* address) {
#ifdef KVFFI_BFLOAT_DOT_PRODUCTS
  __builtin_prefetch(address, 0, 3);
#else
  Prefetch(address);
#endif
}

// How many rows of 16 lanes to multiply at once for R query rows, if kSums rows of sums fit in the
// registers. They share each broadcast, and memory is read faster at several places in turn.
template <int R, int kSums>
inline constexpr int kWidthFor = 4 * R <= kSums   ? 4
                                 : 2 * R <= kSums ? 2
                                                  : 1;

// Calls call<W>(first) over [0, count) while W are left, and call<1> for the rest.
template <int W, typename Call>
KVFFI_INLINE void InGroupsThenSingly(int64_t count, Call call) {
  int64_t first = 0;
  for (; first + W <= count; first += W) call.template operator()<W>(first);
  for (; W > 1 && first < count; ++first) call.template operator()<1>(first);
}

// Walks the next block's value records in address order, whatever order this block is read in. It
// takes kStreams records at a time, and a piece from each in turn.
template <int kStreams = 1>
class ValuePrefetcher {
 public:
  KVFFI_INLINE ValuePrefetcher(const Pass& pass, int64_t piece, int64_t pieces)
      : records_(pass.block.next_v), count_(pass.tiles), piece_(piece), end_(piece * pieces) {}

  KVFFI_INLINE const std::byte* Next() {
    const std::byte* piece = records_[first_ + stream_] + offset_;
    if (kStreams > 1 && ++stream_ < Lesser<int64_t>(kStreams, count_ - first_)) return piece;
    stream_ = 0;
    offset_ += piece_;
    if (offset_ < end_) return piece;
    offset_ = 0;
    first_ += kStreams;
    return piece;
  }

 private:
  const std::byte* const* records_;
  int64_t count_;
  int64_t piece_;
  int64_t end_;
  int64_t first_ = 0;
  int64_t stream_ = 0;
  int64_t offset_ = 0;
};

// Rows of 16 entries, and those to prefetch while they are read.
struct Matrix {
  const std::byte* rows;
  const std::byte* next;
};

// sum[r][w] += x[r][i] * matrices[w][i], over rows i. With few sums, alternate matrix rows go to
// separate ones, so that each multiply-add need not wait for the one before.
template <Dtype kType, int R, int W>
class FloatSums {
 public:
  static constexpr int64_t kRowBytes = 16 * ElementBytes(kType);

  KVFFI_INLINE void AddRow(int chain, const Matrix (&matrices)[W], int64_t i, const float* x,
                           int64_t x_stride) {
    Vec entries[W];
    KVFFI_UNROLL
    for (int w = 0; w < W; ++w) entries[w] = Load<kType>(matrices[w].rows + i * kRowBytes);
    KVFFI_UNROLL
    for (int r = 0; r < R; ++r) {
      KVFFI_UNROLL
      for (int w = 0; w < W; ++w)
        sum_[chain][r][w] = sum_[chain][r][w] + entries[w] * x[r * x_stride + i];
    }
  }

  // `count` is a multiple of 4.
  KVFFI_INLINE void AddRows(const Matrix (&matrices)[W], int64_t count, const float* x,
                            int64_t x_stride) {
    constexpr int kStep = Greater(2, kChains);
    KVFFI_NO_UNROLL
    for (int64_t i = 0; i < count; i += kStep) {
      KVFFI_UNROLL
      for (int j = 0; j < kStep; ++j) {
        KVFFI_UNROLL
        for (int w = 0; w < W; ++w) {
          if (j * kRowBytes % kCacheLine == 0) PrefetchSoon(matrices[w].next + (i + j) * kRowBytes);
        }
        AddRow(j % kChains, matrices, i + j, x, x_stride);
      }
    }
  }

  KVFFI_INLINE Vec Total(int r, int w) const {
    Vec total = sum_[0][r][w];
    KVFFI_UNROLL
    for (int chain = 1; chain < kChains; ++chain) total = total + sum_[chain][r][w];
    return total;
  }

 private:
  static constexpr int kChains = kParts * R * W <= 2 ? 4 : kParts * R * W <= 6 ? 2 : 1;

  Vec sum_[kChains][R][W] = {};
};

// Narrower vectors read one place at a time, which is faster on Zen 3.
template <int R>
inline constexpr int kFloatWidth = kParts == 1 ? kWidthFor<R, 24> : 1;

template <Dtype kType, int R>
[[gnu::noinline]] void FloatScores(const Pass& pass) {
  const int64_t dim = pass.rows.k_dim;
  const float* q = pass.rows.q + pass.first * dim;
  const auto add = [&]<int W>(int64_t t) __attribute__((always_inline)) {
    Matrix keys[W];
    for (int w = 0; w < W; ++w) keys[w] = {pass.block.tiles[t + w].k, pass.block.next_k[t + w]};
    FloatSums<kType, R, W> sums;
    sums.AddRows(keys, dim, q, dim);
    float* scores = pass.scores + t * 16;
    KVFFI_UNROLL
    for (int i = 0; i < R * W; ++i)
      Store(scores + i / W * kBlockTokens + i % W * 16L, sums.Total(i / W, i % W));
  };
  InGroupsThenSingly<kFloatWidth<R>>(pass.tiles, add);
}

template <Dtype kType, int R>
[[gnu::noinline]] void FloatValues(const Pass& pass) {
  constexpr int64_t kPartBytes = ElementBytes(kType) * 16 * 16;
  const int64_t dim = pass.rows.v_dim;
  ValuePrefetcher<kFloatWidth<R>> prefetcher(pass, kPartBytes, dim / 16);
  const auto add = [&]<int W>(int64_t part) __attribute__((always_inline)) {
    FloatSums<kType, R, W> sums;
    for (int64_t t = 0; t < pass.tiles; ++t) {
      const Tile& tile = pass.block.tiles[t];
      Matrix values[W];
      for (int w = 0; w < W; ++w) values[w] = {tile.v + (part + w) * kPartBytes, prefetcher.Next()};
      const float* weights = pass.scores + t * 16;
      if (tile.end - tile.begin == 16) [[likely]] {
        sums.AddRows(values, 16, weights, kBlockTokens);
        continue;
      }
      // A weight of zero would not silence NaN in the other lanes.
      for (int i = tile.begin; i < tile.end; ++i) sums.AddRow(0, values, i, weights, kBlockTokens);
    }
    float* out = pass.rows.out + pass.first * dim + part * 16;
    const float* keep = pass.keep;
    KVFFI_UNROLL
    for (int i = 0; i < R * W; ++i) {
      float* at = out + i / W * dim + i % W * 16L;
      Store(at, Load(at) * keep[i / W] + sums.Total(i / W, i % W));
    }
  };
  InGroupsThenSingly<kFloatWidth<R>>(dim / 16, add);
}

}  // namespace kvffi::KVFFI_ISA
