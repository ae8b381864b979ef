// Tokens that come from elsewhere over several calls, each under a lease for kFill. Until the
// reservation is finished, the sequence can only be filled or removed.
#pragma once

#include "cache/state.h"

namespace kvffi {

// With `whole_tile`, a quantized tile that the sequence has begun is reserved from its start.
void ReserveTokens(CacheState& cache, SeqId id, int64_t count, bool whole_tile = false);

// Raises unless every layer is marked as filled. A hand-off keeps that count itself, and gives its
// `listener` instead. `importance` is the whole sequence's, or empty. `firsts` is empty, or has for
// each layer the first token that was sent, which only a window layer may have skipped to.
void FinishReservation(CacheState& cache, SeqId id, const SequenceListener* listener = nullptr,
                       int64_t exact_length = kNoLimit, std::vector<float> importance = {},
                       Ints firsts = {});

}  // namespace kvffi
