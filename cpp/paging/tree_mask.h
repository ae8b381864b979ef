// A token tree as kernels read it.
#pragma once

#include <cstdint>

namespace kvffi {

// Keys from index `start` on form a tree. Node a is an ancestor of node b, or b itself, when
// enter[a] <= enter[b] < leave[a].
struct TreeMask {
  int64_t start;
  const int32_t* enter;
  const int32_t* leave;
  const int32_t* depth;
};

}  // namespace kvffi
