// The two products of attention over quantized records. The scales move to the other operand, which
// is rounded to 16 bits, so the inner loops multiply integers: twice the work per instruction.
#pragma once

#include "backend/cpu/kernels/float_products.h"

namespace kvffi::KVFFI_ISA {

inline constexpr float kInt16Max = 32767;

#ifdef KVFFI_INTEGER_DOT_PRODUCTS
inline constexpr bool kHasDotProducts = true;
#else
inline constexpr bool kHasDotProducts = false;
KVFFI_INLINE I32 AddPairs(I32 sum, I16 a, I16 b) { return sum + MulPairs(a, b); }
#endif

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
  // A dot product takes 4 cycles, so few rows need two sums each to keep it busy.
  static constexpr int kChains = kHasDotProducts && R <= 4 ? 2 : 1;

  // Adds 16 rows.
  KVFFI_INLINE void AddRows(const std::byte* codes, const int16_t* x, int64_t x_stride,
                            const std::byte* next) {
    KVFFI_UNROLL
    for (int64_t i = 0; i < 16; i += kLineRows) {
      Prefetch(next + i * kRowBytes);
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
        I32& total = sum[field % kChains][r].part[i];
        total = AddPairs(total, codes[i], pair);
        Pin(total);
      }
    }
  }

  KVFFI_INLINE Vec Total(int r) const {
    if constexpr (kChains == 1) return ToFloat(sum[0][r]);
    return ToFloat(IntVec{sum[0][r].part[0] + sum[kChains - 1][r].part[0]});
  }

  IntVec sum[kChains][R] = {};
};

// Makes NaN the entries of lost tokens, where a token's entries are `stride` apart.
[[gnu::cold]] inline void MarkLost(uint32_t lost, float* entries, int64_t count, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) {
    if ((lost >> i / stride % kTileTokens & 1) != 0) entries[i] = __builtin_nanf("");
  }
}

// Whether a row gives any weight to a token whose value is lost.
[[gnu::cold]] inline bool WeighsLost(const Pass& pass, Dtype type, int64_t row) {
  for (int64_t i = 0; i < pass.tiles * kTileTokens; ++i) {
    const QuantRecord values(pass.block.tiles[i / 16].v, type, Side::kValue, pass.rows.v_dim);
    if ((values.units->lost_tokens >> i % 16 & 1) != 0 && pass.scores[row * kBlockTokens + i] != 0)
      return true;
  }
  return false;
}

// Rounds x[d] = load(d) to multiples of the unit that it returns. A score adds up `dim` products of
// these with codes below 256, and must fit in 32 bits.
template <typename LoadChannels>
KVFFI_INLINE float RoundRow(int64_t dim, LoadChannels load, int16_t* target) {
  Vec largest = Splat(1e-30F);
  for (int64_t d = 0; d < dim; d += 16) largest = Max(largest, Abs(load(d)));
  const float unit = MaxOf(largest) / Lesser(kInt16Max, 0x1p23F / static_cast<float>(dim));
  const float factor = 1 / unit;
  for (int64_t d = 0; d < dim; d += 16) StoreRounded(target + d, load(d), factor);
  return unit;
}

inline void RoundQueries(const QueryRows& rows) {
  const int64_t dim = rows.k_dim;
  for (int64_t row = 0; row < rows.count; ++row) {
    const float* q = rows.q + row * dim;
    int16_t* rounded = rows.q_int + row * dim;
    const float unit = RoundRow(dim, [&](int64_t d) { return Load(q + d); }, rounded);
    int32_t peak = 0;  // the largest channel: its size, and in the low 15 bits its number
    for (int32_t d = 0; d < dim; ++d) peak = Greater(peak, __builtin_abs(rounded[d]) << 15 | d);
    rows.q_unit[row] = {unit, peak & 0x7FFF};
  }
}

// What a tile's keys make of the queries: q * scale in 16 bits, and the dot product with the
// offsets.
template <int R>
struct ScaledQueries {
  static constexpr int64_t kStride = kMaxDim + 32;  // padded against cache aliasing

  // `q`, `q_int` and `own` start at the first of the R rows.
  KVFFI_INLINE void Prepare(int64_t dim, const float* q, const int16_t* q_int, const QueryUnit* own,
                            const QuantRecord& keys) {
    // A last step of 32 may run 16 past the end; all three arrays go on at least that far.
    for (int64_t d = 0; d < dim; d += 2 * int64_t{kLanes}) {
      const I16 scales = LoadAs<I16>(keys.scales + d);
      KVFFI_UNROLL
      for (int r = 0; r < R; ++r) {
        StoreAs(scaled[r] + d, MulQ15(LoadAs<I16>(q_int + r * dim + d), scales));
      }
    }
    KVFFI_UNROLL
    for (int r = 0; r < R; ++r) {
      unit[r] = own[r].unit * 0x1p15F;
      if (keys.scales[own[r].peak] < kLeastPeakScale) [[unlikely]]
        unit[r] = RoundProducts(q + r * dim, keys.scales, dim, scaled[r]);
    }
    Vec sums[R] = {};
    _Pragma("GCC unroll 2") for (int64_t d = 0; d < dim; d += 16) {
      const Vec offsets = Load(keys.offsets + d);
      KVFFI_UNROLL
      for (int r = 0; r < R; ++r) sums[r] = sums[r] + offsets * Load(q + r * dim + d);
    }
    F32 totals[R];
    KVFFI_UNROLL
    for (int r = 0; r < R; ++r) totals[r] = AddParts(sums[r]);
    StoreAs(base, SumsOf(totals) * keys.units->offset);
  }

