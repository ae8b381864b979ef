// Rounds queries, keys and values to 16-bit integers, whose products run twice as fast as
// float32's.
//
// Rounding is relative to a vector's length, so whatever lengthens vectors is taken out first. With
// c the keys' centre, m the queries' and b any factors for the channels,
//
//   q.k = q.c + m.(k - c) + ((q - m) / b).((k - c) * b)
//
// The first two terms are one float for each query and one for each key. Only the last is rounded,
// with b chosen so that a channel is as wide in the queries as in the keys. Values are divided by
// their lengths, which move to the weights, and are then centred too.
//
// A dot product is at most the product of two lengths, so limits on those keep sums within 32 bits.
// A 32-bit word holds a pair of entries: neighbouring channels of a query or key, and the same lane
// of neighbouring tiles for weights and values.
#pragma once

#include "backend/cpu/int16_rows.h"
#include "backend/cpu/kernels/float_products.h"

namespace kvffi::KVFFI_ISA {

// Each has room for what rounding adds to it.
inline constexpr float kMostEntry = 32700;
inline constexpr float kKeyLength = 46300;  // of a key or a query
inline constexpr float kWeightsLength = kMostEntry;
inline constexpr float kChannelLength = 65400;  // of one channel of a block's values

KVFFI_INLINE Vec Sqrt(Vec a) { return KVFFI_PARTS(Sqrt(a.part[i])); }
KVFFI_INLINE float Sqrt(float a) { return Sqrt(Broadcast(a))[0]; }
KVFFI_INLINE Vec operator/(Vec a, Vec b) { return KVFFI_PARTS(a.part[i] / b.part[i]); }

// Stores the nearest integers of two vectors as pairs.
KVFFI_INLINE void StoreRoundedPairs(std::byte* target, Vec first, Vec second) {
  KVFFI_UNROLL
  for (int64_t i = 0; i < kParts; ++i) {
    StoreAs(target + i * sizeof(U32), Rounded(first.part[i]) | U32(second.part[i] + kRounder)
                                                                   << 16);
  }
}

template <Dtype kType>
KVFFI_INLINE Vec LoadRow(const std::byte* record, int64_t row) {
  return Load<kType>(record + row * 16 * ElementBytes(kType));
}

KVFFI_INLINE Vec UsedLanes(const Tile& tile, Vec x) {
  return tile.end - tile.begin == 16 ? x : SelectLanes(tile.begin, tile.end, x, Vec{});
}

KVFFI_INLINE float CountTokens(const Block& block) {
  int count = 0;
  for (int t = 0; t < block.count; ++t) count += block.tiles[t].end - block.tiles[t].begin;
  return static_cast<float>(count);
}

// Factors from 1 to 1 + 1/64 for the units of the 16 tokens from `first` on. Under them equal
// tokens round differently, so that their errors average out as those of other tokens do.
KVFFI_INLINE Vec Dither(int64_t first) {
  const auto own = [&](int64_t part) {
    const U32 mixed = (U32(LaneIndices(part)) + static_cast<uint32_t>(first)) * 0x9E3779B1U;
    return F32(mixed >> 15 | 0x3F800000U);
  };
  return KVFFI_PARTS(own(i));
}

// The unit for a vector, from the sum of its entries' squares and the largest of them.
KVFFI_INLINE Vec KeyUnit(Vec sum, Vec largest) {
  constexpr float kByLength = 1 / (kKeyLength * kKeyLength);
  constexpr float kByEntry = 1 / (kMostEntry * kMostEntry);
  return Sqrt(Max(largest * kByEntry, sum * kByLength) + Splat(1e-30F));
}

// Int16Rows::by_row.
struct RowArrays {
  KVFFI_INLINE RowArrays(float* first, int64_t stride)
      : unit(first),
        base(unit + stride),
        max(base + stride),
        by_values(max + stride),
        by_both(by_values + stride),
        by_output(by_both + stride) {}

  float* unit;  // of the rounded query
  float* base;  // the query's score for the keys' centre
  // The terms of the output's variance, for weights relative to the score `max`.
  float* max;
  float* by_values;
  float* by_both;
  float* by_output;
};

// Int16Rows::by_channel.
struct Calibration {
  KVFFI_INLINE Calibration(float* channels, int64_t dim)
      : key_centre(channels), balance(channels + dim), query_centre(channels + 2 * dim) {}

