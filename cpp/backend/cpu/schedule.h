// Cuts a batch's attention into pieces for the threads.
#pragma once

#include <vector>

#include "backend/cpu/attention.h"

namespace kvffi {

// Some tokens and KV heads of one sequence, over keys [begin, end). Its query rows are ordered by
// KV head, then token, then query head.
struct Piece {
  const QuerySpan* span;
  int64_t head;
  int64_t num_heads;
  int64_t token;  // within the span
  int64_t num_tokens;
  int64_t begin;
  int64_t end;
  int64_t num_parts = 1;  // that the keys were cut into; the parts follow each other
  int64_t partial = 0;    // the first of a part's rows among the partial results

  int64_t NumRows(const AttentionJob& job) const { return num_heads * num_tokens * job.gqa_ratio; }

  // Calls visit(row, token in the batch, query head).
  template <typename Visit>
  void ForEachRow(const AttentionJob& job, const Visit& visit) const {
    int64_t row = 0;
    for (int64_t kv_head = head; kv_head < head + num_heads; ++kv_head) {
      for (int64_t i = 0; i < num_tokens; ++i) {
        for (int64_t g = 0; g < job.gqa_ratio; ++g)
          visit(row++, span->first_token + token + i, kv_head * job.gqa_ratio + g);
      }
    }
  }
};

// Reused from call to call, so that it allocates nothing.
class Schedule {
 public:
  void Make(const AttentionJob& job, int64_t threads);

  std::vector<Piece> pieces;
  int64_t grain = 1;            // pieces to hand out at once
  std::vector<int64_t> merges;  // the first part of each piece whose keys were cut
  int64_t partial_rows = 0;

 private:
  void Cut(const AttentionJob& job, Piece piece, int64_t wanted);
  void CutKeys(const AttentionJob& job, Piece piece, int64_t wanted);

  std::vector<Piece> whole_;
};

}  // namespace kvffi