  // Both factors were rounded against their own largest channel. Where the query's is narrow in
  // the keys, all products may be small, so they are rounded against the largest product instead.
  static constexpr int16_t kLeastPeakScale = 4096;
  [[gnu::noinline]] static float RoundProducts(const float* q, const int16_t* scales, int64_t dim,
                                               int16_t* target) {
    return RoundRow(dim, [&](int64_t d) { return Load(q + d) * Load(scales + d); }, target);
  }

  alignas(kCacheLine) int16_t scaled[R][kStride];
  float base[kLanes];
  float unit[R];  // of `scaled`, but for the keys' own
};

template <Dtype kType, int R>
[[gnu::noinline]] void IntScores(const Pass& pass) {
  using Sums = IntSums<kType, R>;
  const int64_t dim = pass.rows.k_dim;
  const int64_t record_bytes = RecordBytes(kType, Side::kKey, dim);
  const float* q = pass.rows.q + pass.first * dim;
  const int16_t* q_int = pass.rows.q_int + pass.first * dim;
  const QueryUnit* q_unit = pass.rows.q_unit + pass.first;
  ScaledQueries<R> queries;
  for (int64_t t = 0; t < pass.tiles; ++t) {
    const QuantRecord keys(pass.block.tiles[t].k, kType, Side::kKey, dim);
    const std::byte* next = pass.block.next_k[t];
    queries.Prepare(dim, q, q_int, q_unit, keys);
    Sums sums;
    KVFFI_NO_UNROLL
    for (int64_t d = 0; d < dim; d += 16) {
      // Spread out, since a burst of prefetches stalls as loads would.
      Prefetch(next + CodeBytes(kType, dim) + 4 * d);
      sums.AddRows(keys.codes + d * Sums::kRowBytes, queries.scaled[0] + d, queries.kStride,
                   next + d * Sums::kRowBytes);
    }
    Prefetch(next + record_bytes - 1);
    KVFFI_UNROLL
    for (int r = 0; r < R; ++r) {
      const float unit = queries.unit[r] * keys.units->scale;
      Store(pass.scores + r * kBlockTokens + t * 16, sums.Total(r) * unit + Splat(queries.base[r]));
    }
    for (int r = 0; keys.units->lost_tokens != 0 && r < R; ++r) {
      MarkLost(keys.units->lost_tokens, pass.scores + r * kBlockTokens + t * 16, 16, 1);
    }
  }
}

// For one half of the channels: weight * scale of each token as `rounded * unit`, and the sum of
// weight * offset. The unit follows the block's largest product, so faint blocks lose nothing.
template <int R>
struct RoundedWeights {
  [[gnu::noinline]] RoundedWeights(const Pass& pass, Dtype type, int64_t half) {
    const int64_t dim = pass.rows.v_dim;
    Vec products[kBlockTiles][R];
    F32 largest[R] = {};
    F32 offset_sums[R] = {};
    uint32_t lost = 0;
    KVFFI_NO_UNROLL
    for (int64_t t = 0; t < pass.tiles; ++t) {
      const QuantRecord values(pass.block.tiles[t].v, type, Side::kValue, dim);
      lost |= values.units->lost_tokens;
      const std::byte* next = pass.block.next_v[t];
      Prefetch(next + CodeBytes(type, dim) + half * kCacheLine);
      Prefetch(next + RecordBytes(type, Side::kValue, dim) - 1);
      const Vec scales = Load(values.scales + half * 16) * values.units->scale;
      const Vec offsets = Load(values.offsets + half * 16) * values.units->offset;
      KVFFI_UNROLL
      for (int r = 0; r < R; ++r) {
        const Vec weights = Load(pass.scores + r * kBlockTokens + t * 16);
        products[t][r] = weights * scales;
        KVFFI_UNROLL
        for (int64_t i = 0; i < kParts; ++i) {
          largest[r] = Max(largest[r], products[t][r].part[i]);
          offset_sums[r] += weights.part[i] * offsets.part[i];
        }
      }
    }
    StoreAs(base, SumsOf(offset_sums));
    float factors[R];
    KVFFI_UNROLL
    for (int r = 0; r < R; ++r) {
      unit[r] = Greater(MaxOf(largest[r]), 1e-30F) * (1 / kInt16Max);
      factors[r] = 1 / unit[r];
    }
    KVFFI_NO_UNROLL
    for (int64_t t = 0; t < pass.tiles; ++t) {
      KVFFI_UNROLL
      for (int r = 0; r < R; ++r) StoreRounded(rounded[t][r], products[t][r], factors[r]);
    }
    for (int r = 0; lost != 0 && r < R; ++r) {
      if (WeighsLost(pass, type, r)) base[r] = __builtin_nanf("");
    }
  }

  alignas(kCacheLine) int16_t rounded[kBlockTiles][R][16];
  float base[kLanes];
  float unit[R];
};

template <Dtype kType, int R>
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
      KVFFI_NO_UNROLL
      for (int64_t t = 0; t < pass.tiles; ++t) {
        sums.AddRows(pass.block.tiles[t].v + channel * Sums::kRowBytes, weights.rounded[t][0], 16,
                     prefetcher.Next());
      }
      KVFFI_UNROLL
      for (int r = 0; r < R; ++r) {
        float* at = out + r * dim + channel;
        const Vec added = sums.Total(r) * weights.unit[r] + Splat(weights.base[r]);
        Store(at, Load(at) * pass.keep[r] + added);
      }
    }
  }
}

}  // namespace kvffi::KVFFI_ISA
