// The plan of one forward step: made once, then run by each layer.
#pragma once

#include <memory>
#include <vector>

#include "attention/driver.h"
#include "cache/pages.h"

namespace kvffi {

// Lives as long as the thread that calls it, and so tells threads apart.
const std::shared_ptr<const void>& ThisThread();

inline constexpr int64_t kNoScope = 0;

// Its vectors are reused from step to step, so that decoding allocates nothing.
struct Step {
  bool open = false;
  uint64_t serial = 0;
  int64_t scope = kNoScope;
  std::weak_ptr<const void> owner;  // the thread that began it, or last ran one of its layers

  // For each sequence.
  std::vector<Growth> growths;
  std::vector<TreeMask> trees;
  std::vector<QuerySpan> spans;

  std::vector<int32_t> positions;  // for each new token
  int64_t longest = 0;             // sequence

  int64_t num_tokens() const { return std::ssize(positions); }

  // After the sequences and their trees have grown. With `count_dropped`, positions go on rising
  // as a window slides; otherwise they are indices.
  void Plan(bool count_dropped);

  // Points the spans at a layer: at its window, and at the keys to read.
  enum class Keys : uint8_t { kAll, kEarlier, kNew };
  void Aim(int64_t window, Keys keys);
};

}  // namespace kvffi
