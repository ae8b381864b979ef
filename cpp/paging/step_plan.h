// The plan of one forward step, as plain data: made once, then run by each layer.
#pragma once

#include "paging/paging.h"

namespace kvffi {

// One sequence's part of a step.
struct SequencePlan {
  int64_t first_token;  // in the batch
  int64_t num_tokens;
  int64_t first_index;                // of its first new token
  std::span<const PageTable> tables;  // by group
  std::optional<TreeMask> tree;
  bool has_window;
  // The new tokens with an index in [whole_begin, whole_end) fill tiles by themselves, which a
  // quantized group may seal as they are appended (see Growth). The step numbers such tiles through
  // the batch.
  int64_t whole_begin;
  int64_t whole_end;
  int64_t first_whole_tile;
  RetrievalState* retrieval;

  int64_t length() const { return first_index + num_tokens; }
  int64_t WholeTileOf(int64_t index) const {  // or -1
    if (index < whole_begin || index >= whole_end) return -1;
    return first_whole_tile + (index - whole_begin) / kTileTokens;
  }
};

// Its vectors are reused from step to step, so that decoding allocates nothing.
struct StepPlan {
  std::vector<SequencePlan> sequences;
  std::vector<PageTable> tables;   // [sequence, group]
  std::vector<int32_t> positions;  // for each new token
  // For each new token, the index at which its bidirectional span ends, or the next index if it is
  // in none. Empty if the step has no span.
  std::vector<int32_t> span_ends;
  int64_t longest = 0;  // sequence
  int64_t num_whole_tiles = 0;

  int64_t num_tokens() const { return std::ssize(positions); }

  // After Paging::Grow. With `count_dropped`, positions go on rising as a window slides; otherwise
  // they are indices.
  void Make(const Paging& paging, std::span<const Growth> growths, bool count_dropped);
};

}  // namespace kvffi
