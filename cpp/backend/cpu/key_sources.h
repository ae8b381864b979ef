// Where attention finds keys: in a sequence's pages, or in the tensors of one call.
#pragma once

#include <span>

#include "backend/backend.h"
#include "backend/cpu/tile_store.h"
#include "backend/cpu/tile_stream.h"
#include "backend/staging.h"

namespace kvffi {

// One layer of the cache. A span's `keys` is its SequencePlan.
class PagedKeys : public KeySource {
 public:
  // `staged` is null unless it holds this layer.
  PagedKeys(const LayerTiles& tiles, int32_t group, KeyRope rope, const StagedTiles* staged);
  void Scan(const KeyRange& range, BlockSink& sink) const override;

  const LayerTiles& tiles() const { return tiles_; }
  const PageTable& TableOf(const SequencePlan& seq) const { return seq.tables[group_]; }

 protected:
  void Push(const QuerySpan& span, int64_t head, int64_t begin, int64_t end,
            TileStream& stream) const;

  const LayerTiles tiles_;
  const int32_t group_;
  const StreamOptions options_;
  const StagedTiles* const staged_;
};

// The new tokens' own keys and values, packed into tiles that last until this thread packs others.
class PackedKeys final : public KeySource {
 public:
  PackedKeys(std::span<const QuerySpan> spans, const UnstoredKeys& keys, KeyRope rope);
  void Scan(const KeyRange& range, BlockSink& sink) const override;

 private:
  Records Find(const QuerySpan& span, int64_t tile, int64_t head) const;

  std::span<const QuerySpan> spans_;
  const StreamOptions options_;
  const TileLayout layout_;
  std::vector<int64_t> first_tiles_;
  std::byte* tiles_;
};

}  // namespace kvffi
