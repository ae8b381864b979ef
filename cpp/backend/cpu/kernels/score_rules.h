// What a layer may do to its scores before the softmax: cap them softly, and add ALiBi's bias.
#pragma once

#include "backend/cpu/kernels/float_products.h"

namespace kvffi::KVFFI_ISA {

// A rational function, with a relative error of 4e-7 however small x is. NaN stays NaN.
KVFFI_INLINE F32 Tanh(F32 x) {
  constexpr float kSaturated = 8;
  x = -Max(Broadcast(-kSaturated), -Max(Broadcast(-kSaturated), x));
  const F32 square = x * x;
  F32 above = square * 1.147514786e-05F + 2.955810892e-03F;
  above = above * square + 1.293035774e-01F;
  above = above * square + 1.0F;
  F32 below = square * 2.473243507e-07F + 2.393153755e-04F;
  below = below * square + 2.383579844e-02F;
  below = below * square + 4.626361194e-01F;
  below = below * square + 1.0F;
  return x * above / below;
}

[[gnu::noinline]] inline void CapScores(const Pass& pass, int count) {
  const float cap = pass.rows.softcap;
  const float inverse = 1 / cap;
  for (int r = 0; r < count; ++r) {
    float* scores = pass.scores + r * kBlockTokens;
    for (int64_t t = 0; t < pass.tiles; ++t) {
      const Vec x = Load(scores + t * 16);
      Store(scores + t * 16, KVFFI_PARTS(Tanh(x.part[i] * inverse) * cap));
    }
  }
}

// Tile by tile, as the lanes' positions are the same for all rows.
[[gnu::noinline]] inline void AddAlibi(const Pass& pass, int count) {
  const TreeMask* tree = pass.rows.tree;
  for (int64_t t = 0; t < pass.tiles; ++t) {
    const Tile& tile = pass.block.tiles[t];
    float offsets[16];  // of the lanes' positions, from the tile's index
    Store(offsets, KVFFI_PARTS(__builtin_convertvector(LaneIndices(i), F32)));
    for (int lane = tile.begin; tree != nullptr && lane < tile.end; ++lane) {
      const int64_t node = tile.index + lane - tree->start;
      if (node >= 0) offsets[lane] += static_cast<float>(tree->depth[node] - node);
    }
    for (int r = 0; r < count; ++r) {
      const Visible& query = pass.rows.visible[pass.first + r];
      float* scores = pass.scores + r * kBlockTokens + t * 16;
      const Vec distances = Load(offsets) + Splat(static_cast<float>(tile.index - query.position));
      Store(scores, Load(scores) + distances * pass.rows.slopes[pass.first + r]);
    }
  }
}

}  // namespace kvffi::KVFFI_ISA
