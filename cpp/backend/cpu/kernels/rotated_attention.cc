// Attention over the records of format/rotated.h, with products of bytes.
//
// A score is q . centre + scale * (T(q * gain) . levels), with that query rounded to signed bytes.
// The output is sum(weights) * centre + gain * T(sum of weight * scale * levels), with a record's
// weight * scale rounded to unsigned bytes. Records in a row that have the same gains share a T.
#include "backend/cpu/kernels/rotated.h"
#include "backend/cpu/kernels/rotated_parts.h"
#include "backend/cpu/kernels/score_rules.h"

namespace kvffi::KVFFI_ISA {
namespace {

using rotated::kMostChannels;
using rotated::kTiles;
using rotated::kTokens;

constexpr int kRows = 4;          // that share the levels that have been looked up
constexpr int kLevelOffset = 64;  // makes the keys' levels unsigned
constexpr int64_t kAhead = 2;     // how many records ahead to prefetch

#ifndef KVFFI_INTEGER_DOT_PRODUCTS
KVFFI_INLINE I32 AddQuads(I32 sum, U32 unsigned_bytes, U32 signed_bytes) {
  sum += MulPairs(MulBytePairs(unsigned_bytes, signed_bytes), I16{} + 1);
  Pin(sum);
  return sum;
}
#endif

KVFFI_INLINE U32 RepeatWord(const void* word) { return U32{} + LoadAs<uint32_t>(word); }

// NaN if any is, and never less than kNegligible.
KVFFI_INLINE float Peak(Vec magnitudes) {
  F32 peak = Broadcast(kNegligible);
  KVFFI_UNROLL
  for (const F32& part : magnitudes.part) peak = MaxBits(peak, part);
  return Fold(peak, [](F32 a, F32 b) { return MaxBits(a, b); });
}

KVFFI_INLINE bool HaveSameGains(const std::byte* a, const std::byte* b, int64_t dim) {
  uint64_t differences = 0;
  KVFFI_NO_UNROLL
  for (int64_t i = 0; i < rotated::ShiftBytes(dim); i += 16) {
    differences |= (LoadAs<uint64_t>(a + i) ^ LoadAs<uint64_t>(b + i)) |
                   (LoadAs<uint64_t>(a + i + 8) ^ LoadAs<uint64_t>(b + i + 8));
  }
  return differences == 0;
}

KVFFI_INLINE void PrefetchBytes(const std::byte* begin, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(begin + at);
}

// The sums of one record's keys for R queries, which start from `sums`.
template <int kBits, int R>
[[gnu::noinline]] void MultiplyKeys(const std::byte* codes, const std::byte* next, int64_t dim,
                                    const int8_t (*q)[kMostChannels], const int32_t* starts,
                                    int32_t (*sums)[kTokens]) {
  constexpr int T = kLanes == 16 || R <= 2 ? kTiles : 2;  // tiles whose sums fit in the registers
  const auto multiply = [&]<int kFirst>(int64_t part) __attribute__((always_inline)) {
    I32 own[R][T];
    KVFFI_UNROLL
    for (int i = 0; i < R * T; ++i) own[i / T][i % T] = I32{} + starts[i / T];
    const int64_t bundles = dim >> 3;
    KVFFI_NO_UNROLL
    for (int64_t at = 0; at < bundles; ++at) {
      if (kFirst == 0 && part == 0) {
        PrefetchBytes(next + at * Bundle<kBits>::kBytes, Bundle<kBits>::kBytes);
      }
      const Bundle<kBits> bundle(codes, at, part);
      KVFFI_UNROLL
      for (int i = 0; i < 2 * T; ++i) {
        const int64_t nibble = i / T;
        const U32 levels = bundle.template Levels<kLevelOffset>(kFirst + i % T, i / T);
        KVFFI_UNROLL
        for (int r = 0; r < R; ++r) {
          own[r][i % T] = AddQuads(own[r][i % T], levels, RepeatWord(q[r] + at * 8 + nibble * 4));
        }
      }
    }
    KVFFI_UNROLL
    for (int64_t i = 0; i < int64_t{R} * T; ++i) {
      StoreAs(sums[i / T] + (kFirst + i % T) * 16 + part * kLanes, own[i / T][i % T]);
    }
  };
  for (int64_t part = 0; part < kParts; ++part) {
    multiply.template operator()<0>(part);
    if constexpr (T < kTiles) multiply.template operator()<T>(part);
  }
}

// Adds one record's levels to R rows of `totals`, under `weights` times `units`. Word w of a row's
// weights has a byte for token w of each tile.
template <int kBits, int R>
[[gnu::noinline]] void MultiplyValues(const std::byte* codes, const std::byte* next, int64_t dim,
                                      const uint32_t (*weights)[16], const float* units,
                                      float (*totals)[kMostChannels]) {
  InGroups<2>(dim / kLanes, [&]<int W>(int64_t first) __attribute__((always_inline)) {
    I32 own[R][W] = {};
    KVFFI_NO_UNROLL
    for (int64_t half = 0; half < 2; ++half) {
      Bundle<kBits> bundles[W];
      KVFFI_UNROLL
      for (int w = 0; w < W; ++w) {
        const int64_t at = (first + w) / kParts * 2 + half;
        const int64_t part = (first + w) % kParts;
        if (part == 0) PrefetchBytes(next + at * Bundle<kBits>::kBytes, Bundle<kBits>::kBytes);
        bundles[w] = Bundle<kBits>(codes, at, part);
      }
      KVFFI_UNROLL
      for (int word = 0; word < 8; ++word) {
        KVFFI_UNROLL
        for (int w = 0; w < W; ++w) {
          const U32 levels = bundles[w].template Levels<0>(word / 2, word % 2);
          KVFFI_UNROLL
          for (int r = 0; r < R; ++r) {
            own[r][w] = AddQuads(own[r][w], RepeatWord(weights[r] + half * 8 + word), levels);
          }
        }
      }
    }
    KVFFI_UNROLL
    for (int i = 0; i < R * W; ++i) {
      float* total = totals[i / W] + (first + i % W) * kLanes;
      StoreAs(total,
              LoadAs<F32>(total) + __builtin_convertvector(own[i / W][i % W], F32) * units[i / W]);
    }
  });
}

// Rows [first, first + R) on their way through some records.
template <int R>
class RowGroup {
 public:
  RowGroup(const QueryRows& rows, int64_t first) : rows_(rows), first_(first) {}

