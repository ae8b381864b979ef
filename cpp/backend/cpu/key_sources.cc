#include "backend/cpu/key_sources.h"

#include "backend/cpu/dispatch.h"
#include "support/per_thread.h"
#include "support/threads.h"

namespace kvffi {

PagedKeys::PagedKeys(const LayerTiles& tiles, int32_t group, KeyRope rope,
                     const StagedTiles* staged)
    : tiles_(tiles),
      group_(group),
      options_{RoundUp(tiles.shape().head_dim, 16), RoundUp(tiles.shape().v_dim(), 16), rope,
               tiles.shape().latent()},
      staged_(staged) {}

void PagedKeys::Push(const QuerySpan& span, int64_t head, int64_t begin, int64_t end,
                     TileStream& stream) const {
  const auto& seq = *static_cast<const SequencePlan*>(span.keys);
  const PageTable table = TableOf(seq);
  table.ForEachRun(begin, end, [&](const Run& run) {
    const bool is_staged = staged_ != nullptr && table.IsSealed(run.tile);
    const auto staged = is_staged ? staged_->Find(seq, run, head) : std::nullopt;
    const Records records = staged ? *staged : tiles_.Find(table.Locate(run.tile), head);
    const auto lane = static_cast<int>(records.part * kTileTokens);  // among the record's
    stream.Push(
        {records.k, records.v, run.index - run.begin - lane, lane + run.begin, lane + run.end},
        records.format, records.head_stride);
  });
}

void PagedKeys::Scan(const KeyRange& range, BlockSink& sink) const {
  TileStream stream(options_, range, sink);
  Push(range.span, range.head, range.begin, range.end, stream);
  stream.Finish();
}

PackedKeys::PackedKeys(std::span<const QuerySpan> spans, const UnstoredKeys& keys, KeyRope rope)
    : spans_(spans),
      options_{RoundUp(keys.k_dim, 16), RoundUp(keys.v_dim, 16), rope},
      layout_(keys.Layout(keys.k.type)),
      first_tiles_{0} {
  for (const QuerySpan& span : spans) {
    first_tiles_.push_back(first_tiles_.back() + CeilDiv(span.num_tokens, kTileTokens));
  }
  thread_local PerThread<Scratch> scratch;
  tiles_ = scratch->Get<std::byte>(first_tiles_.back() * layout_.tile_bytes);
  ParallelFor(std::ssize(spans) * keys.num_heads, [&](int64_t i) {
    const QuerySpan& span = spans[i / keys.num_heads];
    const int64_t head = i % keys.num_heads;
    for (int64_t token = 0; token < span.num_tokens; token += kTileTokens) {
      const Records records = Find(span, token / kTileTokens, head);
      const int64_t lanes = std::min(kTileTokens, span.num_tokens - token);
      WriteLanes(ActiveKernels(), keys.k.tokens(span.first_token + token, head),
                 LanesOf(records, Side::kKey, keys.k_dim, 0, lanes));
      WriteLanes(ActiveKernels(), keys.v.tokens(span.first_token + token, head),
                 LanesOf(records, Side::kValue, keys.v_dim, 0, lanes));
    }
  });
}

Records PackedKeys::Find(const QuerySpan& span, int64_t tile, int64_t head) const {
  return layout_.Find(tiles_, first_tiles_[&span - spans_.data()] + tile, head);
}

void PackedKeys::Scan(const KeyRange& range, BlockSink& sink) const {
  TileStream stream(options_, range, sink);
  const int64_t first = range.span.first_index;
  for (int64_t tile = (range.begin - first) / 16; first + tile * 16 < range.end; ++tile) {
    const int64_t index = first + tile * 16;
    const Records records = Find(range.span, tile, range.head);
    stream.Push(
        {records.k, records.v, index, static_cast<int>(std::max(range.begin, index) - index),
         static_cast<int>(std::min(kTileTokens, range.end - index))},
        records.format, records.head_stride);
  }
  stream.Finish();
}

}  // namespace kvffi
