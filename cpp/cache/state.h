// Everything behind a cache's lock, and how threads wait for each other there.
//
// A sequence has at most one *user*: the thread whose step or lease has it. Other threads that name
// the sequence wait, while the lock stays free for calls on other sequences. It is also free while
// a layer's kernels run.
#pragma once

#include <condition_variable>
#include <mutex>
#include <shared_mutex>

#include "backend/backend.h"
#include "cache/identity.h"
#include "cache/step.h"
#include "support/fork.h"

namespace kvffi {

class Lease;

using CacheLock = std::unique_lock<std::mutex>;

// What the sender of a hand-off says of its tokens.
struct SentState {
  int64_t exact_length = kNoLimit;     // as in Sequence
  std::vector<float> importance = {};  // of the whole sequence, or empty
  // Empty, or where each layer starts. Only a window layer may skip any tokens.
  std::vector<int64_t> firsts = {};
  Ints ids = {};  // from token 0 on, as far as it knows them
};

class CacheState {
 public:
  explicit CacheState(CacheConfig own_config);
  CacheState(const CacheState&) = delete;
  CacheState& operator=(const CacheState&) = delete;
  ~CacheState();

  const CacheConfig config;
  const char* kernels() const { return backend_->kernels(); }

  // reservation.cc: tokens that come from elsewhere over several calls, each under a lease for
  // kFill. Until they are finished, the sequence can only be filled or removed.
  //
  // With `whole_record`, a quantized record that the sequence has begun is reserved from its start.
  void ReserveTokens(SeqId id, int64_t count, bool whole_record = false);
  // Raises unless every layer is marked as filled. A hand-off keeps that count itself, and gives
  // its `listener` instead. Raises ValueError if the earlier tokens are not the sender's.
  void FinishReservation(SeqId id, const SequenceListener* listener = nullptr, SentState sent = {});

  // All calls below need this lock.
  CacheLock Lock() { return CacheLock(mutex_); }

  const Paging& paging() const { return paging_; }
  const StateStore* states() const { return states_.get(); }  // null without recurrent states
  const SequenceTable& sequences() const { return sequences_; }
  CachedSequence& Find(SeqId id) { return sequences_.Find(id); }  // raises KeyError
  CachedSequence* TryFind(SeqId id) { return sequences_.TryFind(id); }
  SeqId NewHiddenId() { return sequences_.NewHiddenId(); }

  // Unlocks the cache until a step or a lease ends, or for 50 ms. Ctrl-C makes it raise.
  void Wait(CacheLock& lock);
  // Waits until no other thread uses the sequence.
  CachedSequence& Await(CacheLock& lock, SeqId id);
  // As Await, for a call that only looks. It does not wait for a step that any thread may run.
  CachedSequence& Peek(CacheLock& lock, SeqId id);
  // As Await, for a call that changes the sequence: it must also pass CheckIdle.
  CachedSequence& Claim(CacheLock& lock, SeqId id);
  // The open step if it has this ticket, once no thread is running one of its layers. Else null.
  Step* AwaitStep(CacheLock& lock, int64_t ticket);
  // The open step, which this thread then owns. Raises, naming `what`, if it may not run one.
  Step& JoinStep(CacheLock& lock, const char* what);

  // As Rotation::TakesLongFactors, in any layer.
  bool TakesLongFactors(int64_t num_tokens);
  // As tvm_blocks::UsedPages.
  int64_t UsedPagesAsInTvm();
  // How many of a sequence's tokens a layer has been given so far, not counting a tree.
  int64_t TokensIn(const CachedSequence& seq, int64_t layer) const;
  // Raises ValueError, saying that one cannot `verb` that length, if it needs freed pages or has
  // no checkpoint there. CheckPagesFor looks at the pages alone.
  void CheckCut(SeqId id, const Sequence& seq, int64_t length, const char* verb) const;
  void CheckPagesFor(SeqId id, const Sequence& seq, int64_t length, const char* verb) const;
  // For Growth::firsts: what each group must be given of a sequence that grows to `length`.
  std::vector<int64_t> FirstsFor(const Sequence& seq, int64_t length, const Spans& spans) const;

  // Returns how many of `tokens` may be reused, whether they fill a page or not.
  int64_t Publish(Sequence& seq, Ints tokens, std::string_view salt);
  Backlog& AddBacklog() { return paging_.AddBacklog(); }
  void RemoveBacklog(const Backlog& backlog) { paging_.RemoveBacklog(backlog); }
  std::condition_variable& backlog_changed() { return backlog_changed_; }

  void ShareRollbacks(const Sequence& from, Sequence& to) { paging_.ShareRollbacks(from, to); }

  // late_window.cc. Marks the tokens that the new size makes wrong, in all sequences but `fitting`,
  // which has that size already. Returns whether any of them were computed here, and not loaded.
  bool ChangeLayerWindow(int64_t size, const Sequence* fitting = nullptr);
  // Raises if the sequence has such wrong tokens: SnapshotError if they were loaded.
  void CheckUsable(SeqId id, const Sequence& seq) const;

 private:
  // Only these change pages, or which sequences there are.
  friend class Departures;
  friend class LayerCall;
  friend class Lease;
  friend class PagedKVCacheObj;
  friend class Step;
  friend class StepCall;

  // As ChangeLayerWindow, for one sequence that was computed under a window of `before`.
  bool MarkOtherWindow(Sequence& seq, int64_t before) const;
  void SealAndSlide(Sequence& seq, size_t own_leases = 0);
  void MarkAllInexact();
  void ForgetOtherThreads();

  const std::unique_ptr<Backend> backend_;
  std::unique_ptr<StateStore> states_;  // set once
  CacheIdentity identity_;
  Paging paging_;
  SequenceTable sequences_;
  StepMemory step_memory_;
  std::optional<Step> step_;
  bool layer_is_running_ = false;  // without the lock
  std::vector<Lease*> leases_;
  int64_t longest_published_ = 0;

  std::mutex mutex_;
  // Held by a running layer, which changes the backend's scratch. Take it after `mutex_`, or alone.
  std::mutex kernel_mutex_;
  std::shared_mutex borrowing_;       // shared by the leases that are reading borrowed pages
  std::condition_variable released_;  // a step or a lease has ended
  std::condition_variable layer_ended_;
  std::condition_variable backlog_changed_;
  ForkGuard fork_guard_{mutex_, [this] { ForgetOtherThreads(); }};
  ForkGuard kernel_fork_guard_{kernel_mutex_};
};

// Keeps removed sequences and replaced listeners, and tells the listeners when it is destroyed.
// Declare it before the lock, so that this happens afterwards. It allocates nothing.
class Departures {
 public:
  Departures() = default;
  Departures(const Departures&) = delete;
  Departures& operator=(const Departures&) = delete;
  ~Departures();

  void Remove(CacheState& cache, SeqId id);  // and releases its pages
  void Detach(CachedSequence& seq) {         // once at most
    listener_ = std::move(seq.listener);
    seq.pinned_length = kNoLimit;
  }

 private:
  SequenceTable::Map removed_;
  std::shared_ptr<SequenceListener> listener_;
};

}  // namespace kvffi
