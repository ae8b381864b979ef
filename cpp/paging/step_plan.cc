#include "paging/step_plan.h"

namespace kvffi {

void StepPlan::Make(const Paging& paging, std::span<const Growth> growths, bool count_dropped) {
  sequences.clear();
  tables.clear();
  tables.reserve(growths.size() * paging.num_groups());  // spans point into it
  positions.clear();
  span_ends.clear();
  longest = num_whole_tiles = 0;
  const bool has_spans = std::ranges::any_of(growths, [](const Growth& growth) {
    return growth.seq->spans.AnyIn(growth.old_length, growth.seq->length);
  });
  for (const Growth& growth : growths) {
    Sequence& seq = *growth.seq;
    for (int32_t group = 0; group < paging.num_groups(); ++group) {
      tables.push_back(paging.TableOf(seq, group));
    }
    const int64_t start = seq.committed();
    const int64_t gap = seq.window.gap;
    const int64_t whole_begin = RoundUp(growth.old_length + gap, kTileTokens) - gap;
    const int64_t whole_tiles = std::max<int64_t>(0, start - whole_begin) / kTileTokens;
    sequences.push_back(
        {.first_token = num_tokens(),
         .num_tokens = growth.count,
         .first_index = growth.old_length,
         .tables = std::span(tables).last(paging.num_groups()),
         .tree = seq.tree.empty() ? std::nullopt : std::optional(seq.tree.Mask(start)),
         .has_window = seq.window.size > 0,
         .whole_begin = whole_begin,
         .whole_end = whole_begin + whole_tiles * kTileTokens,
         .first_whole_tile = num_whole_tiles,
         .retrieval = &seq.retrieval});
    for (int64_t index = growth.old_length; index < seq.length; ++index) {
      const int64_t position = index < start ? index : start + seq.tree.depth(index - start);
      positions.push_back(
          static_cast<int32_t>(position + (count_dropped ? seq.window.dropped : 0)));
    }
    for (int64_t index = growth.old_length, end = 0; has_spans && index < seq.length; ++index) {
      while (end <= index || seq.spans.IsInside(end)) end = std::max(end, index) + 1;
      span_ends.push_back(static_cast<int32_t>(end));
    }
    longest = std::max(longest, seq.length);
    num_whole_tiles += whole_tiles;
  }
}

}  // namespace kvffi
