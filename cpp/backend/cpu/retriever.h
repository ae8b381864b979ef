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
  // `keys_of` gives a layer's keys.
  void KeepStep(const std::function<PagedKeys(int64_t)>& keys_of);
  void DropStep() noexcept;

 private:
  // Queries whose attention is to be added to the importance. Their weights are computed when the
  // step is kept, since to remember them would take as much memory as the importance itself. Keys
  // that are no longer staged by then are weighed as they were quantized.
  struct Weighing {
    int64_t layer;
    const SequencePlan* seq;
    QuerySpan span;
    AttentionJob job;
    std::vector<int32_t> read;  // as in PageChoice, or empty if all pages were read
    std::vector<std::byte> queries;
    std::vector<float> log_sums;
  };

  int64_t NumUnits(int64_t layer) const { return settings_.NumUnits(config_.shape(layer)); }
  const PageChoice* Reusable(const LayerKeys& keys) const;
  void Pick(const LayerKeys& keys, const AttentionJob& job, PageChoice& choice) const;
  void ListPages(const LayerKeys& keys, PageChoice& choice) const;
  void AttendSparsely(const LayerKeys& keys, AttentionJob job);
  AttentionJob ForSecondPass(AttentionJob job);
  bool Accumulates(int64_t layer) const;
  void Accumulate(const LayerKeys& keys, const AttentionJob& job, std::span<const int32_t> read);
  void Weigh(Weighing& weighing, const PagedKeys& source) const;
  void ForgetWeighings() noexcept;

  const CacheConfig& config_;
  const RetrievalConfig& settings_;
  const int64_t first_pages_;
  const int64_t latest_pages_;
  const int64_t num_picks_;
  std::vector<Anchors> anchors_;        // by layer group
  std::vector<QuerySpan> dense_spans_;  // scratch
  Scratch log_sums_;
  Scratch queries_;
  std::vector<Weighing> weighings_;  // the first num_weighings_ are this step's
  size_t num_weighings_ = 0;
  // What this step's choices replaced. Entries are reused, so that they allocate nothing.
  std::vector<std::pair<PageChoice*, PageChoice>> replaced_;
  size_t num_replaced_ = 0;
};

}  // namespace kvffi
