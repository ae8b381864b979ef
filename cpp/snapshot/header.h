// What a snapshot of a sequence says about itself, and whether it fits a cache.
#pragma once

#include "cache/identity.h"
#include "snapshot/container.h"

namespace kvffi {

// With the storage types, as one unambiguous text for the keys of a store.
std::string IdentityText(const CacheIdentity& identity);

// A part of a sequence, and how it is stored.
struct SnapshotHeader {
  int64_t begin = 0;  // indices of tokens
  int64_t end = 0;
  int64_t layer_begin = 0;
  int64_t layer_end = 0;
  TileFormat storage = {};
  // Only if the whole sequence is here. Quantized tiles cannot be cut, so a gap of dropped tokens
  // may remain after the sinks.
  Window window = {};
  bool has_importance = false;
  int64_t exact_length = kNoLimit;                  // as in Sequence
  std::optional<std::vector<int64_t>> tokens = {};  // from `begin` on
  std::string salt = {};

  // Full quantized tiles go as their records, which the format calls groups. The rest go as rows.
  int64_t num_slots() const { return end - begin + window.gap; }
  int64_t num_tiles() const { return storage.quantized() ? num_slots() / kTileTokens : 0; }
  int64_t num_rows() const { return num_slots() - num_tiles() * kTileTokens; }
  Dtype RowType(const CacheConfig& config, Side side) const {
    return storage.quantized() ? config.dtype : storage.of(side);
  }

  Manifest ToManifest(const CacheIdentity& identity) const;

  // Raises SnapshotError, naming the field, unless the snapshot fits this cache.
  static SnapshotHeader Read(const SnapshotReader& reader, const CacheIdentity& identity);
};

// The size that the snapshot's layers with a window had, or 0 if it has none.
int64_t LayerWindowOf(const SnapshotReader& reader);

// The settings of a cache that the snapshot fits, and that is just large enough. Its RoPE
// matches the snapshot's, but cannot rotate.
CacheConfig ConfigFor(const SnapshotReader& reader);

}  // namespace kvffi
