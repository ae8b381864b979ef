// Decoding sequences that start on the same pages read those pages once, for all their queries.
#pragma once

#include "backend/cpu/attention.h"
#include "paging/step_plan.h"
#include "support/memory.h"

namespace kvffi {

// Of one layer group. Only neighbours in the batch are compared, as forks usually are.
class SharedPrefixes {
 public:
  void Find(const StepPlan& plan, int32_t group);
  bool empty() const { return prefixes_.empty(); }

  // As RunAttention, for a job with a span for each sequence. A prefix's queries count as if they
  // came right after it, so the layer must have no window, chunk or ALiBi.
  void Attend(const AttentionJob& job, const KeySource& source);

 private:
  std::vector<QuerySpan> prefixes_;  // each has the tokens of several sequences as its queries
  std::vector<QuerySpan> rests_;     // each sequence's keys after its prefix
  Scratch results_;
};

}  // namespace kvffi
