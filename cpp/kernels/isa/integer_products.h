// The two products of attention over quantized records. The scales move to the other operand, which
// is rounded to 16 bits, so the inner loops multiply integers: twice the work per instruction.
#pragma once

#include "kernels/isa/float_products.h"

namespace kvffi::KVFFI_ISA {

inline constexpr float kInt16Max = 32767;

// The codes of pair `field`, from one hardware vector's part of a line.
template <Dtype kType>
KVFFI_INLINE I16 Codes(U16 words, int field) {
  constexpr int kBits = CodeBits(kType);
  const U16 shifted = words >> (field * kBits);
  return I16((field + 1) * kBits == 16 ? shifted : shifted & uint16_t{(1 << kBits) - 1});
}

// sum[r] += x[r][i] * codes[i], over rows i.
template <Dtype kType, int R>
struct IntSums {
  static constexpr int kFields = 16 / CodeBits(kType);
  static constexpr int64_t kLineRows = 2 * int64_t{kFields};
  static constexpr int64_t kRowBytes = kCacheLine / kLineRows;

  template <bool kPrefetch>
  KVFFI_INLINE void AddRows(const std::byte* codes, int64_t count, const int16_t* x,
                            int64_t x_stride, const std::byte* next) {
    _Pragma("GCC unroll 1") for (int64_t i = 0; i < count; i += kLineRows) {
      if (kPrefetch) Prefetch(next + i * kRowBytes);
      KVFFI_UNROLL
      for (int field = 0; field < kFields; ++field) {
        AddPair(codes + i * kRowBytes, field, x + i + 2 * int64_t{field}, x_stride);
      }
    }
  }

  KVFFI_INLINE void AddPair(const std::byte* line, int field, const int16_t* x, int64_t x_stride) {
    I16 codes[kParts];
    KVFFI_UNROLL
    for (int64_t i = 0; i < kParts; ++i) {
      codes[i] = Codes<kType>(LoadAs<U16>(line + i * sizeof(U16)), field);
    }
    KVFFI_UNROLL
    for (int r = 0; r < R; ++r) {
      const I16 pair = I16(LoadAs<int32_t>(x + r * x_stride) + I32{});
      KVFFI_UNROLL
      for (int64_t i = 0; i < kParts; ++i) {
        sum[r].part[i] += MulPairs(codes[i], pair);
        Pin(sum[r].part[i]);
      }
    }
  }

