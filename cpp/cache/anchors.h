// Page summaries, and their scores against queries.
#pragma once

#include <span>

#include "attention/driver.h"
#include "cache/pages.h"

namespace kvffi {

// An anchor summarizes the keys of one full page, in one layer and KV head. It is computed when
// first needed and forgotten when its page is written, so no operation on sequences has to know it.
class Anchors {
 public:
  Anchors(const Pages& pages, const RetrievalConfig& settings);

  void Forget(PageId page) const;

  // Writes scores[query head][i] for the first `count` pages of a sequence, which are full, against
  // the job's one token. Rows of `scores` are `stride` apart, which is a multiple of 16.
  void Score(const Sequence& seq, int64_t layer, int64_t count, const AttentionJob& job,
             float* scores, int64_t stride) const;

 private:
  std::byte* Find(PageId page, int64_t layer) const;
  void Refresh(const Sequence& seq, int64_t layer, int64_t place) const;
  void Summarize(const float* keys, std::span<const int64_t> tokens, std::byte* anchor) const;
  void PickTokens(const Sequence& seq, int64_t layer, int64_t place, int64_t head,
                  std::vector<int64_t>& tokens) const;

  const Pages& pages_;
  const CacheConfig& config_;
  const RetrievalConfig& settings_;
  const int64_t padded_dim_;
  const int64_t width_;  // entries in an anchor
  const int64_t anchor_bytes_;
  LazyBuffer anchors_;  // [layer, page, KV head, width]: scoring one layer reads straight through
  // [layer, page]: 0 if the anchors are not there. Otherwise it names the tokens that they were
  // made from, which with importance can differ between two sequences that share the page.
  LazyBuffer tags_;
};

}  // namespace kvffi
