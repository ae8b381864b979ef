#include "cache/key_sources.h"

#include "kernels/dispatch.h"
#include "support/threads.h"

namespace kvffi {

PagedKeys::PagedKeys(const Pages& pages, int64_t layer, KeyRope rope)
    : pages_(pages),
      layer_(layer),
      options_{RoundUp(pages.config().head_dim, 16), RoundUp(pages.config().v_dim(), 16), rope,
               pages.config().latent()} {}

void PagedKeys::Push(const Sequence& seq, int64_t head, int64_t begin, int64_t end,
                     TileStream& stream) const {
  ForEachRun(seq, pages_.config().page_size, begin, end, [&](const Run& run) {
    const Records records = pages_.store().Find(run.tile, layer_, head);
    stream.Push({records.k, records.v, run.index - run.begin, run.begin, run.end}, records.format,
                records.head_stride);
  });
}

void PagedKeys::Scan(const KeyRange& range, BlockSink& sink) const {
  TileStream stream(options_, range, sink);
  Push(*static_cast<const Sequence*>(range.span.keys), range.head, range.begin, range.end, stream);
  stream.Finish();
}

LooseKeys::LooseKeys(std::span<const QuerySpan> spans, Sizes sizes, HeadRows k, HeadRows v,
                     KeyRope rope)
    : spans_(spans),
      num_heads_(sizes.num_heads),
      options_{RoundUp(sizes.k_dim, 16), RoundUp(sizes.v_dim, 16), rope},
      type_(k.type),
      first_tiles_{0} {
  for (const QuerySpan& span : spans) {
    first_tiles_.push_back(first_tiles_.back() + CeilDiv(span.num_tokens, kTileTokens));
  }
  thread_local Scratch scratch;
  tiles_ = scratch.Get<std::byte>(first_tiles_.back() * num_heads_ *
                                  RecordBytes(type_, Side::kKey, options_.k_dim + options_.v_dim));
  ParallelFor(std::ssize(spans) * num_heads_, [&](int64_t i) {
    const QuerySpan& span = spans[i / num_heads_];
    const int64_t head = i % num_heads_;
    for (int64_t token = 0; token < span.num_tokens; token += kTileTokens) {
      const Records records = Find(span, token / kTileTokens, head);
      const int64_t lanes = std::min(kTileTokens, span.num_tokens - token);
      WriteLanes(ActiveKernels(), k.tokens(span.first_token + token, head),
                 records.lanes(Side::kKey, sizes.k_dim, 0, lanes));
      WriteLanes(ActiveKernels(), v.tokens(span.first_token + token, head),
                 records.lanes(Side::kValue, sizes.v_dim, 0, lanes));
    }
  });
}

Records LooseKeys::Find(const QuerySpan& span, int64_t tile, int64_t head) const {
  const int64_t key_bytes = RecordBytes(type_, Side::kKey, options_.k_dim);
  const int64_t pair_bytes = key_bytes + RecordBytes(type_, Side::kValue, options_.v_dim);
  std::byte* k =
      tiles_ + ((first_tiles_[&span - spans_.data()] + tile) * num_heads_ + head) * pair_bytes;
  return {k, k + key_bytes, {type_, type_}, pair_bytes};
}

void LooseKeys::Scan(const KeyRange& range, BlockSink& sink) const {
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
