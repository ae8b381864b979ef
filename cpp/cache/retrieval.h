// What retrieval notes about a sequence, as tensors.
#pragma once

#include "cache/state.h"
#include "support/tensor.h"

namespace kvffi {

// Float32 [layer, token, query head] of the first `length` tokens, or of all. Undefined if they
// have no importance.
ffi::Tensor ImportanceOf(CacheState& cache, SeqId id, int64_t length = kNoLimit);

// Such a tensor, of any float type, as RetrievalState::importance.
std::vector<float> ParseImportance(const CacheConfig& config, const TensorArg& importance,
                                   int64_t length);

}  // namespace kvffi
