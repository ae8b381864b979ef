#include "cache/tile_store.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/dispatch.h"
#include "support/error.h"
#include "support/threads.h"

namespace kvffi {

TileStore::Region::Region(const CacheConfig& config, TileFormat own_format, int64_t num_tiles)
    : format(own_format),
      key_bytes(config.RecordSize(Side::kKey, format.k)),
      pair_bytes(config.PairSize(format)),
      tile_bytes(config.num_layers * config.num_kv_heads * pair_bytes),
      bytes(CheckedProduct({num_tiles, tile_bytes})) {}

TileStore::TileStore(const CacheConfig& config)
    : config_(config),
      quantized_(config.quantized()),
      num_tiles_(CeilDiv(config.num_pages * config.page_size, kTileTokens)),
      pool_(config, config.storage, num_tiles_),
      side_(config, {config.dtype, config.dtype}, quantized_ ? num_tiles_ : 0),
      states_(quantized_ ? num_tiles_ * static_cast<int64_t>(sizeof(State)) : 0) {}

Records TileStore::FindUnsealed(int64_t tile, int64_t layer, int64_t head) const {
  if (!quantized_ || state(tile).buffer == 0) return Find(tile, layer, head);
  return side_.Find(state(tile).buffer - 1, layer * config_.num_kv_heads + head);
}

// Records to a piece of parallel work.
int64_t TileStore::grain() const { return std::max<int64_t>(1, 1024 / config_.head_dim); }

void TileStore::Convert(Records source, Records target) const {
  for (const Side side : {Side::kKey, Side::kValue}) {
    if (side == Side::kValue && config_.latent()) continue;
    ConvertRecord(ActiveKernels(), source.lanes(side, config_.head_dim), target.type(side),
                  target.data(side));
  }
}

void TileStore::Open(int64_t tile, bool keep, int64_t source) {
  if (!quantized_) return;
  const State from = state(source);
  State& own = state(tile);
  DropSpare(tile);
  if (own.buffer == 0 && free_buffers_.empty()) {
    own.buffer = ++num_buffers_;
  } else if (own.buffer == 0) {
    own.buffer = free_buffers_.back();
    free_buffers_.pop_back();
    num_trimmed_ = std::min(num_trimmed_, std::ssize(free_buffers_));
  }
  own.sealed = false;
  own.reopened = keep && (from.sealed || from.reopened);
  if (!keep || from.buffer == own.buffer) return;
  ParallelRanges(num_pairs(), 8 * grain(), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      Convert(from.buffer != 0 ? side_.Find(from.buffer - 1, i) : pool_.Find(source, i),
              side_.Find(own.buffer - 1, i));
    }
  });
}

void TileStore::MarkSealed(int64_t tile) {
  if (!quantized_) return;
  Forget(tile);
  state(tile).sealed = true;
}

void TileStore::Seal(std::span<const int64_t> tiles, int64_t max_spares) {
  ParallelRanges(std::ssize(tiles) * num_pairs(), grain(), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t tile = tiles[i / num_pairs()];
      Convert(side_.Find(state(tile).buffer - 1, i % num_pairs()),
              pool_.Find(tile, i % num_pairs()));
    }
  });
  for (const int64_t tile : tiles) {
    state(tile).sealed = true;
    state(tile).reopened ? spares_.push_back(tile) : FreeBuffer(tile);
  }
  for (; std::ssize(spares_) > max_spares; spares_.pop_front()) FreeBuffer(spares_.front());
  TrimBuffers();
}

void TileStore::Forget(int64_t tile) {
  if (!quantized_) return;
  DropSpare(tile);
  if (state(tile).buffer != 0) FreeBuffer(tile);
  state(tile) = {};
}

void TileStore::DropSpare(int64_t tile) {
  if (state(tile).sealed && state(tile).buffer != 0) std::erase(spares_, tile);
}

void TileStore::FreeBuffer(int64_t tile) {
  free_buffers_.push_back(std::exchange(state(tile).buffer, 0));
}

// A long prefill opens many tiles at once. Afterwards their memory goes back to the system.
void TileStore::TrimBuffers() {
  constexpr int64_t kKeptBytes = int64_t{16} << 20;
  const int64_t end =
      std::ssize(free_buffers_) - std::max<int64_t>(2, kKeptBytes / side_.tile_bytes);
  if (end <= num_trimmed_) return;
  std::sort(free_buffers_.begin() + num_trimmed_, free_buffers_.end(), std::greater());
  while (num_trimmed_ < end) {
    const int32_t top = free_buffers_[num_trimmed_];
    int64_t count = 0;
    for (; num_trimmed_ < end && free_buffers_[num_trimmed_] == top - count; ++count)
      ++num_trimmed_;
    side_.bytes.Discard((top - count) * side_.tile_bytes, count * side_.tile_bytes);
  }
}

void TileStore::CopyTile(int64_t source, int64_t target) {
  MarkSealed(target);
  std::memcpy(pool_.Find(target, 0).k, pool_.Find(source, 0).k, pool_.tile_bytes);
}

void TileStore::CopyToken(int64_t source_slot, int64_t target_slot) const {
  const Kernels& kernels = ActiveKernels();
  std::array<float, kMaxDim> row;
  for (int64_t pair = 0; pair < num_pairs(); ++pair) {
    for (const Side side : {Side::kKey, Side::kValue}) {
      if (side == Side::kValue && config_.latent()) continue;
      const auto lane = [&](int64_t slot) {
        const int64_t at = slot % kTileTokens;
        return Find(slot / kTileTokens, 0, pair).lanes(side, config_.head_dim, at, at + 1);
      };
      const TokenRows rows = {reinterpret_cast<std::byte*>(row.data()), 0, lane(source_slot).type};
      ReadLanes(kernels, lane(source_slot), rows, config_.head_dim);
      WriteLanes(kernels, rows, lane(target_slot));
    }
  }
}

}  // namespace kvffi