  float* key_centre;
  float* balance;
  float* query_centre;
};

// Chooses the centres and the balance for these queries, and keys like the block's.
template <Dtype kType>
[[gnu::noinline]] void Calibrate(const QueryRows& rows, Int16Rows& state, const Block& block) {
  const int64_t dim = rows.k_dim;
  const auto [key_centre, balance, query_centre] = Calibration(state.by_channel, dim);
  const float per_token = 1 / CountTokens(block);
  alignas(kCacheLine) float key_spread[kMaxDim];
  for (int64_t d = 0; d < dim; ++d) {
    // Sums of the differences from one key, which a large bias does not swamp.
    const float first = LoadRow<kType>(block.tiles[0].k, d)
                            .part[block.tiles[0].begin / kLanes][block.tiles[0].begin % kLanes];
    Vec sum = {};
    Vec squares = {};
    for (int t = 0; t < block.count; ++t) {
      const Vec x = UsedLanes(block.tiles[t], LoadRow<kType>(block.tiles[t].k, d) - Splat(first));
      sum = sum + x;
      squares = squares + x * x;
    }
    const F32 means = SumsOf({AddParts(sum), AddParts(squares)}) * per_token;
    key_centre[d] = first + means[0];
    key_spread[d] = Greater(means[1] - means[0] * means[0], 0.0F);
  }

  alignas(kCacheLine) float query_spread[kMaxDim];
  const float per_row = 1 / static_cast<float>(rows.count);
  Vec key_total = {};
  Vec query_total = {};
  InGroups<4 / kParts>(dim / 16, [&]<int W>(int64_t part) {
    const float* q = rows.q + part * 16;
    Vec sum[W] = {};
    Vec squares[W] = {};
    for (int64_t r = 0; r < rows.count; ++r) {
      KVFFI_UNROLL
      for (int64_t w = 0; w < W; ++w) {
        const Vec x = Load(q + r * dim + w * 16) - Load(q + w * 16);
        sum[w] = sum[w] + x;
        squares[w] = squares[w] + x * x;
      }
    }
    for (int64_t w = 0, d = part * 16; w < W; ++w, d += 16) {
      const Vec mean = sum[w] * per_row;
      Store(query_centre + d, Load(rows.q + d) + mean);
      Store(query_spread + d, Max(Vec{}, squares[w] * per_row - mean * mean));
      query_total = query_total + Load(query_spread + d);
      key_total = key_total + Load(key_spread + d);
    }
  });

  // A channel that is constant here may not be in later blocks.
  const Vec least_query = Splat(SumOf(query_total) * 1e-10F + 1e-18F);
  const Vec least_key = Splat(SumOf(key_total) * 1e-10F + 1e-18F);
  for (int64_t d = 0; d < dim; d += 16) {
    const Vec ratio = (Load(query_spread + d) + least_query) / (Load(key_spread + d) + least_key);
    Store(balance + d, Sqrt(Sqrt(ratio)));
  }
}

// Rounds the queries under the calibration.
[[gnu::noinline]] inline void RoundQueries(const QueryRows& rows, Int16Rows& state) {
  const int64_t dim = rows.k_dim;
  const auto [key_centre, balance, query_centre] = Calibration(state.by_channel, dim);
  alignas(kCacheLine) float inverse[kMaxDim];
  for (int64_t d = 0; d < dim; d += 16) Store(inverse + d, Splat(1) / Load(balance + d));
  const int64_t stride = Int16Rows::RowStride(rows.count);
  const RowArrays own(state.by_row, stride);
  if (!state.started) {
    __builtin_memset(state.by_row, 0, Int16Rows::kRowArrays * stride * sizeof(float));
    for (int64_t r = 0; r < stride; ++r) own.max[r] = kNoScore;
  }
  const auto balanced = [&, centre = query_centre](int64_t r, int64_t d) {
    return (Load(rows.q + r * dim + d) - Load(centre + d)) * Load(inverse + d);
  };
  for (int64_t r = 0; r < rows.count; ++r) {
    Vec squares = {};
    Vec largest = {};
    Vec base = {};
    for (int64_t d = 0; d < dim; d += 16) {
      const Vec x = balanced(r, d);
      squares = squares + x * x;
      largest = Max(largest, x * x);
      base = base + Load(rows.q + r * dim + d) * Load(key_centre + d);
    }
    const F32 sums = SumsOf({AddParts(squares), AddParts(base)});
    own.unit[r] = KeyUnit(Splat(sums[0]), Splat(MaxOf(largest))).part[0][0];
    own.base[r] = sums[1];
  }
  for (int64_t r = 0; r < rows.count; ++r) {
    const float factor = 1 / own.unit[r];
    for (int64_t d = 0; d < dim; d += 16)
      StoreRounded(state.q + r * dim + d, balanced(r, d), factor);
  }

  float worst = 0;
  for (int64_t head = 0; head < state.gqa_ratio; ++head) {
    float squares = 0;
    for (int64_t r = head; r < rows.count; r += state.gqa_ratio)
      squares += own.unit[r] * own.unit[r];
    if (!(squares <= worst) && worst == worst) worst = squares;  // NaN stays
  }
  state.typical_unit =
      Sqrt(worst * static_cast<float>(state.gqa_ratio) / static_cast<float>(rows.count));
  state.started = true;
}

// A block's keys, as [tile, pair of channels, lane].
struct Int16Keys {
  // Fills all but `words`. `first` tells this block's tokens from those of other blocks.
  template <Dtype kType>
  [[gnu::noinline]] void Measure(const Block& block, int64_t dim, const Calibration& calibration,
                                 int64_t first) {
    Vec largest = {};
    Vec largest_terms = {};
    Vec total = {};
    for (int64_t t = 0; t < block.count; ++t) {
      const Tile& tile = block.tiles[t];
      Vec squares[2] = {};
      Vec peak[2] = {};
      Vec base[2] = {};
      Vec terms = {};
      for (int64_t pair = 0; pair < dim; pair += 2) {
        KVFFI_UNROLL
        for (int64_t i = 0, d = pair; i < 2; ++i, ++d) {
          const Vec centred = LoadRow<kType>(tile.k, d) - Splat(calibration.key_centre[d]);
          const Vec x = centred * calibration.balance[d];
          const Vec term = centred * calibration.query_centre[d];
          base[i] = base[i] + term;
          terms = terms + Abs(term);
          squares[i] = squares[i] + x * x;
          peak[i] = Max(peak[i], x * x);
        }
      }
      Store(bases + t * 16, base[0] + base[1]);
      largest_terms = Max(largest_terms, UsedLanes(tile, terms));
      const Vec least = KeyUnit(squares[0] + squares[1], Max(peak[0], peak[1]));
      const Vec unit = UsedLanes(tile, least * Dither(first + t * 16));
      Store(units + t * 16, unit);
      largest = Max(largest, unit * unit);
      total = total + unit * unit;
    }
    base_error = MaxOf(largest_terms) * 0x1p-23F;
    // Between the mean and the largest, since long keys tend to get the large weights.
    typical_unit = Sqrt((SumOf(total) / CountTokens(block) + MaxOf(largest)) / 2);
  }

