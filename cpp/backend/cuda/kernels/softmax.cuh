// One warp's share of attention: both products and the online softmax between them, for M blocks of
// 16 query rows against T tiles at a time. Lane 4g + t has rows g and g + 8 of each block.
#pragma once

#include "backend/cuda/kernels/operands.cuh"
#include "backend/cuda/kernels/work.cuh"

namespace kvffi::cuda {

// The lanes of a tile in shared memory that are to be used.
struct alignas(8) TileLanes {
  int32_t index;  // of lane 0
  uint32_t used;  // a bit for each
};

// T tiles in shared memory.
struct TileSet {
  const std::byte* keys;
  const std::byte* values;
  int key_stride;  // from tile to tile
  int value_stride;
  TileFormat format;
  const TileLanes* lanes;
};

// Only with kRules does it cap scores or add ALiBi's bias.
template <typename Type, int kDim, int M, int T, bool kRules>
class WarpSoftmax {
 public:
  // `queries` is a float record for each block of rows, with rows in the place of tokens, laid out
  // as values are. `visible` has an entry for each row.
  KVFFI_DEVICE WarpSoftmax(const Work& work, int first_row, const std::byte* queries,
                           const Visible* visible, LaneScales* scales)
      : work_(work),
        first_row_(first_row),
        queries_(LaneRow(queries)),
        visible_(visible),
        scales_(scales),
        k_dim_(Padded(work.job.layer.k_dim)),
        v_dim_(Padded(work.job.layer.v_dim)) {
    const Visible own = visible[Lane() % (16 * M)];
    all_see_ = {__reduce_max_sync(kAllLanes, own.low),
                min(work.item.seq.tree_start, __reduce_min_sync(kAllLanes, own.high))};
    end_key_ = __reduce_max_sync(kAllLanes, own.high);
    ForRows([&](int m, int half) { max_[m][half] = kNoScore; });
  }

  KVFFI_DEVICE void Add(const TileSet& tiles) {
    if (tiles.lanes[0].index >= end_key_) return;
    Scores scores = {};
    if (IsQuantized(tiles.format.k)) {
      ScoreCodes(tiles, scores);
    } else {
      ScoreFloats(tiles, scores);
    }
    if (kRules && work_.job.softcap > 0) Cap(scores);
    if (kRules && work_.job.alibi_slopes != nullptr) AddAlibi(tiles, scores);
#pragma unroll
    for (int t = 0; t < T; ++t) Mask(tiles, t, scores);
    Weights weights;
    Weigh(scores, weights);
    if (v_dim_ == kDim) {
      AddValues</*kAllBlocks=*/true>(tiles, weights);
    } else {
      AddValues</*kAllBlocks=*/false>(tiles, weights);
    }
  }

  // As 16 * M partial rows, `stride` floats apart.
  KVFFI_DEVICE void Store(float* partials, int stride) const {
    ForRows([&](int m, int half) {
      auto* row = reinterpret_cast<float2*>(partials + (16 * m + 8 * half + Lane() / 4) * stride);
#pragma unroll
      for (int n = 0; n < kDim / 8; ++n) {
        row[4 * n + Lane() % 4] = {out_[m][n][2 * half], out_[m][n][2 * half + 1]};
      }
      if (Lane() % 4 == 0) row[kDim / 2] = {max_[m][half], sums_[m][2 * half]};
    });
  }

 private:
  // Entry 2 * half + i of [m][t][n] is the score of row 8 * half + g and token 8 * n + 2t + i.
  using Scores = float[M][T][2][4];
  using Weights = uint32_t[M][T][4];

  // A row's maximum is raised only when a weight would pass 2 to this power, which is seldom.
  static constexpr float kHeadroom = 8;

  template <typename Visit>
  static KVFFI_DEVICE void ForRows(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < 2 * M; ++i) visit(i / 2, i % 2);
  }

