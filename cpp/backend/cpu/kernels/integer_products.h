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
KVFFI_INLINE I32 AddPairs(I32 sum, I16 a, const int16_t* pair) {
  return AddPairs(sum, a, I16(LoadAs<int32_t>(pair) + I32{}));
}
#endif

// The codes of pair `field`, from one hardware vector's part of a line.
template <Dtype kType>
KVFFI_INLINE I16 Codes(U16 words, int field) {
  constexpr int kBits = CodeBits(kType);
  const U16 shifted = words >> (field * kBits);
  return I16((field + 1) * kBits == 16 ? shifted : shifted & uint16_t{(1 << kBits) - 1});
}

// sum[r][w] += x[r][i] * codes[w][i], over rows i.
template <Dtype kType, int R, int W = 1>
struct IntSums {
  static constexpr int kFields = 16 / CodeBits(kType);
  static constexpr int64_t kLineRows = 2 * int64_t{kFields};
  static constexpr int64_t kRowBytes = kCacheLine / kLineRows;
  static constexpr int64_t kVectors = W * kParts;
  // A dot product takes 4 cycles, so few sums must be doubled to keep it busy.
  static constexpr int kChains = kHasDotProducts && R * W <= 4 ? 2 : 1;

  // Adds 16 rows.
  KVFFI_INLINE void AddRows(const Matrix (&codes)[W], const int16_t* x, int64_t x_stride) {
    KVFFI_UNROLL
    for (int64_t i = 0; i < 16; i += kLineRows) {
      U16 words[kVectors];
      KVFFI_UNROLL
      for (int64_t j = 0; j < kVectors; ++j) {
        const Matrix& own = codes[j / kParts];
        if (j % kParts == 0) Prefetch(own.next + i * kRowBytes);
        words[j] = LoadAs<U16>(own.rows + i * kRowBytes + j % kParts * sizeof(U16));
      }
      KVFFI_UNROLL
      for (int field = 0; field < kFields; ++field)
        AddPair(words, field, x + i + 2 * int64_t{field}, x_stride);
    }
  }

  KVFFI_INLINE void AddPair(const U16 (&words)[kVectors], int field, const int16_t* x,
                            int64_t x_stride) {
    I16 codes[kVectors];
    KVFFI_UNROLL
    for (int64_t j = 0; j < kVectors; ++j) codes[j] = Codes<kType>(words[j], field);
    KVFFI_UNROLL
    for (int r = 0; r < R; ++r) {
      const I16 pair = I16(LoadAs<int32_t>(x + r * x_stride) + I32{});
      KVFFI_UNROLL
      for (int64_t j = 0; j < kVectors; ++j) {
        I32& total = sum[field % kChains][r][j / kParts].part[j % kParts];
        total = kVectors == 1 ? AddPairs(total, codes[j], x + r * x_stride)
                              : AddPairs(total, codes[j], pair);
        Pin(total);
      }
    }
  }

  KVFFI_INLINE Vec Total(int r, int w = 0) const {
    if constexpr (kChains == 1) return ToFloat(sum[0][r][w]);
    return ToFloat(IntVec{sum[0][r][w].part[0] + sum[kChains - 1][r][w].part[0]});
  }

  IntVec sum[kChains][R][W] = {};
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

// The dot products of the queries with each tile's offsets, but for the offsets' unit.
template <int R>
struct OffsetScores {
  static constexpr int kWidth = kWidthFor<R, kLanes>;  // tiles at a time
  // With narrower vectors this takes long enough for the memory to fall idle. So it prefetches the
  // start of each next record: 4 bytes for each channel, as many as the scales and offsets take.
  static constexpr bool kPrefetches = kParts > 1;

