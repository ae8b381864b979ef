// Converts to the operands of bfloat16 dot products, whose 32-bit words each hold a pair of
// entries.
//
// Keys pair neighbouring channels. Values and weights pair a token with the one in the same lane of
// the next tile, which takes no shuffles. A number that is more precise than bfloat16 is *split*
// into the nearest bfloat16 and its *rest*. The two have 16 bits, so they hold a float16 exactly.
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/vec.h"

namespace kvffi::KVFFI_ISA {

// The nearest bfloat16, in the upper half of each lane. It can lose a NaN, which the rest or the
// softmax's sum keeps.
KVFFI_INLINE F32 Nearest(F32 x) { return F32((U32(x) + 0x8000) & 0xFFFF0000); }

KVFFI_INLINE U32 UpperHalves(F32 a, F32 b) { return U32(a) >> 16 | (U32(b) & 0xFFFF0000); }

// Stores a row of pairs, and with kSplit their rests, `rest_offset` bytes further. The rest of an
// infinity is NaN.
template <bool kSplit>
KVFFI_INLINE void StorePairs(std::byte* target, int64_t rest_offset, F32 a, F32 b) {
  StoreAs(target, UpperHalves(Nearest(a), Nearest(b)));
  if (kSplit) StoreAs(target + rest_offset, UpperHalves(a - Nearest(a), b - Nearest(b)));
}

template <Dtype kType>
void PairRecords(Block& block, int64_t k_dim, int64_t v_dim, std::byte* target) {
  constexpr bool kSplit = kType != Dtype::kBFloat16;
  const int64_t rest_offset = kSplit ? PairedBlockBytes(k_dim, v_dim) : 0;
  const auto load = [](const std::byte* record, int64_t row) {
    return LoadPart<kType>(record + row * 16 * ElementBytes(kType));
  };
  const auto store = [&](F32 a, F32 b) {
    if (kSplit) StorePairs<true>(target, rest_offset, a, b);
    if (!kSplit) StoreAs(target, UpperHalves(a, b));
    target += kCacheLine;
  };
  for (int t = 0; t < block.count; ++t) {
    const std::byte* keys = block.tiles[t].k;
    block.tiles[t].k = target;
    for (int64_t row = 0; row < k_dim; row += 2) store(load(keys, row), load(keys, row + 1));
    for (int64_t row = k_dim; row < PairedDim(k_dim); row += 2) store(F32{}, F32{});
  }
  // Unused lanes become zeros, as a weight of zero would not silence NaN.
  const auto value = [&](const Tile& tile, int64_t part, int lane) {
    return lane >= tile.begin && lane < tile.end ? load(tile.v, part + lane) : F32{};
  };
  for (int t = 0; t < block.count; t += 2) {
    const Tile first = block.tiles[t];
    const Tile second = t + 1 < block.count ? block.tiles[t + 1] : Tile{nullptr, nullptr, 0, 0, 0};
    const bool whole = first.end - first.begin + second.end - second.begin == 32;
    block.tiles[t].v = target;
    for (int64_t row = 0; whole && row < v_dim; ++row)
      store(load(first.v, row), load(second.v, row));
    for (int64_t part = 0; !whole && part < v_dim; part += 16) {
      for (int lane = 0; lane < 16; ++lane)
        store(value(first, part, lane), value(second, part, lane));
    }
  }
  // The products prefetch without asking how many tiles there are.
  for (int t = block.count; t < kBlockTiles; ++t) block.next_k[t] = block.next_v[t] = target;
  block.format = {Dtype::kBFloat16, Dtype::kBFloat16};
  block.converted = true;
  block.rest_offset = rest_offset;
}

inline void PairBlock(Block& block, int64_t k_dim, int64_t v_dim, std::byte* target) {
  ForFloatType(block.format.k,
               [&]<Dtype kType>() { PairRecords<kType>(block, k_dim, v_dim, target); });
}

// The scale is taken out again, so that only a rotated query loses anything by the rounding.
inline void PairQueries(const QueryRows& rows) {
  const int64_t width = PairedDim(rows.k_dim);
  const float factor = 1 / rows.scale;
  for (int64_t r = 0; r < rows.count; ++r) {
    for (int64_t i = 0; i < width; i += 16) {
      const F32 x = i < rows.k_dim ? LoadAs<F32>(rows.q + r * rows.k_dim + i) * factor : F32{};
      const HalfU16 nearest = ToBFloat(x);
      StoreAs(rows.q_halves + r * width + i, nearest);
      if (rows.q_rests == nullptr) continue;
      StoreAs(rows.q_rests + r * width + i, ToBFloat(x - F32(Widen(nearest) << 16)));
    }
  }
}

}  // namespace kvffi::KVFFI_ISA
