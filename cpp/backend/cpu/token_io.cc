#include "backend/cpu/token_io.h"

#include "backend/cpu/dispatch.h"

namespace kvffi {
namespace {

using WideTile = std::array<float, kMaxDim * kTileTokens>;

// Rotates `count` rows into `buffer`, as `type`.
TokenRows Rotated(const Kernels& kernels, TokenRows rows, int64_t count, int64_t dim,
                  TokenRope rope, int64_t first_token, Dtype type, WideTile& buffer) {
  const TokenRows rotated = {reinterpret_cast<std::byte*>(buffer.data()), dim * ElementBytes(type),
                             type};
  std::array<float, kMaxDim> row;
  for (int64_t i = 0; i < count; ++i) {
    kernels.widen(rows.type, rows.data + i * rows.stride, dim, row.data());
    rope.Apply(kernels, first_token + i, row.data());
    kernels.narrow(row.data(), dim, type, rotated.data + i * rotated.stride);
  }
  return rotated;
}

}  // namespace

void PrefetchAfter(const Run& run, const LayerTiles& tiles, const TokenRange& range, Side side,
                   int64_t head) {
  const int64_t next = run.index + run.size();
  if (next == range.end) return;
  const int64_t tile = range.table.Slot(range.table.Offset(next)) / kTileTokens;
  const Records records = tiles.Find(range.table.Locate(tile), head);
  const int64_t bytes = tiles.shape().RecordSize(side, records.format.of(side));
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(records.data(side) + at);
}

void WriteTokens(const LayerTiles& tiles, const TokenRange& range, Side side, HeadRows rows,
                 const StagedTiles* staged, TokenRope rope) {
  const LayerShape& shape = tiles.shape();
  const Kernels& kernels = ActiveKernels();
  alignas(64) WideTile rotated;
  alignas(64) WideTile unsealed;
  range.table.ForEachRun(range.begin, range.end, [&](const Run& run) {
    const bool sealed = range.table.IsSealed(run.tile);
    const TileId tile = range.table.Locate(run.tile);
    for (int64_t head = 0; head < shape.num_kv_heads; ++head) {
      PrefetchAfter(run, tiles, range, side, head);
      const RecordLanes stored =
          LanesOf(tiles.Find(tile, head), side, shape.dim(side), run.begin, run.end);
      // A sealed tile goes through the cache's dtype first, so that it is stored exactly as if it
      // had been open.
      RecordLanes target = stored;
      if (sealed) {
        const auto kept = staged != nullptr ? staged->Find(*range.step, run, head) : std::nullopt;
        target.data = kept ? kept->data(side) : reinterpret_cast<std::byte*>(unsealed.data());
        target.type = shape.dtype;
      }
      TokenRows source = rows.tokens(run.index - range.begin, head);
      if (rope.table != nullptr) {
        source = Rotated(kernels, source, run.size(), shape.head_dim, rope, run.index - range.begin,
                         target.type, rotated);
      }
      WriteLanes(kernels, source, target);
      if (sealed) ConvertRecord(kernels, target, stored.type, stored.data);
    }
  });
}

void ReadTokens(const LayerTiles& tiles, const TokenRange& range, Side side, HeadRows rows,
                const StagedTiles* staged) {
  const LayerShape& shape = tiles.shape();
  const PageTable& table = range.table;
  const Kernels& kernels = ActiveKernels();
  const int64_t dim = shape.dim(side);
  if (shape.latent()) side = Side::kKey;
  table.ForEachRun(range.begin, range.end, [&](const Run& run) {
    const TileId tile = table.LocateToRead(run);
    for (int64_t head = 0; head < shape.num_kv_heads; ++head) {
      PrefetchAfter(run, tiles, range, side, head);
      const auto kept = staged != nullptr ? staged->Find(*range.step, run, head) : std::nullopt;
      const Records records = kept ? *kept : tiles.Find(tile, head);
      ReadLanes(kernels, LanesOf(records, side, shape.dim(side), run.begin, run.end),
                rows.tokens(run.index - range.begin, head), dim);
    }
  });
}

}  // namespace kvffi
