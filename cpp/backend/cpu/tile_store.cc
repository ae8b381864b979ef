#include "backend/cpu/tile_store.h"

#include <cstring>

#include "backend/cpu/dispatch.h"
#include "support/threads.h"

namespace kvffi {

void TileStore::Apply(std::span<const PageEdit> edits) const {
  const auto& [kind, group, source, target] = edits.front();
  const int64_t grain = std::max<int64_t>(1, 1024 / shape_.head_dim);
  switch (kind) {
    case PageEdit::kCopy:
      std::memcpy(Find(target, 0).k, Find(source, 0).k,
                  (target < 0 ? open_layout_ : pool_layout_).tile_bytes);
      return;
    case PageEdit::kOpen:
      return Convert(edits, 8 * grain);
    case PageEdit::kSeal:
      return Convert(edits, grain);
    case PageEdit::kMoveToken:
      return MoveToken(source, target);
    case PageEdit::kDiscard:
      return Discard(source, target);
    case PageEdit::kInvalidate:
      return;
  }
}

// `grain` is the pairs of records to a piece of parallel work.
void TileStore::Convert(std::span<const PageEdit> edits, int64_t grain) const {
  ParallelRanges(std::ssize(edits) * num_pairs_, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Records source = Find(edits[i / num_pairs_].source, i % num_pairs_);
      const Records target = Find(edits[i / num_pairs_].target, i % num_pairs_);
      for (const Side side : shape_.stored_sides()) {
        ConvertRecord(ActiveKernels(), LanesOf(source, side, shape_.dim(side)),
                      target.format.of(side), target.data(side));
      }
    }
  });
}

void TileStore::MoveToken(int64_t source, int64_t target) const {
  const Kernels& kernels = ActiveKernels();
  std::array<float, kMaxDim> row;
  for (int64_t pair = 0; pair < num_pairs_; ++pair) {
    for (const Side side : shape_.stored_sides()) {
      const auto lane = [&](int64_t slot) {
        const int64_t at = slot & (kTileTokens - 1);  // an open buffer's slots are negative
        return LanesOf(Find((slot - at) / kTileTokens, pair), side, shape_.dim(side), at, at + 1);
      };
      const TokenRows rows = {reinterpret_cast<std::byte*>(row.data()), 0, lane(source).type};
      ReadLanes(kernels, lane(source), rows, shape_.dim(side));
      WriteLanes(kernels, rows, lane(target));
    }
  }
}

void TileStore::Discard(TileId begin, TileId end) const {
  if (begin >= 0) {
    return pool_.Discard(begin * pool_layout_.tile_bytes, (end - begin) * pool_layout_.tile_bytes);
  }
  for (int segment = 0; segment < num_segments_; ++segment) {
    const int64_t size = int64_t{1} << segment;  // and the number of its first buffer
    const int64_t first = std::clamp<int64_t>(1 - end - size, 0, size);
    const int64_t last = std::clamp<int64_t>(1 - begin - size, 0, size);
    segments_[segment].Discard(first * open_layout_.tile_bytes,
                               (last - first) * open_layout_.tile_bytes);
  }
}

bool TileStore::AreEqual(PageId a, PageId b) const {
  const int64_t tiles = page_size_ / kTileTokens;
  return page_size_ % kTileTokens == 0 && std::memcmp(Find(a * tiles, 0).k, Find(b * tiles, 0).k,
                                                      tiles * pool_layout_.tile_bytes) == 0;
}

}  // namespace kvffi
