// What a snapshot of a sequence says about itself, and whether it fits a cache.
#pragma once

#include "snapshot/identity_fields.h"

namespace kvffi {

// Layers whose keys, and whose values, are one tensor each: all in format 1, and one in later ones.
// From token `begin` on, full quantized records go as they are, in `k_groups` and `v_groups`.
// The rest go as rows.
struct Section {
  int64_t layer;  // the first
  int64_t num_layers;
  int64_t begin;
  int64_t num_records;
  int64_t num_rows;  // a tail is among the rows, as well as the records
  int64_t first_row;
  std::string suffix;

  std::string TensorName(Side side, bool records) const;
  // With rotated records, a sequence's first tile goes as rows too.
  bool HasFirstTile(TileFormat storage) const {
    return storage.rotated() && begin == 0 && num_records > 0;
  }
  std::string FirstTileName(Side side) const;
};

// Its first axis counts the sets.
inline std::string StateTensorName(int64_t index) { return Concat("state.", index); }

// A range of a sequence's tokens and layers, and how it is stored.
struct SnapshotHeader {
  int64_t begin = 0;  // indices of tokens
  int64_t end = 0;
  int64_t layer_begin = 0;
  int64_t layer_end = 0;
  TileFormat storage = {};
  // Only if the whole sequence is here. Quantized records cannot be cut, so a gap of dropped tokens
  // may remain after the sinks.
  Window window = {};
  bool has_importance = false;
  bool has_tail = false;                            // as in paging/page_table.h
  int64_t exact_length = kNoLimit;                  // as in Sequence
  std::optional<std::vector<int64_t>> tokens = {};  // from `begin` on
  std::string salt = {};
  std::vector<int64_t> firsts = {};  // by layer: its first token; empty if that is `begin` for all
  std::vector<Span> spans = {};      // as Spans::List gives them
  std::vector<int64_t> state_lengths = {};  // of its sets of recurrent states, ascending
  bool by_layer = false;  // whether each has a section; ToManifest and Read set this

  int64_t record_tokens() const { return storage.record_tokens(); }
  Arrival arrival() const {
    return has_tail              ? Arrival::kRecordsAndTail
           : storage.quantized() ? Arrival::kRecords
                                 : Arrival::kRows;
  }
  bool MayHaveTail() const {
    return storage.rotated() && num_slots() >= rotated::kTokens &&
           num_slots() % rotated::kTokens < rotated::kTailTokens;
  }
  int64_t num_slots() const { return end - begin + window.gap; }
  int64_t first(int64_t layer) const { return firsts.empty() ? begin : firsts[layer]; }
  std::vector<Section> Sections() const;
  Dtype RowType(const CacheConfig& config, Side side) const {
    return storage.quantized() ? config.dtype : storage.of(side);
  }

  Manifest ToManifest(const CacheIdentity& identity);

  // Raises SnapshotError, naming the field, unless the snapshot fits this cache.
  static SnapshotHeader Read(const SnapshotReader& reader, const CacheIdentity& identity);
};

}  // namespace kvffi