  // Unused lanes may hold anything, since their scores are masked.
  template <Dtype kType>
  [[gnu::noinline]] void Round(const Block& block, int64_t dim,
                               const Calibration& calibration) const {
    const float* balance = calibration.balance;
    const float* centre = calibration.key_centre;
    std::byte* target = words;
    for (int64_t t = 0; t < block.count; ++t) {
      const std::byte* record = block.tiles[t].k;
      const Vec factors = Splat(1) / Load(units + t * 16);
      const auto row = [&](int64_t d) {
        return (LoadRow<kType>(record, d) - Splat(centre[d])) * balance[d] * factors;
      };
      for (int64_t d = 0; d < dim; d += 2, target += kCacheLine)
        StoreRoundedPairs(target, row(d), row(d + 1));
    }
  }

  // The variance that rounding gives to the natural logarithm of a typical key's weight. Each of
  // the two roundings adds a twelfth of its unit's square times the other vector's squared length.
  KVFFI_INLINE Vec Variance(Vec query_units) const {
    constexpr float kLn2 = 0.693147F;
    const Vec deviation = query_units * (typical_unit * kKeyLength * kLn2);
    return deviation * deviation * (1 / 6.0F);
  }

  std::byte* words;
  float typical_unit;  // not finite if a key is not
  // What float32 may lose of a base. A huge key drags the centre away from the others, whose bases
  // then cancel against the queries'.
  float base_error;
  alignas(kCacheLine) float units[kBlockTokens];
  alignas(kCacheLine) float bases[kBlockTokens];  // each key's score for the queries' centre
};

// A block's values, as [16 channels, pair of tiles, lane, channel]. A value is
//
//   lengths[token] * (entry * units[channel] + centre[channel])
struct Int16Values {
  // Returns false if the values are not finite, or too uneven for the tolerance.
  template <Dtype kType>
  [[gnu::noinline]] bool Round(const Block& block, int64_t dim, float tolerance, int64_t first) {
    alignas(kCacheLine) float inverses[kBlockTokens];
    const float squares = MeasureTokens<kType>(block, dim, first, inverses);
    if (!(squares > 1e-18F && squares < 1e18F)) return false;
    const float tokens = CountTokens(block);
    Vec variances = {};
    Vec relative = {};
    std::byte* target = words;
    for (int64_t d = 0; d < dim; d += 16) {
      const Channels own = MeasureChannels<kType>(block, d, inverses);
      const Vec mean = own.sum * (1 / tokens);
      // The excess covers this subtraction's own rounding.
      const Vec length = Sqrt(own.squares * 1.0001F - own.sum * mean + Splat(1e-16F));
      const Vec largest = Max(own.high - mean, mean + own.minus_low);
      const Vec unit = Max(length * (1 / kChannelLength), largest * (1 / kMostEntry));
      Store(units + d, unit * longest);
      Store(centre + d, mean * longest);
      const Vec by_weights = length * (1 / kWeightsLength);
      const Vec added = (by_weights * by_weights + unit * unit) * (1 / 12.0F);
      variances = variances + added;
      relative = relative + added / (own.plain_squares + Splat(squares * 1e-12F));

      const Vec factor = Splat(1) / unit;
      for (int64_t t = 0; t < block.count; t += 2) {
        // Unused lanes may hold anything, since their weights are zero.
        const std::byte* records[] = {block.tiles[t].v,
                                      block.tiles[Lesser<int64_t>(t + 1, block.count - 1)].v};
        for (int64_t lane = 0; lane < 16; ++lane, target += kCacheLine) {
          const auto row = [&](int64_t i) {
            const Vec x = LoadRow<kType>(records[i], d + lane);
            return (x * inverses[(t + i) * 16 + lane] - mean) * factor;
          };
          StoreRoundedPairs(target, row(0), row(1));
        }
      }
      target += (kBlockTiles - RoundUp(block.count, 2)) * 8 * kCacheLine;
    }
    variance = SumOf(variances);
    // A few huge channels would hide the others' errors in `variance`. So under even weights, each
    // channel's error is also held against that channel's own size.
    return SumOf(relative) * squares <= tolerance * tolerance * static_cast<float>(dim);
  }

