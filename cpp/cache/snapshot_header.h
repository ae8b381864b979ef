// What a snapshot of a sequence says about itself, and whether it fits a cache.
#pragma once

#include "cache/config.h"
#include "cache/rope.h"
#include "cache/sequence.h"
#include "cache/snapshot_file.h"

namespace kvffi {

// What keys and values must have been computed for, to be of use in a cache.
struct CacheIdentity {
  const CacheConfig& config;
  const Rope& rope;
  std::string model_id;
  // For a model that tells its layer window only after the cache is made: the size in force, in
  // place of the default in config.layer_windows. Otherwise 0.
  int64_t late_window = 0;

  // Up to this many tokens, the keys are those that the default window gives too. Such tokens are
  // stored under the default's name, so that caches agree on them before and after they are told.
  int64_t DefaultWindowHoldsFor() const;
  // With the storage types, as one unambiguous text for the keys of a store.
  std::string Text() const;
};

// A part of a sequence, and how it is stored.
struct SnapshotHeader {
  int64_t begin = 0;  // indices of tokens
  int64_t end = 0;
  int64_t layer_begin = 0;
  int64_t layer_end = 0;
  TileFormat storage = {};
  // Only if the whole sequence is here. Quantized groups cannot be cut, so a gap of dropped tokens
  // may remain after the sinks.
  Window window = {};
  bool has_importance = false;
  int64_t exact_length = kNoLimit;                  // as in Sequence
  std::optional<std::vector<int64_t>> tokens = {};  // from `begin` on
  std::string salt = {};

  bool grouped() const { return IsQuantized(storage.k) || IsQuantized(storage.v); }
  int64_t num_slots() const { return end - begin + window.gap; }
  int64_t num_groups() const { return grouped() ? num_slots() / kTileTokens : 0; }
  int64_t num_rows() const { return num_slots() - num_groups() * kTileTokens; }
  Dtype RowType(const CacheConfig& config, Side side) const {
    return grouped() ? config.dtype : side == Side::kKey ? storage.k : storage.v;
  }

  Manifest ToManifest(const CacheIdentity& identity) const;

  // Raises SnapshotError, naming the field, unless the snapshot fits this cache.
  static SnapshotHeader Read(const SnapshotReader& reader, const CacheIdentity& identity);
};

// The size that the snapshot's layers with a window had, or 0 if it has none.
int64_t LayerWindowOf(const SnapshotReader& reader);

// The settings of a cache that the snapshot fits, and that is just large enough.
CacheConfig ConfigFor(const SnapshotReader& reader);
// A rope that matches the snapshot's but cannot rotate.
Rope RopeFor(const SnapshotReader& reader);

}  // namespace kvffi