  [[gnu::noinline]] OffsetScores(const Pass& pass, Dtype type) {
    const int64_t dim = pass.rows.k_dim;
    const float* q = pass.rows.q + pass.first * dim;
    for (int64_t t = 0; t < pass.tiles; t += kWidth) {
      const int16_t* offsets[kWidth];
      const std::byte* next[kWidth];
      for (int64_t w = 0; w < kWidth; ++w) {
        const auto own = Lesser<int64_t>(t + w, pass.tiles - 1);
        offsets[w] = QuantRecord(pass.block.tiles[own].k, type, Side::kKey, dim).offsets;
        next[w] = pass.block.next_k[own];
      }
      F32 sums[kLanes] = {};
      for (int64_t d = 0; d < dim; d += kLanes) {
        KVFFI_UNROLL
        for (int w = 0; w < kWidth; ++w) {
          if (kPrefetches) Prefetch(next[w] + 4 * d);
          const F32 own = __builtin_convertvector(Widen(LoadAs<HalfI16>(offsets[w] + d)), F32);
          KVFFI_UNROLL
          for (int r = 0; r < R; ++r) sums[w * R + r] += own * LoadAs<F32>(q + r * dim + d);
        }
      }
      StoreAs(scores + t * R, FoldRuns<kLanes>(sums));
    }
  }

  float scores[kBlockTiles * R + kLanes];  // [tile, R]
};

// The queries times a tile's scales, in 16 bits.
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
  }

  // Both factors were rounded against their own largest channel. Where the query's is narrow in
  // the keys, all products may be small, so they are rounded against the largest product instead.
  static constexpr int16_t kLeastPeakScale = 4096;
  [[gnu::noinline]] static float RoundProducts(const float* q, const int16_t* scales, int64_t dim,
                                               int16_t* target) {
    return RoundRow(dim, [&](int64_t d) { return Load(q + d) * Load(scales + d); }, target);
  }

  alignas(kCacheLine) int16_t scaled[R][kStride];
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
  const OffsetScores<R> offsets(pass, kType);
  ScaledQueries<R> queries;
  for (int64_t t = 0; t < pass.tiles; ++t) {
    const QuantRecord keys(pass.block.tiles[t].k, kType, Side::kKey, dim);
    queries.Prepare(dim, q, q_int, q_unit, keys);
    const std::byte* next = pass.block.next_k[t];
    const std::byte* ahead = next + (offsets.kPrefetches ? 4 * dim : 0);
    Sums sums;
    KVFFI_NO_UNROLL
    for (int64_t d = 0; d < dim; d += 16) {
      // Spread out, since a burst of prefetches stalls as loads would.
      if (!offsets.kPrefetches) Prefetch(next + CodeBytes(kType, dim) + 4 * d);
      sums.AddRows({{keys.codes + d * Sums::kRowBytes, ahead + d * Sums::kRowBytes}},
                   queries.scaled[0] + d, queries.kStride);
    }
    Prefetch(next + record_bytes - 1);
    const QuantUnits units = *keys.units;
    float* scores = pass.scores + t * 16;
    KVFFI_UNROLL
    for (int r = 0; r < R; ++r) {
      Store(scores + r * kBlockTokens, sums.Total(r) * (Splat(queries.unit[r]) * units.scale) +
                                           Splat(offsets.scores[t * R + r]) * units.offset);
    }
    for (int r = 0; units.lost_tokens != 0 && r < R; ++r)
      MarkLost(units.lost_tokens, scores + r * kBlockTokens, 16, 1);
  }
}

