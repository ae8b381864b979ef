// Slow work on a sequence's tokens, such as a file or a hand-off, without the cache's lock.
//
// A lease keeps the sequence as it is, and can add tokens to be filled. Its destructor lets go, and
// undoes whatever was not kept. Other threads wait for the sequence meanwhile, but not for the
// cache.
#pragma once

#include "cache/state.h"

namespace kvffi {

// What comes with loaded tokens.
struct LoadedState {
  int64_t exact_length = kNoLimit;
  std::span<const float> importance = {};  // of the added tokens, or empty
  Window window = {};                      // of a whole sequence, whose gap was added as tokens
  int64_t late_window = 0;                 // if positive, a better guess than the cache's
  std::optional<Ints> tokens = {};         // to publish, with the salt
  std::string_view salt = {};
};

class Lease {
 public:
  enum Purpose : uint8_t {
    kIdle,     // a sequence that is in no step, and has no reserved tokens
    kNew,      // makes the sequence, which goes again unless it is kept
    kFill,     // to write reserved tokens; see reservation.h
    kInspect,  // also in this thread's step, whose missing layers then read as zeros
    kSend,     // also in any thread's step, which goes on meanwhile; see tokens_in
  };

  // With a `listener`, raises unless that is still the sequence's.
  Lease(CacheState& cache, SeqId id, Purpose purpose, const SequenceListener* listener = nullptr);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  const CacheConfig& config() const { return cache_.config; }
  const Backend& backend() const { return *cache_.backend; }
  // Its marks on tokens can change meanwhile. These three give what held when the lease began.
  const CachedSequence& sequence() const { return *seq_; }
  const CacheIdentity& identity() const { return identity_; }
  int64_t exact_length() const { return exact_length_; }
  int64_t tokens_in(int64_t layer) const {  // that are appended, and in no tree
    return tokens_in_.empty() ? seq_->committed() : tokens_in_[layer];
  }

  // For the backend: tokens by index, or by offset, which also reaches those that a window dropped.
  TokenRange Tokens(int64_t layer, int64_t begin, int64_t end) const {
    TokenRange range = cache_.RangeOf(*seq_, layer, begin, end);
    range.step = inspected_step_;
    return range;
  }
  TokenRange Slots(int64_t layer, int64_t begin, int64_t end) const;

  // For kIdle and kNew: adds tokens, which must all be written before Keep, the last call.
  void Grow(int64_t count);
  void Keep(const LoadedState* loaded = nullptr);

 private:
  friend class CacheState;

  CachedSequence& Acquire(Purpose purpose, const SequenceListener* listener);
  void Relock();
  void Unlock();
  void Release();  // with the cache locked

  CacheState& cache_;
  const SeqId id_;
  CacheLock lock_;
  CacheIdentity identity_;
  std::vector<int64_t> tokens_in_;  // by layer, during a step
  const SequencePlan* inspected_step_ = nullptr;
  std::shared_lock<std::shared_mutex> reading_step_;
  CachedSequence* seq_ = nullptr;
  int64_t exact_length_;
  std::optional<Growth> growth_;  // until it is kept
  bool remove_;                   // a new sequence, until it is kept
  bool is_user_;                  // unless the sequence is in a step
};

}  // namespace kvffi