  // Calls visit(score, its lane in the tile) for this lane's part of one row and tile.
  template <typename Visit>
  static KVFFI_DEVICE void ForScores(float (&scores)[2][4], int half, const Visit& visit) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      visit(scores[i / 2][2 * half + i % 2], i / 2 * 8 + Lane() % 4 * 2 + i % 2);
    }
  }

  KVFFI_DEVICE void LoadQueries(Block (&queries)[M], int block) const {
#pragma unroll
    for (int m = 0; m < M; ++m) {
      LoadMatrices<false>(queries[m], queries_ + (m * kDim / 16 + block) * kBlockBytes);
    }
  }

  static KVFFI_DEVICE void Multiply(float (&left)[4], float (&right)[4], const Block& a,
                                    const Block& b) {
    Mma<Type>(left, a, b[0], b[1]);
    Mma<Type>(right, a, b[2], b[3]);
  }

  KVFFI_DEVICE void ScoreFloats(const TileSet& tiles, Scores& scores) const {
    const std::byte* rows = LaneRow(tiles.keys);
#pragma unroll 4
    for (int block = 0; block < k_dim_ / 16; ++block) {
      Block queries[M];
      LoadQueries(queries, block);
#pragma unroll
      for (int t = 0; t < T; ++t) {
        Block keys;
        LoadMatrices<true>(keys, rows + t * tiles.key_stride + block * kBlockBytes);
#pragma unroll
        for (int m = 0; m < M; ++m) Multiply(scores[m][t][0], scores[m][t][1], queries[m], keys);
      }
    }
    const float scale = work_.job.scale * kLog2E;
    ForRows([&](int m, int half) {
#pragma unroll
      for (int t = 0; t < T; ++t) ForScores(scores[m][t], half, [&](float& s, int) { s *= scale; });
    });
  }

  // Queries are used as they are, and the record's units are applied in float32, so no scaling of
  // the channels costs precision. The centers of the channels' ranges, which may dwarf the ranges,
  // have a product of their own: even columns hold them, and odd ones what rounding them lost.
  KVFFI_DEVICE void ScoreCodes(const TileSet& tiles, Scores& scores) const {
    const CodeReader<Type> reader(tiles.format.k);
#pragma unroll
    for (int t = 0; t < T; ++t) {
      const QuantRecord record(tiles.keys + t * tiles.key_stride, tiles.format.k, Side::kKey,
                               k_dim_);
      const float reach = reader.Reach(*record.units);
      const float center_unit = reach + record.units->offset;
      scales_.Fill(record, k_dim_, 0.5F, __fdividef(reach, center_unit),
                   __fdividef(record.units->offset, center_unit));
      float centers[M][4] = {};
#pragma unroll 4
      for (int block = 0; block < k_dim_ / 16; ++block) {
        const auto [top, bottom] = scales_.Load(block, /*rests=*/Lane() / 4 % 2 != 0);
        Block queries[M], keys;
        LoadQueries(queries, block);
        reader.Load(keys, record.codes, block);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          keys[i] = FmaPairs<Type>(keys[i], (i % 2 ? bottom : top).factors, 0);
#pragma unroll
        for (int m = 0; m < M; ++m) {
          Multiply(scores[m][t][0], scores[m][t][1], queries[m], keys);
          Mma<Type>(centers[m], queries[m], top.centers, bottom.centers);
        }
      }
      const float scale = work_.job.scale * kLog2E;
      ForRows([&](int m, int half) {
        const float shift = (centers[m][2 * half] + centers[m][2 * half + 1]) * center_unit * scale;
        ForScores(scores[m][t], half, [&](float& s, int) { s = s * (reach * scale) + shift; });
      });
    }
  }

  // By way of an exponential, as the GPU's own tanh has only 11 bits.
  KVFFI_DEVICE void Cap(Scores& scores) const {
    const float cap = work_.job.softcap;
    const float factor = __fdividef(-2 * kLog2E, cap);
    ForRows([&](int m, int half) {
#pragma unroll
      for (int t = 0; t < T; ++t) {
        ForScores(scores[m][t], half, [&](float& s, int) {
          const float small = Exp2(fabsf(s) * factor);
          s = copysignf(__fdividef(cap - cap * small, 1 + small), s);
        });
      }
    });
  }

  KVFFI_DEVICE void AddAlibi(const TileSet& tiles, Scores& scores) const {
    ForRows([&](int m, int half) {
      const int row = min(first_row_ + 16 * m + 8 * half + Lane() / 4, work_.item.num_rows - 1);
      const float slope = work_.job.alibi_slopes[work_.Head(row)];
      const int position = work_.Position(work_.item.seq.first_index + work_.Token(row));
#pragma unroll
      for (int t = 0; t < T; ++t) {
        const TileLanes lanes = tiles.lanes[t];
        ForScores(scores[m][t], half, [&](float& s, int lane) {
          const bool used = (lanes.used >> lane & 1) != 0;
          s += slope * static_cast<float>(work_.Position(used ? lanes.index + lane : 0) - position);
        });
      }
    });
  }

  KVFFI_DEVICE uint32_t LostTokens(const TileSet& tiles, int t) const {
    const auto lost = [](const std::byte* record, Dtype type, Side side, int dim) {
      return IsQuantized(type) ? QuantRecord(record, type, side, dim).units->lost_tokens : 0;
    };
    return lost(tiles.keys + t * tiles.key_stride, tiles.format.k, Side::kKey, k_dim_) |
           lost(tiles.values + t * tiles.value_stride, tiles.format.v, Side::kValue, v_dim_);
  }

  KVFFI_DEVICE void Mask(const TileSet& tiles, int t, Scores& scores) const {
    const TileLanes lanes = tiles.lanes[t];
    const uint32_t lost = LostTokens(tiles, t);
    const bool inside = lanes.index >= all_see_.low && lanes.index + 16 <= all_see_.high;
    if (inside && lanes.used == 0xFFFF && lost == 0) return;
    ForRows([&](int m, int half) {
      const Visible query = visible_[16 * m + 8 * half + Lane() / 4];
      uint32_t seen = 0;
#pragma unroll 1
      for (int i = 0; i < 4; ++i) {
        const int lane = i / 2 * 8 + Lane() % 4 * 2 + i % 2;
        if ((lanes.used >> lane & 1) != 0 && work_.Sees(query, lanes.index + lane))
          seen |= 1 << lane;
      }
      ForScores(scores[m][t], half, [&](float& score, int lane) {
        score = (seen >> lane & 1) == 0 ? -INFINITY : (lost >> lane & 1) != 0 ? NAN : score;
      });
    });
  }

  KVFFI_DEVICE void Weigh(Scores& scores, Weights& weights) {
    float tops[M][2];
    bool rises = false;
    ForRows([&](int m, int half) {
      float& top = tops[m][half] = -INFINITY;
#pragma unroll
      for (int t = 0; t < T; ++t)
        ForScores(scores[m][t], half, [&](float s, int) { top = fmaxf(top, s); });
      rises |= top > max_[m][half] + kHeadroom;
    });
    if (__any_sync(kAllLanes, rises))
      ForRows([&](int m, int half) { Raise(m, half, tops[m][half]); });
    ForRows([&](int m, int half) {
#pragma unroll
      for (int i = 0; i < 2 * T; ++i) {
        const float* pair = scores[m][i / 2][i % 2] + 2 * half;
        weights[m][i / 2][i % 2 * 2 + half] =
            PackPair<Type>(Exp2(pair[0] - max_[m][half]), Exp2(pair[1] - max_[m][half]));
      }
    });
    // Summed as they were rounded, so that the rounding cancels where one weight outweighs the
    // rest.
#pragma unroll
    for (int i = 0; i < M * T; ++i)
      Mma<Type>(sums_[i / T], weights[i / T][i % T], Type::kOnes, Type::kOnes);
  }

  KVFFI_DEVICE void Raise(int m, int half, float top) {
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
    top = fmaxf(top, max_[m][half]);
    const float keep = Exp2(max_[m][half] - top);
    max_[m][half] = top;
#pragma unroll
    for (int i = 2 * half; i < 2 * half + 2; ++i) {
      sums_[m][i] *= keep;
#pragma unroll
      for (auto& out : out_[m]) out[i] *= keep;
    }
  }

  // With kAllBlocks no branch stands between the blocks, so their loads overlap the products.
  template <bool kAllBlocks>
  KVFFI_DEVICE void AddValues(const TileSet& tiles, Weights& weights) {
    const auto add = [&](int t, const auto& load) {
#pragma unroll
      for (int block = 0; block < kDim / 16; ++block) {
        if (!kAllBlocks && 16 * block >= v_dim_) break;
        Block values;
        load(values, block);
#pragma unroll
        for (int m = 0; m < M; ++m)
          Multiply(out_[m][2 * block], out_[m][2 * block + 1], weights[m][t], values);
      }
    };
    if (!IsQuantized(tiles.format.v)) {
#pragma unroll
      for (int t = 0; t < T; ++t) {
        const std::byte* rows = LaneRow(tiles.values) + t * tiles.value_stride;
        add(t, [&](Block& values, int block) {
          LoadMatrices<true>(values, rows + block * kBlockBytes);
        });
      }
      return;
    }
    // Values are halved and weights doubled, since the grid may reach past the largest float16.
    const CodeReader<Type> reader(tiles.format.v);
    const int dim = kAllBlocks ? kDim : v_dim_;
#pragma unroll
    for (int t = 0; t < T; ++t) {
      const QuantRecord record(tiles.values + t * tiles.value_stride, tiles.format.v, Side::kValue,
                               dim);
      const float reach = reader.Reach(*record.units);
      scales_.Fill(record, NumScales(Side::kValue, dim), reach / 4, reach / 2,
                   record.units->offset / 2);
#pragma unroll
      for (int i = 0; i < 4 * M; ++i) {
        uint32_t& pair = weights[i / 4][t][i % 4];
        pair = FmaPairs<Type>(pair, Type::kOnes, pair);
      }
      LaneScales scales = scales_.Load(0, /*rests=*/false);
      add(t, [&](Block& values, int block) {
        // Where the halves meet only at run time, a load for each block takes fewer registers.
        if (!kAllBlocks || 16 * block == SecondHalf(dim))
          scales = scales_.Load(16 * block < SecondHalf(dim) ? 0 : 1, /*rests=*/false);
        reader.Load(values, record.codes, block);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const LaneScales::Pair own = i % 2 ? scales.bottom : scales.top;
          values[i] = FmaPairs<Type>(values[i], own.factors, own.centers);
        }
      });
    }
  }

  const Work& work_;
  const int first_row_;  // within the item
  const std::byte* const queries_;
  const Visible* const visible_;
  const ScaleTable<Type> scales_;
  const int k_dim_;  // padded
  const int v_dim_;
  Visible all_see_;  // the keys that need no mask
  int end_key_;      // from here on no row sees any
  float out_[M][kDim / 8][4] = {};
  float sums_[M][4] = {};  // as a block of values that are all 1
  float max_[M][2];
};

}  // namespace kvffi::cuda
