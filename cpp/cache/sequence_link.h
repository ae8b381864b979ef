// What a transfer to or from another cache hears of a sequence.
#pragma once

#include <cstdint>

namespace kvffi {

class PagedKVCacheObj;
class Pages;
struct Sequence;

// A sequence has at most one link, and its forks have none.
class SequenceLink {
 public:
  virtual ~SequenceLink() = default;

  // The cache is locked during these two.
  virtual void Appended(const Pages& /*pages*/, const Sequence& /*seq*/,
                        int64_t /*layer*/) noexcept {}
  virtual void Truncated(int64_t /*length*/) noexcept {}

  // It is not locked during these, so they may wait and call it.
  virtual void AwaitFill(PagedKVCacheObj& /*cache*/) {}  // a step wants the unfilled sequence
  virtual void StepEnded(PagedKVCacheObj& /*cache*/) {}
  virtual void Unlinked() noexcept {}  // also when the sequence or the cache goes
};

}  // namespace kvffi
