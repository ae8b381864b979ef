#include "backend/cpu/tile_store.h"

#include <algorithm>
#include <cstring>

#include "backend/cpu/dispatch.h"
#include "support/threads.h"

namespace kvffi {

void TileStore::Apply(std::span<const PageEdit> edits) const {
  const auto& [kind, group, source, target] = edits.front();
  switch (kind) {
    case PageEdit::kCopy:
      // Not memcpy, which allows no null pointer: a group with no layers has no memory.
      std::copy_n(Find(source, 0).k, (target < 0 ? open_layout_ : pool_layout_).tile_bytes,
                  Find(target, 0).k);
      return;
    case PageEdit::kOpen:
      return Open(source, target);
    case PageEdit::kSeal:
      return Seal(edits);
    case PageEdit::kMoveToken:
      return MoveToken(source, target);
    case PageEdit::kDiscard:
      return Discard(source, target);
    case PageEdit::kInvalidate:
      return;
  }
}

void TileStore::Open(TileId source, TileId target) const {
  ParallelRanges(num_pairs_, CeilDiv(8192, shape_.head_dim), [&](int64_t begin, int64_t end) {
    for (int64_t pair = begin; pair < end; ++pair) {
      for (const Side side : shape_.stored_sides()) {
        ConvertRecord(ActiveKernels(), LanesOf(Find(source, pair), side, shape_.dim(side)),
                      shape_.dtype, Find(target, pair).data(side));
      }
    }
  });
}

void TileStore::Seal(std::span<const PageEdit> edits) const {
  const int64_t count = std::ssize(edits) / record_tiles() * num_pairs_;
  ParallelRanges(
      count, CeilDiv(1024, shape_.head_dim * record_tiles()), [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          const PageEdit* own = &edits[i / num_pairs_ * record_tiles()];
          const Records target = Find(own->target, i % num_pairs_);
          for (const Side side : shape_.stored_sides()) {
            RecordTiles source = {shape_.dtype, side, shape_.dim(side), {}};
            for (int64_t tile = 0; tile < record_tiles(); ++tile) {
              source.tiles[tile] = Find(own[tile].source, i % num_pairs_).data(side);
            }
            SealRecord(ActiveKernels(), source, target.format.of(side), target.data(side));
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
    const int64_t bytes = pool_layout_.tile_bytes / record_tiles();
    return pool_.Discard(begin * bytes, (end - begin) * bytes);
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
  return IsWholeTiles(page_size_) &&
         std::memcmp(Find(a * tiles, 0).k, Find(b * tiles, 0).k,
                     tiles / record_tiles() * pool_layout_.tile_bytes) == 0;
}

bool TileStore::AreBuffersEqual(TileId a, TileId b) const {
  return std::memcmp(Find(a, 0).k, Find(b, 0).k, open_layout_.tile_bytes) == 0;
}

}  // namespace kvffi
