// The bytes of one layer group: its pool and its open buffers. Each tile of either is
// [layer, KV head, key record and value record].
#pragma once

#include <array>
#include <bit>

#include "backend/config.h"
#include "backend/cpu/records.h"

namespace kvffi {

// The records of one KV head in one layer of a tile. The next heads' follow, `head_stride` apart.
struct Records {
  std::byte* k;
  std::byte* v;
  TileFormat format;
  int64_t head_stride;  // bytes

  std::byte* data(Side side) const { return side == Side::kKey ? k : v; }
  RecordLanes lanes(Side side, int64_t dim, int64_t begin = 0, int64_t end = kTileTokens) const {
    return {data(side), format.of(side), side, dim, begin, end};
  }
};

// Finds records in an array of tiles of one format.
struct TileLayout {
  TileLayout(const LayerShape& shape, TileFormat own_format, int64_t num_layers)
      : format(own_format),
        key_bytes(shape.RecordSize(Side::kKey, format.k)),
        pair_bytes(shape.PairSize(format)),
        tile_bytes(num_layers * shape.num_kv_heads * pair_bytes) {}

  // `pair` is layer * KV heads + head.
  Records Find(std::byte* tiles, int64_t tile, int64_t pair) const {
    std::byte* k = tiles + tile * tile_bytes + pair * pair_bytes;
    return {k, k + key_bytes, format, pair_bytes};
  }

  TileFormat format;
  int64_t key_bytes;
  int64_t pair_bytes;
  int64_t tile_bytes;
};

class TileStore {
 public:
  TileStore(const LayerGroup& group, int64_t page_size);

  const LayerShape& shape() const { return shape_; }

  Records Find(TileId tile, int64_t pair) const {
    if (tile >= 0) return pool_layout_.Find(pool_.data(), tile, pair);
    const int segment = SegmentOf(-tile);
    return open_layout_.Find(segments_[segment].data(), -tile - (int64_t{1} << segment), pair);
  }

  // As in PageStore. Apply takes one edit, or several that all seal.
  void ReserveOpenBuffers(int64_t count);
  void Apply(std::span<const PageEdit> edits) const;
  bool AreEqual(PageId a, PageId b) const;

 private:
  static int SegmentOf(int64_t buffer) { return std::bit_width<uint64_t>(buffer) - 1; }
  void Convert(std::span<const PageEdit> edits, int64_t grain) const;
  void MoveToken(int64_t source, int64_t target) const;
  void Discard(TileId begin, TileId end) const;

  LayerShape shape_;
  int64_t page_size_;
  int64_t num_pairs_;
  TileLayout pool_layout_;
  TileLayout open_layout_;
  LazyBuffer pool_;
  // Segment i has open buffers 2^i to 2^(i + 1) - 1. So they grow with demand, and never move.
  std::array<LazyBuffer, 32> segments_;
  int num_segments_ = 0;
};

// One layer of a TileStore.
struct LayerTiles {
  const TileStore& store;
  int64_t first_pair;

  const LayerShape& shape() const { return store.shape(); }
  Records Find(TileId tile, int64_t head) const { return store.Find(tile, first_pair + head); }
};

}  // namespace kvffi
