// Sparse attention: a token that decodes reads only the pages that matter most to it.
#pragma once

#include "backend/cpu/anchors.h"

namespace kvffi {

class Retriever {
 public:
  Retriever(const CacheConfig& config, const RetrievalConfig& settings);

  void Apply(const PageEdit& edit) const;

  // In place of RunAttention over all that the layer holds.
  void Attend(int64_t layer, AttentionJob job, const PagedKeys& source);

  // A step's choices, and the importance that it gave out, count only if the step is kept.
  void KeepStep();
  void DropStep() noexcept;

 private:
  struct Gain {
    const SequencePlan* seq;
    int64_t at;  // in its importance
    float weight;
  };

  int64_t NumUnits(int64_t layer) const { return settings_.NumUnits(config_.shape(layer)); }
  const PageChoice* Reusable(const LayerKeys& keys) const;
  void Pick(const LayerKeys& keys, const AttentionJob& job, PageChoice& choice) const;
  void ListPages(const LayerKeys& keys, PageChoice& choice) const;
  void AttendSparsely(const LayerKeys& keys, AttentionJob job);
  AttentionJob ForSecondPass(AttentionJob job);
  bool Accumulates(int64_t layer) const;
  void Accumulate(const LayerKeys& keys, AttentionJob job, const KeySource& read);

  const CacheConfig& config_;
  const RetrievalConfig& settings_;
  const int64_t first_pages_;
  const int64_t latest_pages_;
  const int64_t num_picks_;
  std::vector<Anchors> anchors_;        // by layer group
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