  // Fills scores(r) for record number `place` of the block, and prefetches `next`.
  void Score(Dtype type, const Tile& tile, int64_t place, const std::byte* next) {
    const int64_t dim = rows_.k_dim;
    const RotatedRecord record(tile.k, Describe(type).bits, dim);
    PrefetchAllButCodes(record, next, dim);
    if (key_shifts_ == nullptr || !HaveSameGains(key_shifts_, record.shifts, dim)) {
      RoundQueries(record);
    }
    alignas(kCacheLine) int32_t sums[R][kTokens];
    ForBits(type, [&]<int kBits>() {
      MultiplyKeys<kBits, R>(record.codes, next, dim, q_, q_starts_, sums);
    });
    Vec products[R] = {};
    for (int64_t c = 0; c < dim; c += 16) {
      const Vec centres = CentresOf(record, c);
      KVFFI_UNROLL
      for (int r = 0; r < R; ++r) products[r] = products[r] + Load(Query(r) + c) * centres;
    }
    Vec scales[kTiles];
    KVFFI_UNROLL
    for (int64_t t = 0; t < kTiles; ++t) scales[t] = ScalesOf(record, t);
    KVFFI_UNROLL
    for (int r = 0; r < R; ++r) {
      const Vec base = Splat(SumOf(products[r]));
      KVFFI_UNROLL
      for (int64_t t = 0; t < kTiles; ++t) {
        const Vec sum = ToFloat(LoadAs<IntVec>(sums[r] + t * 16));
        Store(scores_[r] + place * kTokens + t * 16, sum * q_units_[r] * scales[t] + base);
      }
    }
    for (int r = 0; r < R; ++r) {
      const Visible& visible = rows_.visible[first_ + r];
      if (rows_.softcap > 0 || rows_.slopes != nullptr || tile.end - tile.begin < kTokens ||
          visible.low > tile.index || visible.high < tile.index + kTokens) {
        ApplyRules(first_ + r, tile, scores_[r] + place * kTokens);
      }
    }
  }

  const float* scores(int r) const { return scores_[r]; }

  // Turns the scores of `count` records into weights, and brings the rows' outputs to their scale.
  void Softmax(int64_t count) {
    for (int r = 0; r < R; ++r) {
      float* const scores = scores_[r];
      float& max = rows_.max[first_ + r];
      Vec largest = Splat(max);
      for (const float* at = scores; at < scores + count * kTokens; at += kTokens) {
        largest =
            Max(largest, Max(Max(Load(at), Load(at + 16)), Max(Load(at + 32), Load(at + 48))));
      }
      const float raised = Greater(max, MaxOf(largest));
      const float keep = Exp2(Broadcast(max - raised))[0];
      max = raised;
      float* sum = rows_.sum + (first_ + r) * 16;
      Vec total = Load(sum) * keep;
      for (int64_t place = 0; place < count; ++place) {
        Vec own = {};
        KVFFI_UNROLL
        for (int64_t t = 0; t < kTiles; ++t) {
          float* at = scores + place * kTokens + t * 16;
          const Vec weights = Exp2(Load(at) - Splat(raised));
          Store(at, weights);
          own = own + weights;
        }
        weight_sums_[r][place] = SumOf(own);
        total = total + own;
      }
      Store(sum, total);
      for (int64_t c = 0; c < rows_.v_dim; c += 16) {
        Store(Output(r) + c, Load(Output(r) + c) * keep);
        Store(totals_[r] + c, Vec{});
      }
    }
  }

