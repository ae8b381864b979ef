#include "cache/step.h"

namespace kvffi {

const std::shared_ptr<const void>& ThisThread() {
  thread_local const std::shared_ptr<const void> token = std::make_shared<char>();
  return token;
}

void Step::Plan(bool count_dropped) {
  trees.resize(growths.size());
  spans.clear();
  positions.clear();
  longest = 0;
  for (size_t i = 0; i < growths.size(); ++i) {
    Sequence& seq = *growths[i].seq;
    const int64_t start = seq.committed();
    if (!seq.tree.empty()) trees[i] = seq.tree.Mask(start);
    spans.push_back({.first_token = num_tokens(),
                     .num_tokens = growths[i].count,
                     .first_index = growths[i].old_length,
                     .num_keys = seq.length,
                     .tree = seq.tree.empty() ? nullptr : &trees[i],
                     .keys = &seq});
    for (int64_t index = growths[i].old_length; index < seq.length; ++index) {
      const int64_t position = index < start ? index : start + seq.tree.depth(index - start);
      positions.push_back(
          static_cast<int32_t>(position + (count_dropped ? seq.window.dropped : 0)));
    }
    longest = std::max(longest, seq.length);
  }
}

void Step::Aim(int64_t window, Keys keys) {
  for (QuerySpan& span : spans) {
    span.window = window;
    span.first_key = keys == Keys::kNew ? span.first_index : 0;
    span.num_keys = span.first_index + (keys == Keys::kEarlier ? 0 : span.num_tokens);
  }
}

}  // namespace kvffi
