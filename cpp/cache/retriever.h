// Sparse attention: a token that decodes reads only the pages that matter most to it.
#pragma once

#include "cache/anchors.h"
#include "cache/key_sources.h"

namespace kvffi {

class Retriever {
 public:
  Retriever(const Pages& pages, const RetrievalConfig& settings);

  void Forget(PageId page) const { anchors_.Forget(page); }

  // In place of RunAttention over all that the layer holds. `growths` matches job.spans.
  void Attend(int64_t layer, AttentionJob job, std::span<const Growth> growths);

  // A step's choices, and the importance that it gave out, count only if the step is kept.
  void EndStep(bool keep);

  // How many make a choice of their own.
  int64_t NumUnits() const;

 private:
  struct Gain {
    Sequence* seq;
    int64_t at;
    float weight;
  };

  bool IsSparse(int64_t layer, const QuerySpan& span, const Sequence& seq) const;
  const PageChoice* Reusable(int64_t layer, const Sequence& seq) const;
  void Pick(int64_t layer, const AttentionJob& job, const Sequence& seq, PageChoice& choice) const;
  void ListPages(const Sequence& seq, PageChoice& choice) const;
  void AttendSparsely(int64_t layer, AttentionJob job, Sequence& seq);
  void Measure(int64_t layer, const AttentionJob& job, PageChoice& choice) const;
  AttentionJob ForSecondPass(AttentionJob job);
  bool Accumulates(int64_t layer) const;
  void Accumulate(int64_t layer, AttentionJob job, const KeySource& keys, Sequence& seq);

  const Pages& pages_;
  const CacheConfig& config_;
  const RetrievalConfig& settings_;
  const int64_t first_pages_;
  const int64_t latest_pages_;
  const int64_t num_picks_;
  const Anchors anchors_;
  std::vector<QuerySpan> dense_spans_;  // scratch
  std::vector<float> weights_;          // scratch
  Scratch log_sums_;
  Scratch queries_;
  std::vector<Gain> gains_;
  // What this step's choices replaced. Entries are reused, so that they allocate nothing.
  std::vector<std::pair<PageChoice*, PageChoice>> replaced_;
  size_t num_replaced_ = 0;
};

}  // namespace kvffi
