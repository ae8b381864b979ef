// One block of attention: scores, mask, online softmax, weighted values.
#pragma once

#include "backend/cpu/kernels/integer_products.h"
#include "backend/cpu/kernels/score_rules.h"
#include "backend/cpu/kernels/vllm_products.h"
#include "backend/cpu/kernels/wide_products.h"

#ifdef KVFFI_BFLOAT_DOT_PRODUCTS
#include "backend/cpu/kernels/pairs.h"
#endif
#ifdef KVFFI_MATRIX_REGISTERS
#include "backend/cpu/kernels/matrix_products.h"
#endif

namespace kvffi::KVFFI_ISA {

inline constexpr int kMaxRows = Greater(kWideRows, Greater(kFloatRows, kIntRows));

// Calls `call` with `count`, which is at most R, as a template argument.
template <int R, typename Call>
KVFFI_INLINE void ForRows(int count, Call call) {
  if constexpr (R > 1) {
    if (count < R) return ForRows<R - 1>(count, call);
  }
  call.template operator()<R>();
}

template <Side kSide, int R>
KVFFI_INLINE void MultiplyWide(const Pass& pass) {
  const int64_t dim = pass.rows.k_dim;
  if (pass.block.format.k == Dtype::kFloat32) {
    return kSide == Side::kKey ? WideScores<Floats, R>(pass, pass.rows.q + pass.first * dim, 1)
                               : WideValues<Floats, R>(pass, pass.scores);
  }
#ifdef KVFFI_BFLOAT_DOT_PRODUCTS
  const uint16_t* q = pass.rows.q_halves + pass.first * PairedDim(dim);
  if (kSide == Side::kKey) return WideScores<BFloatPairs, R>(pass, q, pass.rows.scale);
  alignas(kCacheLine) std::byte weights[R][2 * kBlockTokens];
  for (int r = 0; r < R; ++r) {
    for (int64_t t = 0; t < pass.tiles; t += 2) {
      const float* own = pass.scores + r * kBlockTokens + t * 16;
      const F32 next = t + 1 < pass.tiles ? LoadAs<F32>(own + 16) : F32{};
      StorePairs<false>(&weights[r][t * 32], 0, LoadAs<F32>(own), next);
    }
  }
  WideValues<BFloatPairs, R>(pass, weights);
#endif
}

template <Side kSide>
void Multiply(int count, const Pass& pass) {
  constexpr bool kKeys = kSide == Side::kKey;
  if constexpr (kHasWideProducts) {
    if (pass.block.converted)
      return ForRows<kWideRows>(count, [&]<int R>() { MultiplyWide<kSide, R>(pass); });
  }
  ForType(kKeys ? pass.block.format.k : pass.block.format.v, [&]<Dtype kType>() {
    if constexpr (IsQuantized(kType)) {
      ForRows<kIntRows>(
          count, [&]<int R>() { kKeys ? IntScores<kType, R>(pass) : IntValues<kType, R>(pass); });
    } else if (pass.block.vllm != nullptr) {
      ForRows<kVllmRows>(
          count, [&]<int R>() { kKeys ? VllmScores<kType, R>(pass) : VllmValues<kType, R>(pass); });
    } else {
      ForRows<kFloatRows>(count, [&]<int R>() {
        kKeys ? FloatScores<kType, R>(pass) : FloatValues<kType, R>(pass);
      });
    }
  });
}

inline void MaskTree(const TreeMask& tree, Visible visible, const Tile& tile, float* scores) {
  const int32_t query = tree.enter[visible.high - 1 - tree.start];
  for (int lane = tile.begin; lane < tile.end; ++lane) {
    const int64_t node = tile.index + lane - tree.start;
    if (node < 0) continue;
    const bool ancestor = tree.enter[node] <= query && query < tree.leave[node];
    if (!ancestor || tree.start + tree.depth[node] < visible.low) scores[lane] = kMinusInfinity;
  }
}

inline void Mask(const Pass& pass, Visible visible, float* scores) {
  const TreeMask* tree = pass.rows.tree;
  // Within a tree, positions are not indices.
  const int64_t low = tree != nullptr ? Lesser(visible.low, tree->start) : visible.low;
  for (int64_t t = 0; t < pass.tiles; ++t, scores += 16) {
    const Tile& tile = pass.block.tiles[t];
    const auto begin = Lesser<int64_t>(Greater<int64_t>(tile.begin, low - tile.index), 16);
    const auto end = Greater<int64_t>(Lesser<int64_t>(tile.end, visible.high - tile.index), 0);
    if (end - begin < 16) {
      Store(scores, SelectLanes(static_cast<int>(begin), static_cast<int>(end), Load(scores),
                                Splat(kMinusInfinity)));
    }
    if (tree != nullptr && tile.index + tile.end > tree->start) {
      MaskTree(*tree, visible, tile, scores);
    }
  }
}

// Turns the scores of `count` rows into weights. Each stage runs for all rows before the next
// starts, so that their long dependency chains overlap.
inline void Softmax(const Pass& pass, int count, float* keep) {
  const int64_t length = pass.tiles * int64_t{16};
  float* max = pass.rows.max + pass.first;
  for (int r = 0; r < count; ++r) {
    const float* scores = pass.scores + r * kBlockTokens;
    Vec largest = Load(scores);
    for (int64_t i = 16; i < length; i += 16) largest = Max(largest, Load(scores + i));
    const float raised = Greater(max[r], MaxOf(largest));
    keep[r] = Exp2(Broadcast(max[r] - raised))[0];
    max[r] = raised;
  }
  for (int r = 0; r < count; ++r) {
    float* scores = pass.scores + r * kBlockTokens;
    float* sum = pass.rows.sum + (pass.first + r) * 16;
    const Vec shift = Splat(max[r]);
    Vec total = Load(sum) * keep[r];
    for (int64_t i = 0; i < length; i += 16) {
      const Vec weights = Exp2(Load(scores + i) - shift);
      Store(scores + i, weights);
      total = total + weights;
    }
    Store(sum, total);
  }
}

KVFFI_INLINE int RowsAtOnce(const Block& block) {
  if (kHasWideProducts && block.converted) return kWideRows;
  if (IsQuantized(block.format.k) || IsQuantized(block.format.v)) return kIntRows;
  return block.vllm != nullptr ? kVllmRows : kFloatRows;
}

// Calls use(pass, count) with the masked scores of each group of rows that sees part of the block.
// A group has up to `most` rows, which is at most kMost, and score(count, pass) is its first
// product.
template <int kMost, typename Score, typename Use>
KVFFI_INLINE void ForEachPass(const QueryRows& rows, const Block& block, int most, Score score,
                              Use use) {
  const int64_t start = block.tiles[0].index;
  const int64_t end = block.tiles[block.count - 1].index + 16;
  bool whole = rows.tree == nullptr || rows.tree->start >= end;
  for (int t = 0; t < block.count; ++t) whole &= block.tiles[t].end - block.tiles[t].begin == 16;

  alignas(kCacheLine) float scores[kMost * kBlockTokens];
  float keep[kMost];
  // Groups of even size: 8 rows run as 4 and 4, since 6 and 2 would leave units idle.
  int64_t groups = CeilDiv(rows.count, most);
  for (int64_t first = 0; groups > 0; --groups) {
    const auto count = static_cast<int>(CeilDiv(rows.count - first, groups));
    Pass pass{rows, block, first, block.count, scores, keep};
    first += count;
    for (; pass.tiles > 0; --pass.tiles) {
      const Tile& last = block.tiles[pass.tiles - 1];
      if (last.index + last.begin < rows.visible[first - 1].high) break;
    }
    // Outside a tree, no later row sees further back than the first.
    if (pass.tiles == 0 || (rows.tree == nullptr && rows.visible[pass.first].low >= end)) continue;
    score(count, pass);
    if (rows.softcap > 0) CapScores(pass, count);
    if (rows.slopes != nullptr) AddAlibi(pass, count);
    for (int r = 0; r < count; ++r) {
      const Visible visible = rows.visible[pass.first + r];
      if (whole && visible.low <= start && visible.high >= end) continue;
      Mask(pass, visible, scores + r * kBlockTokens);
    }
    use(pass, count, keep);
  }
}

template <typename Use>
KVFFI_INLINE void ForEachPass(const QueryRows& rows, const Block& block, Use use) {
  ForEachPass<kMaxRows>(rows, block, RowsAtOnce(block), Multiply<Side::kKey>, use);
}

#ifdef KVFFI_MATRIX_REGISTERS
template <bool kSplit>
[[gnu::noinline]] void AttendOnMatrices(const QueryRows& rows, const Block& block) {
  // The softmax scales the scores on its way, unless a rule or the mask needs them scaled before.
  const bool scale_first = rows.softcap > 0 || rows.slopes != nullptr || rows.scale < 0;
  const float factor = scale_first ? 1 : rows.scale;
  MatrixUnit unit;
  const auto score = [&](int count, const Pass& pass) {
    unit.SetRows(count);
    MatrixScores<kSplit>(unit, pass);
    for (int r = 0; scale_first && r < count; ++r)
      Scale(pass.scores + r * kBlockTokens, rows.scale, pass.tiles * kTileTokens);
  };
  const auto use = [&](const Pass& pass, int count, float* /*keep*/) {
    PairedWeights weights;
    if (pass.tiles == kBlockTiles) {  // a constant, so that its loops unroll
      MatrixSoftmax<kSplit>(pass, count, kBlockTiles, factor, weights);
    } else {
      MatrixSoftmax<kSplit>(pass, count, pass.tiles, factor, weights);
    }
    MatrixValues<kSplit>(unit, pass, weights);
  };
  ForEachPass<kMatrixRows>(rows, block, kMatrixRows, score, use);
}
#endif

inline void Attend(const QueryRows& rows, const Block& block) {
#ifdef KVFFI_MATRIX_REGISTERS
  if (block.split()) return AttendOnMatrices<true>(rows, block);
  if (block.paired()) return AttendOnMatrices<false>(rows, block);
#endif
  ForEachPass(rows, block, [](const Pass& pass, int count, float* keep) {
    Softmax(pass, count, keep);
    Multiply<Side::kValue>(count, pass);
  });
}

inline void Weigh(const QueryRows& rows, const Block& block, float* weights) {
  __builtin_memset(weights, 0, rows.count * kBlockTokens * sizeof(float));
  ForEachPass(rows, block, [&](const Pass& pass, int count, float* /*keep*/) {
    for (int64_t r = 0; r < count; ++r) {
      const Vec shift = Splat(rows.max[pass.first + r]);
      for (int64_t at = r * kBlockTokens; at < r * kBlockTokens + pass.tiles * 16L; at += 16) {
        Store(weights + pass.first * kBlockTokens + at, Exp2(Load(pass.scores + at) - shift));
      }
    }
  });
}

}  // namespace kvffi::KVFFI_ISA