  std::byte* words;
  float longest;   // the greatest length of a value
  float variance;  // that rounding adds to an output, for weights times lengths of length 1
  // `lengths` are divided by `longest`, and the other two multiplied.
  alignas(kCacheLine) float lengths[kBlockTokens];
  alignas(kCacheLine) float units[kMaxDim];
  alignas(kCacheLine) float centre[kMaxDim];

  // Of 16 channels, over values that were divided by their lengths, but for `plain_squares`.
  struct Channels {
    Vec sum = {};
    Vec squares = {};
    Vec plain_squares = {};
    Vec high = Splat(-1);
    Vec minus_low = Splat(-1);
  };

  // Fills `longest` and `lengths`. Returns the sum of all entries' squares.
  template <Dtype kType>
  KVFFI_INLINE float MeasureTokens(const Block& block, int64_t dim, int64_t first_token,
                                   float* inverses) {
    Vec total = {};
    Vec largest = {};
    for (int64_t t = 0; t < block.count; ++t) {
      float sums[8 + kLanes];
      for (int64_t first = 0; first < 16; first += 8) {
        F32 squares[8] = {};
        for (int64_t d = 0; d < dim; d += 16) {
          KVFFI_UNROLL
          for (int64_t i = 0; i < 8; ++i) {
            const Vec x = LoadRow<kType>(block.tiles[t].v, d + first + i);
            squares[i] += AddParts(x * x);
          }
        }
        StoreAs(sums + first, SumsOf(squares));
      }
      const Vec own = UsedLanes(block.tiles[t], Load(sums));
      Store(lengths + t * 16, Sqrt(own));
      total = total + own;
      largest = Max(largest, own);
    }
    longest = Sqrt(MaxOf(largest));
    for (int64_t i = 0; i < kBlockTokens; i += 16) {
      const Vec least = Splat(longest * 0x1p-16F);
      const Vec own = i < block.count * kTileTokens ? Max(Load(lengths + i), least) : least;
      const Vec length = own * Dither(first_token + i);
      Store(inverses + i, Splat(1) / length);
      Store(lengths + i, length * (1 / longest));
    }
    return SumOf(total);
  }

  template <Dtype kType>
  KVFFI_INLINE static Channels MeasureChannels(const Block& block, int64_t d,
                                               const float* inverses) {
    Channels own;
    for (int64_t t = 0; t < block.count; ++t) {
      const Tile& tile = block.tiles[t];
      for (int64_t lane = tile.begin; lane < tile.end; ++lane) {
        const Vec plain = LoadRow<kType>(tile.v, d + lane);
        const Vec x = plain * inverses[t * 16 + lane];
        own = {own.sum + x, own.squares + x * x, own.plain_squares + plain * plain,
               Max(own.high, x), Max(own.minus_low, Vec{} - x)};
      }
    }
    return own;
  }
};

}  // namespace kvffi::KVFFI_ISA
