// Reads and writes a sequence's keys and values as rows.
#pragma once

#include "attention/rows.h"
#include "cache/pages.h"

namespace kvffi {

// Tokens [begin, end) of one layer of a sequence.
struct TokenRange {
  const Sequence& seq;
  int64_t layer;
  int64_t begin;
  int64_t end;
};

// These run on the calling thread. Row 0 is token `begin`.
//
// The tokens must have come from Pages::Grow. If that was for Filling::kWhole, a range must not
// start or end inside a full tile.
void WriteTokens(const Pages& pages, const TokenRange& range, Side side, HeadRows rows,
                 TokenRope rope = {});
void ReadTokens(const Pages& pages, const TokenRange& range, Side side, HeadRows rows);
void ZeroTokens(const Pages& pages, const TokenRange& range);

// The same over all threads, for keys and values together. An MLA cache ignores `v` in a write.
void WriteLayer(const Pages& pages, const TokenRange& range, HeadRows k, HeadRows v,
                TokenRope rope = {});
void ReadLayer(const Pages& pages, const TokenRange& range, HeadRows k, HeadRows v);

}  // namespace kvffi
