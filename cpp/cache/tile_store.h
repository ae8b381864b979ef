// The bytes of the pool: [tile, layer, KV head, key record and value record].
//
// Token `offset` of page p has slot p * page_size + offset, and a tile is 16 consecutive slots. So
// a page of any size works with no waste, though only multiples of 16 fill the kernels' lanes.
//
// With quantized storage a tile is *open* while it fills: it lives in a side buffer, in the cache's
// dtype. It is *sealed* into the pool once it is full and final.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "cache/config.h"
#include "kernels/records.h"
#include "support/memory.h"

namespace kvffi {

// One head of one layer of a tile.
struct Records {
  std::byte* k;
  std::byte* v;
  TileFormat format;
  int64_t head_stride;  // bytes

  std::byte* data(Side side) const { return side == Side::kKey ? k : v; }
  Dtype type(Side side) const { return side == Side::kKey ? format.k : format.v; }
  RecordLanes lanes(Side side, int64_t dim, int64_t begin = 0, int64_t end = kTileTokens) const {
    return {data(side), type(side), side, dim, begin, end};
  }
};

class TileStore {
 public:
  explicit TileStore(const CacheConfig& config);

  bool is_open(int64_t tile) const { return quantized_ && !state(tile).sealed; }

  Records Find(int64_t tile, int64_t layer, int64_t head) const {
    const int64_t pair = layer * config_.num_kv_heads + head;
    return is_open(tile) ? side_.Find(state(tile).buffer - 1, pair) : pool_.Find(tile, pair);
  }

  // What reopening the tile would start from. For a sequence that ends inside a sealed tile.
  Records FindUnsealed(int64_t tile, int64_t layer, int64_t head) const;

  // Makes a tile writable. With `keep`, it holds the tokens of tile `source`, which may be itself.
  void Open(int64_t tile, bool keep, int64_t source);
  // For a tile whose records are about to be written whole.
  void MarkSealed(int64_t tile);
  // Sealing a reopened tile keeps its buffer for a while; at most `max_spares` such are kept.
  void Seal(std::span<const int64_t> tiles, int64_t max_spares);
  void Forget(int64_t tile);

  void CopyTile(int64_t source, int64_t target);
  void CopyToken(int64_t source_slot, int64_t target_slot) const;  // both writable

 private:
  struct Region {
    Region(const CacheConfig& config, TileFormat own_format, int64_t num_tiles);

    Records Find(int64_t tile, int64_t pair) const {
      std::byte* k = bytes.data() + tile * tile_bytes + pair * pair_bytes;
      return {k, k + key_bytes, format, pair_bytes};
    }

    TileFormat format;
    int64_t key_bytes;
    int64_t pair_bytes;
    int64_t tile_bytes;
    LazyBuffer bytes;
  };

  struct State {
    int32_t buffer;  // 1 + its place in the side buffer, or 0
    bool sealed;
    bool reopened;
  };

  State& state(int64_t tile) const { return states_.as<State>()[tile]; }
  int64_t num_pairs() const { return config_.num_layers * config_.num_kv_heads; }
  int64_t grain() const;
  void Convert(Records source, Records target) const;
  void DropSpare(int64_t tile);
  void FreeBuffer(int64_t tile);
  void TrimBuffers();

  const CacheConfig& config_;
  const bool quantized_;
  const int64_t num_tiles_;
  Region pool_;
  Region side_;
  LazyBuffer states_;
  std::vector<int32_t> free_buffers_;  // the last is taken first
  int64_t num_trimmed_ = 0;            // of those, the leading ones hold no memory
  int32_t num_buffers_ = 0;
  // Sealed tiles that still have a buffer, oldest first. Popping into a sealed tile rounds its
  // survivors again at the next sealing. With the buffer kept, doing so over and over starts from
  // the same numbers each time, and the error does not grow.
  std::deque<int64_t> spares_;
};

}  // namespace kvffi