  // After Softmax, for each record in turn. Then call AddTotals with the last.
  void AddValues(Dtype type, const Tile& tile, int64_t place, const std::byte* next) {
    const int64_t dim = rows_.v_dim;
    const RotatedRecord record(tile.v, Describe(type).bits, dim);
    PrefetchAllButCodes(record, next, dim);
    alignas(kCacheLine) uint32_t weights[R][16];
    float units[R];
    Vec scales[kTiles];
    KVFFI_UNROLL
    for (int64_t t = 0; t < kTiles; ++t) scales[t] = ScalesOf(record, t);
    KVFFI_UNROLL
    for (int r = 0; r < R; ++r) {
      units[r] = RoundWeights(scores_[r] + place * kTokens, scales, weights[r]);
    }
    for (int64_t c = 0; c < dim; c += 16) {
      const Vec centres = CentresOf(record, c);
      KVFFI_UNROLL
      for (int r = 0; r < R; ++r) {
        Store(Output(r) + c, Load(Output(r) + c) + centres * weight_sums_[r][place]);
      }
    }
    if (place > 0 && !HaveSameGains(values_.shifts, record.shifts, dim)) AddTotals();
    values_ = record;
    ForBits(type, [&]<int kBits>() {
      MultiplyValues<kBits, R>(record.codes, next, dim, weights, units, totals_);
    });
  }

  // Moves the sums of levels so far into the outputs.
  [[gnu::noinline]] void AddTotals() {
    const int64_t dim = rows_.v_dim;
    for (int r = 0; r < R; ++r) TransformRows(totals_[r], dim / 16, 16);
    for (int64_t c = 0; c < dim; c += 16) {
      const Vec gains = GainsOf(values_, c);
      KVFFI_UNROLL
      for (int r = 0; r < R; ++r) {
        Store(Output(r) + c, Load(Output(r) + c) + TransformLanes(Load(totals_[r] + c)) * gains);
        Store(totals_[r] + c, Vec{});
      }
    }
  }

 private:
  const float* Query(int r) const { return rows_.q + (first_ + r) * rows_.k_dim; }
  float* Output(int r) const { return rows_.out + (first_ + r) * rows_.v_dim; }

  static void PrefetchAllButCodes(const RotatedRecord& record, const std::byte* next, int64_t dim) {
    PrefetchBytes(next + (record.centres - record.codes),
                  record.shifts + rotated::ShiftBytes(dim) - record.centres);
  }

  [[gnu::noinline]] void RoundQueries(const RotatedRecord& record) {
    const int64_t dim = rows_.k_dim;
    key_shifts_ = record.shifts;
    alignas(kCacheLine) float turned[R][kMostChannels];
    for (int64_t c = 0; c < dim; c += 16) {
      const Vec gains = GainsOf(record, c);
      KVFFI_UNROLL
      for (int r = 0; r < R; ++r) Store(turned[r] + c, TransformLanes(Load(Query(r) + c) * gains));
    }
    for (int r = 0; r < R; ++r) {
      TransformRows(turned[r], dim / 16, 16);
      Vec peaks = {};
      for (int64_t c = 0; c < dim; c += 16) peaks = MaxBits(peaks, Abs(Load(turned[r] + c)));
      q_units_[r] = Peak(peaks) * (1.0F / 127);
    }
    for (int r = 0; r < R; ++r) {
      const float factor = 1 / q_units_[r];
      F32 sum = {};
      for (int64_t c = 0; c < dim; c += kLanes) {
        const F32 rounded = LoadAs<F32>(turned[r] + c) * factor + kRounder;
        StoreLowBytes(q_[r] + c, U32(rounded));
        sum += rounded - kRounder;
      }
      // As bits, since a query that is not finite has no integer.
      const U32 total = U32(Broadcast(SumOf(sum) + kRounder)) - U32(Broadcast(kRounder));
      q_starts_[r] = static_cast<int32_t>(0 - total[0] * kLevelOffset);
    }
  }

