// The two ends of a sequence's way to another cache. It travels in parts, each a snapshot of some
// tokens of one layer. The host carries them; nothing here knows a store.
#pragma once

#include <tvm/ffi/cast.h>
#include <tvm/ffi/function.h>

#include <deque>

#include "cache/paged_kv_cache.h"

namespace kvffi {

// A link that calls the host, never with the cache locked: a Python host needs its own lock.
class HostLink : public SequenceLink {
 public:
  // Either may be absent. `on_step` gets the cache; it and `on_unlink` are dropped on unlinking.
  void SetCallbacks(std::optional<ffi::Function> on_step, std::optional<ffi::Function> on_unlink);
  void Unlinked() noexcept override;

 protected:
  void CallOnStep(PagedKVCacheObj& cache);
  void CheckLinked(const Sequence& seq) const;

 private:
  std::mutex callbacks_mutex_;
  std::optional<ffi::Function> on_step_;
  std::optional<ffi::Function> on_unlink_;
};

// Makes the parts of tokens [start, end), as soon as a layer has appended them or else on demand.
class Outbox final : public HostLink {
 public:
  Outbox(CacheIdentity identity, int64_t start, int64_t end);

  // Waits for a part that a step has made. Nothing once it is closed and empty.
  std::optional<ffi::Tensor> Next();
  void Close();  // steps make no more parts
  // A part that has not been made yet, if there is one. The sequence must have reached the end.
  std::optional<ffi::Tensor> Rest(const PagedKVCache& cache, SeqId id);

  void Appended(const Pages& pages, const Sequence& seq, int64_t layer) noexcept override;
  void Truncated(int64_t length) noexcept override;
  void StepEnded(PagedKVCacheObj& cache) override { CallOnStep(cache); }
  void Unlinked() noexcept override;

 private:
  ffi::Tensor Advance(const Pages& pages, const Sequence& seq, int64_t layer, int64_t end);

  // Used only with the cache locked.
  const CacheIdentity identity_;
  const int64_t start_;
  const int64_t end_;
  std::vector<int64_t> made_;  // for each layer, up to which token

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<ffi::Tensor> queue_;
  int64_t queued_bytes_ = 0;
  bool closed_ = false;
};

// Writes parts into the tokens that BeginFill has reserved.
class Inbox final : public HostLink {
 public:
  void Restart(const PagedKVCache& cache, SeqId id);  // forgets what has arrived
  // A part may also replace tokens, when the sender has undone a step.
  void Add(const PagedKVCache& cache, SeqId id, SnapshotReader& reader);
  void CheckComplete(const PagedKVCache& cache, SeqId id);
  void Finish(const PagedKVCache& cache, SeqId id);

  void AwaitFill(PagedKVCacheObj& cache) override { CallOnStep(cache); }

 private:
  template <typename Visit>
  void ForEachLayer(const PagedKVCache& cache, SeqId id, bool done, const Visit& visit);

  std::vector<int64_t> filled_;  // for each layer, up to which token; with the cache locked
  std::atomic<int64_t> exact_length_ = kNoLimit;  // the least that a part has stated
};

}  // namespace kvffi