  IntVec sum[R] = {};
};

KVFFI_INLINE void PrefetchScales(const std::byte* record, Dtype type, Side side, int64_t dim) {
  const int64_t end = RecordBytes(type, side, dim);
  for (int64_t at = CodeBytes(type, dim); at < end; at += kCacheLine) Prefetch(record + at);
  Prefetch(record + end - 1);
}

inline void RoundQueries(const QueryRows& rows) {
  const int64_t dim = rows.k_dim;
  // A score adds up `dim` products with codes below 256, and must fit in 32 bits.
  const float limit = Lesser(kInt16Max, 0x1p23F / static_cast<float>(dim));
  for (int64_t row = 0; row < rows.count; ++row) {
    const float* q = rows.q + row * dim;
    Vec largest = Splat(1e-30F);
    for (int64_t d = 0; d < dim; d += 16) largest = Max(largest, Abs(Load(q + d)));
    rows.q_unit[row] = MaxOf(largest) / limit;
    const float factor = 1 / rows.q_unit[row];
    for (int64_t d = 0; d < dim; d += 16) {
      StoreRounded(rows.q_int + row * dim + d, Load(q + d), factor);
    }
  }
}

template <Dtype kType, int R, bool kPrefetch>
[[gnu::noinline]] void IntScores(const Pass& pass) {
  constexpr int64_t kWords = 2 * int64_t{kLanes};
  const int64_t dim = pass.rows.k_dim;
  const float* q = pass.rows.q + pass.first * dim;
  const int16_t* q_int = pass.rows.q_int + pass.first * dim;
  alignas(kCacheLine) int16_t scaled[R][kMaxDim + 32];  // padded against cache aliasing
  for (int64_t t = 0; t < pass.tiles; ++t) {
    const QuantRecord keys(pass.block.tiles[t].k, kType, Side::kKey, dim);
    if (kPrefetch) PrefetchScales(pass.block.next_k[t], kType, Side::kKey, dim);
    // A last step of 32 may run 16 past the end; both arrays go on at least that far.
    for (int64_t d = 0; d < dim; d += kWords) {
      const I16 scales = LoadAs<I16>(keys.scales + d);
      KVFFI_UNROLL
      for (int r = 0; r < R; ++r) {
        StoreAs(scaled[r] + d, MulQ15(LoadAs<I16>(q_int + r * dim + d), scales));
      }
    }
    Vec offset_sums[R] = {};
    for (int64_t d = 0; d < dim; d += 16) {
      const Vec offsets = Load(keys.offsets + d);
      KVFFI_UNROLL
      for (int r = 0; r < R; ++r) offset_sums[r] = offset_sums[r] + offsets * Load(q + r * dim + d);
    }
    float base[R];
    KVFFI_UNROLL
    for (int r = 0; r < R; ++r) base[r] = SumOf(offset_sums[r]) * keys.units->offset;
    IntSums<kType, R> sums;
    sums.template AddRows<kPrefetch>(keys.codes, dim, scaled[0], kMaxDim + 32,
                                     pass.block.next_k[t]);
    KVFFI_UNROLL
    for (int r = 0; r < R; ++r) {
      const float unit = pass.rows.q_unit[pass.first + r] * keys.units->scale * 0x1p15F;
      Store(pass.scores + r * kBlockTokens + t * 16, ToFloat(sums.sum[r]) * unit + Splat(base[r]));
    }
  }
}

// For one half of the channels: weight * scale of each token as `rounded * unit`, and the sum of
// weight * offset. The unit follows the block's largest product, so faint blocks lose nothing.
template <int R>
struct RoundedWeights {
  KVFFI_INLINE RoundedWeights(const Pass& pass, Dtype type, int64_t half) {
    Vec scales[kBlockTiles];
    Vec offsets[kBlockTiles];
    for (int64_t t = 0; t < pass.tiles; ++t) {
      const QuantRecord values(pass.block.tiles[t].v, type, Side::kValue, pass.rows.v_dim);
      scales[t] = Load(values.scales + half * 16) * values.units->scale;
      offsets[t] = Load(values.offsets + half * 16) * values.units->offset;
    }
    for (int r = 0; r < R; ++r) {
      const float* weights = pass.scores + r * kBlockTokens;
      Vec products[kBlockTiles];
      Vec largest = Splat(1e-30F);
      Vec offset_sum = {};
      for (int64_t t = 0; t < pass.tiles; ++t) {
        products[t] = Load(weights + t * 16) * scales[t];
        largest = Max(largest, products[t]);
        offset_sum = offset_sum + Load(weights + t * 16) * offsets[t];
      }
      base[r] = SumOf(offset_sum);
      unit[r] = MaxOf(largest) * (1 / kInt16Max);
      const float factor = 1 / unit[r];
      for (int64_t t = 0; t < pass.tiles; ++t)
        StoreRounded(rounded[r] + t * 16, products[t], factor);
    }
  }

  alignas(kCacheLine) int16_t rounded[R][kBlockTokens];
  float unit[R];
  float base[R];
};

template <Dtype kType, int R, bool kPrefetch>
[[gnu::noinline]] void IntValues(const Pass& pass) {
  static_assert(kBlockTokens * 255 * 32767 <= INT32_MAX);
  using Sums = IntSums<kType, R>;
  const int64_t dim = pass.rows.v_dim;
  float* out = pass.rows.out + pass.first * dim;
  ValuePrefetcher prefetcher(pass.block, 16 * Sums::kRowBytes, dim / 16);
  for (int64_t half = 0, channel = 0; channel < dim; ++half) {
    const RoundedWeights<R> weights(pass, kType, half);
    for (const int64_t end = half == 0 ? SecondHalf(dim) : dim; channel < end; channel += 16) {
      Sums sums;
      for (int64_t t = 0; t < pass.tiles; ++t) {
        if (kPrefetch && channel == 0) {
          PrefetchScales(pass.block.next_v[t], kType, Side::kValue, dim);
        }
        sums.template AddRows<kPrefetch>(pass.block.tiles[t].v + channel * Sums::kRowBytes, 16,
                                         weights.rounded[0] + t * 16, kBlockTokens,
                                         kPrefetch ? prefetcher.Next() : nullptr);
      }
      KVFFI_UNROLL
      for (int r = 0; r < R; ++r) {
        float* at = out + r * dim + channel;
        const Vec added = ToFloat(sums.sum[r]) * weights.unit[r] + Splat(weights.base[r]);
        Store(at, Load(at) * pass.keep[r] + added);
      }
    }
  }
}

}  // namespace kvffi::KVFFI_ISA