  // Returns the unit of the bytes. A token without weight may be lost, and counts for nothing.
  KVFFI_INLINE static float RoundWeights(const float* weights, const Vec (&scales)[kTiles],
                                         uint32_t* words) {
    Vec scaled[kTiles];
    KVFFI_UNROLL
    for (int64_t t = 0; t < kTiles; ++t) {
      const Vec own = Load(weights + t * 16);
      scaled[t] = KVFFI_PARTS(own.part[i] != 0 ? own.part[i] * scales[t].part[i] : F32{});
    }
    const float peak = Peak(MaxBits(MaxBits(scaled[0], scaled[1]), MaxBits(scaled[2], scaled[3])));
    const float factor = 255 / peak;
    KVFFI_UNROLL
    for (int64_t i = 0; i < kParts; ++i) {
      U32 bytes = {};
      KVFFI_UNROLL
      for (int t = 0; t < kTiles; ++t) {
        bytes |= (U32(scaled[t].part[i] * factor + kRounder) << 8 * t) & 0xFFU << 8 * t;
      }
      StoreAs(words + i * kLanes, bytes);
    }
    return peak * (1.0F / 255);
  }

  // Caps, biases and masks one row's scores. A sealed token is in no tree, so its index is its
  // position.
  [[gnu::noinline]] void ApplyRules(int64_t row, const Tile& tile, float* scores) const {
    const Visible& visible = rows_.visible[row];
    const auto lane = [&](int64_t index) {
      return static_cast<int>(
          Lesser<int64_t>(Greater<int64_t>(index - tile.index, tile.begin), tile.end));
    };
    for (int first = 0; first < kTokens; first += 16) {
      Vec x = Load(scores + first);
      if (const float cap = rows_.softcap; cap > 0) x = KVFFI_PARTS(Tanh(x.part[i] / cap) * cap);
      if (rows_.slopes != nullptr) {
        const auto distance = static_cast<float>(tile.index + first - visible.position);
        x = x + KVFFI_PARTS(__builtin_convertvector(LaneIndices(i), F32) + distance) *
                    rows_.slopes[row];
      }
      Store(scores + first, SelectLanes(lane(visible.low) - first, lane(visible.high) - first, x,
                                        Splat(kMinusInfinity)));
    }
  }

  const QueryRows& rows_;
  const int64_t first_;
  const std::byte* key_shifts_ = nullptr;  // that the queries were last rounded for
  float q_units_[R];
  int32_t q_starts_[R];  // what cancels kLevelOffset in a sum
  float weight_sums_[R][kBlockTiles];
  RotatedRecord values_;  // the last that went into `totals_`
  alignas(kCacheLine) int8_t q_[R][kMostChannels];
  alignas(kCacheLine) float scores_[R][kBlockTiles * kTokens];
  alignas(kCacheLine) float totals_[R][kMostChannels];
};

template <int R>
void AttendRows(const QueryRows& rows, int64_t first, const Block& block) {
  // Outside a tree, no later row sees further back than the first.
  const int64_t low = rows.tree == nullptr ? rows.visible[first].low : 0;
  const Tile* tiles = block.tiles;
  const Tile* end = tiles + block.count;
  while (tiles < end && tiles->index + tiles->end <= low) ++tiles;
  while (tiles < end && end[-1].index + end[-1].begin >= rows.visible[first + R - 1].high) --end;
  const int64_t count = end - tiles;
  if (count == 0) return;
  // All keys are read, then all values, and then the next block's keys.
  const auto ahead = [&](int64_t turn) {
    turn += kAhead;
    if (turn < 2 * count) return turn < count ? tiles[turn].k : tiles[turn - count].v;
    return block.next_k[Lesser<int64_t>(turn - 2 * count, block.count - 1)];
  };
  RowGroup<R> group(rows, first);
  for (int64_t i = 0; i < count; ++i) group.Score(block.format.k, tiles[i], i, ahead(i));
  group.Softmax(count);
  for (int64_t i = 0; i < count; ++i) {
    group.AddValues(block.format.v, tiles[i], i, ahead(count + i));
  }
  group.AddTotals();
}

template <int R>
void AttendFrom(const QueryRows& rows, int64_t first, const Block& block) {
  for (; first + R <= rows.count; first += R) AttendRows<R>(rows, first, block);
  if constexpr (R > 1) AttendFrom<R - 1>(rows, first, block);
}

}  // namespace

void AttendRotated(const QueryRows& rows, const Block& block) { AttendFrom<kRows>(rows, 0, block); }

void WeighRotated(const QueryRows& rows, Dtype type, const Tile& record, float* weights) {
  for (int64_t row = 0; row < rows.count; ++row) {
    RowGroup<1> group(rows, row);
    group.Score(type, record, 0, record.k);
    for (int64_t at = 0; at < kTokens; at += 16) {
      Store(weights + row * kTokens + at, Exp2(Load(group.scores(0) + at) - Splat(rows.max[row])));
    }
  }
}

}  // namespace kvffi::KVFFI_ISA
