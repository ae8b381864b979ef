// A sequence's keys and values as tensors of [layer, token, KV head, channel], as they are stored.
#pragma once

#include "cache/lease.h"
#include "support/tensor.h"

namespace kvffi {

// Checks a range of the leased sequence's tokens, and returns its end.
int64_t CheckTokenRange(const Lease& lease, int64_t begin, std::optional<int64_t> end);

// The range has been checked. An MLA cache's values are a copy of part of its keys.
void ReadContents(const Lease& lease, int64_t begin, int64_t end, Side side,
                  const TensorArg& target);

}  // namespace kvffi