// For each half of the channels: weight * scale of each token as `rounded * unit`, and the sum of
// weight * offset. The unit follows the block's largest product, so faint blocks lose nothing.
template <int R>
struct RoundedWeights {
  [[gnu::noinline]] RoundedWeights(const Pass& pass, Dtype type) {
    const int64_t dim = pass.rows.v_dim;
    const int64_t tiles = pass.tiles;
    const float* scores = pass.scores;
    alignas(kCacheLine) float scales[2][kBlockTokens];  // GCC copies a Vec 8 bytes at a time
    float factors[2][R];
    uint32_t lost = 0;
    // Both halves go through each stage before the next, so that their long chains overlap.
    for (int64_t half = 0; half < 2; ++half) {
      F32 largest[R] = {};
      F32 offset_sums[R] = {};
      KVFFI_NO_UNROLL
      for (int64_t t = 0; t < tiles; ++t) {
        const QuantRecord values(pass.block.tiles[t].v, type, Side::kValue, dim);
        lost |= values.units->lost_tokens;
        const std::byte* next = pass.block.next_v[t];
        Prefetch(next + CodeBytes(type, dim) + half * kCacheLine);
        if (half == 1) Prefetch(next + RecordBytes(type, Side::kValue, dim) - 1);
        const Vec own = Load(values.scales + half * 16) * values.units->scale;
        const Vec offsets = Load(values.offsets + half * 16) * values.units->offset;
        Store(scales[half] + t * 16, own);
        KVFFI_UNROLL
        for (int r = 0; r < R; ++r) {
          const Vec weights = Load(scores + r * kBlockTokens + t * 16);
          KVFFI_UNROLL
          for (int64_t i = 0; i < kParts; ++i) {
            largest[r] = Max(largest[r], weights.part[i] * own.part[i]);
            offset_sums[r] += weights.part[i] * offsets.part[i];
          }
        }
      }
      StoreAs(base[half], SumsOf(offset_sums));
      KVFFI_UNROLL
      for (int r = 0; r < R; ++r) {
        unit[half][r] = Greater(MaxOf(largest[r]), 1e-30F) * (1 / kInt16Max);
        factors[half][r] = 1 / unit[half][r];
      }
    }
    for (int64_t half = 0; half < 2; ++half) {
      KVFFI_NO_UNROLL
      for (int64_t t = 0; t < tiles; ++t) {
        KVFFI_UNROLL
        for (int r = 0; r < R; ++r) {
          const Vec products =
              Load(scores + r * kBlockTokens + t * 16) * Load(scales[half] + t * 16);
          StoreRounded(rounded[half][r] + t * 16, products, factors[half][r]);
        }
      }
    }
    for (int r = 0; lost != 0 && r < R; ++r) {
      if (WeighsLost(pass, type, r)) base[0][r] = base[1][r] = __builtin_nanf("");
    }
  }

  alignas(kCacheLine) int16_t rounded[2][R][kBlockTokens];
  float base[2][kLanes];
  float unit[2][R];
};

template <Dtype kType, int R>
[[gnu::noinline]] void IntValues(const Pass& pass) {
  static_assert(kBlockTokens * 255 * 32767 <= INT32_MAX);
  constexpr int64_t kPartBytes = CodeBytes(kType, 16);
  const int64_t dim = pass.rows.v_dim;
  ValuePrefetcher<(kParts == 1 ? 4 : 1)> prefetcher(pass, kPartBytes, dim / 16);
  const RoundedWeights<R> weights(pass, kType);
  for (int64_t half = 0, first = 0; first < dim; ++half) {
    const auto add = [&]<int W>(int64_t part) __attribute__((always_inline)) {
      part += first / 16;
      IntSums<kType, R, W> sums;
      KVFFI_NO_UNROLL
      for (int64_t t = 0; t < pass.tiles; ++t) {
        Matrix codes[W];
        for (int w = 0; w < W; ++w)
          codes[w] = {pass.block.tiles[t].v + (part + w) * kPartBytes, prefetcher.Next()};
        sums.AddRows(codes, weights.rounded[half][0] + t * 16, kBlockTokens);
      }
      float* out = pass.rows.out + pass.first * dim + part * 16;
      const float* keep = pass.keep;
      KVFFI_UNROLL
      for (int i = 0; i < R * W; ++i) {
        const int r = i / W;
        float* at = out + r * dim + i % W * 16L;
        const Vec added =
            sums.Total(r, i % W) * weights.unit[half][r] + Splat(weights.base[half][r]);
        Store(at, Load(at) * keep[r] + added);
      }
    };
    const int64_t end = half == 0 ? SecondHalf(dim) : dim;
    InGroups<kParts == 1 ? kWidthFor<R, 16> : 1>((end - first) / 16, add);
    first = end;
  }
}

}  // namespace kvffi::KVFFI_ISA
