// How far back a layer's queries see. Device code can include this.
#pragma once

#include "format/tile.h"

namespace kvffi {

// A layer that frees its old pages keeps enough of them to go back by this many tokens.
inline constexpr int64_t kMarginTokens = 256;
// It keeps whole chunks of a store, and enough for a hit to fall back to the start of a
// bidirectional span that lies up to this many tokens before the margin.
inline constexpr int64_t kStoreChunkTokens = 32;
inline constexpr int64_t kMostSpanTokens = 2048;

// At most one of the two is positive. With neither, a query sees back to the first token.
struct Reach {
  int32_t window = 0;  // it sees this many latest positions, its own included
  int32_t chunk = 0;   // it sees its own block of this many positions

  bool operator==(const Reach&) const = default;
  KVFFI_INLINE bool limited() const { return window > 0 || chunk > 0; }

  // Positions and indices fit in 32 bits, where a GPU divides much faster.
  KVFFI_INLINE int32_t FirstSeen(int64_t position) const {
    const auto own = static_cast<int32_t>(position);
    if (chunk > 0) return own - own % chunk;
    return window > 0 && own >= window ? own - window + 1 : 0;
  }
  // Where the keys of a query end, if it lies in a bidirectional span that ends at `end`.
  KVFFI_INLINE int32_t EndSeen(int64_t position, int32_t end) const {
    return chunk > 0 && end - FirstSeen(position) > chunk ? FirstSeen(position) + chunk : end;
  }

  // The tokens that a sequence of this length needs to go on, in whole tiles; and with the margin.
  int64_t FirstNeeded(int64_t length) const { return RoundDown(FirstSeen(length), kTileTokens); }
  int64_t FirstKept(int64_t length) const {
    const int64_t shortest = length > kMarginTokens ? length - kMarginTokens : 0;
    return RoundDown(FirstNeeded(RoundDown(shortest, kStoreChunkTokens)), kStoreChunkTokens);
  }
  // The least length that needs no token before `first`.
  int64_t LeastLengthFrom(int64_t first) const {
    if (first == 0) return 0;
    first = RoundUp(first, kTileTokens);
    return chunk > 0 ? RoundUp(first, chunk) : first + window - 1;
  }
};

}  // namespace kvffi
