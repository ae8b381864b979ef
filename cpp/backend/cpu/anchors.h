// Page summaries, and their scores against queries.
#pragma once

#include <span>

#include "backend/cpu/key_sources.h"

namespace kvffi {

// One sequence's keys in one layer.
struct LayerKeys {
  int64_t layer;
  const PagedKeys& source;
  const SequencePlan& seq;

  const PageTable& table() const { return source.TableOf(seq); }
  int64_t num_pages() const { return std::ssize(table().pages); }
};

// An anchor summarizes the keys of one full page, in one layer and KV head. It is computed when
// first needed and forgotten when its page is written, so no operation on sequences has to know it.
class Anchors {
 public:
  Anchors(const CacheConfig& config, const RetrievalConfig& settings, const LayerGroup& group);

  void Forget(PageId page) const;
  void Discard(PageId begin, PageId end) const;

  // Writes scores[query head][i] for the first `count` pages of a sequence, which are full, against
  // the job's one token. Rows of `scores` are `stride` apart, which is a multiple of 16.
  void Score(const LayerKeys& keys, int64_t count, const AttentionJob& job, float* scores,
             int64_t stride) const;

 private:
  int64_t IndexOf(const LayerKeys& keys, int64_t place) const;
  std::byte* Find(int64_t index) const;
  void Refresh(const LayerKeys& keys, int64_t place) const;
  void Summarize(const float* keys, std::span<const int64_t> tokens, std::byte* anchor) const;
  void PickTokens(const LayerKeys& keys, int64_t place, int64_t head,
                  std::vector<int64_t>& tokens) const;

  const CacheConfig& config_;
  const RetrievalConfig& settings_;
  const LayerGroup& group_;
  const LayerShape& shape_;
  const int64_t padded_dim_;
  const int64_t width_;  // entries in an anchor
  const int64_t anchor_bytes_;
  LazyBuffer anchors_;  // [layer, page, KV head, width]: scoring one layer reads straight through
  // [layer, page]: 0 if the anchors are not there. Otherwise it names the tokens that they were
  // made from, which with importance can differ between two sequences that share the page.
  LazyArray<uint64_t> tags_;
};

}  // namespace kvffi
