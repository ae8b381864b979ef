// Where attention finds keys: in a sequence's pages, or in the tensors of one call.
#pragma once

#include <span>

#include "attention/tile_stream.h"
#include "cache/pages.h"

namespace kvffi {

// One layer of the cache. A span's `keys` is its Sequence.
class PagedKeys : public KeySource {
 public:
  PagedKeys(const Pages& pages, int64_t layer, KeyRope rope);
  void Scan(const KeyRange& range, BlockSink& sink) const override;

 protected:
  void Push(const Sequence& seq, int64_t head, int64_t begin, int64_t end,
            TileStream& stream) const;

  const Pages& pages_;
  const int64_t layer_;
  const StreamOptions options_;
};

// The new tokens' own keys and values, packed into tiles that last until this thread makes another.
class LooseKeys final : public KeySource {
 public:
  struct Sizes {
    int64_t num_heads;
    int64_t k_dim;
    int64_t v_dim;
  };

  LooseKeys(std::span<const QuerySpan> spans, Sizes sizes, HeadRows k, HeadRows v, KeyRope rope);
  void Scan(const KeyRange& range, BlockSink& sink) const override;

 private:
  Records Find(const QuerySpan& span, int64_t tile, int64_t head) const;

  std::span<const QuerySpan> spans_;
  const int64_t num_heads_;
  const StreamOptions options_;
  const Dtype type_;
  std::vector<int64_t> first_tiles_;
  std::byte* tiles_;
};

}  // namespace kvffi
