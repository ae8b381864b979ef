// TVM's rules for sharing pages, applied to kvffi's sequences.
//
// TVM keeps a sequence as a chain of *blocks*, which a fork cuts at the page boundary before its
// position. Only the last block slides, so the earlier ones act as a window's sinks, and a partly
// filled page is never shared. Hosts schedule by the page counts that follow from this, so calls
// that come through TVM's protocol keep the same tokens, and report the same counts.
#pragma once

#include <span>

#include "paging/paging.h"

namespace kvffi::tvm_blocks {

using Sequences = std::span<const Sequence* const>;

// After Paging::Fork of `parent` at `position`.
void NoteFork(Paging& paging, Sequence& parent, int64_t position);

// Pops to `length`. `others` are the other sequences that the host knows.
void Pop(Paging& paging, Sequence& seq, int64_t length, Sequences others);

// The sinks of a window for which the host asks `sinks`.
int64_t SinksFor(const Paging& paging, const Sequence& seq, int64_t size, int64_t sinks);

// What TVM would report for a sequence. It slides a window when a step begins, not when it ends.
int64_t Length(const Sequence& seq);

// The pages that TVM would have in use. `step` has the growths of the open step, if there is one.
int64_t UsedPages(const Paging& paging, Sequences all, std::span<const Growth> step);

}  // namespace kvffi::tvm_blocks
