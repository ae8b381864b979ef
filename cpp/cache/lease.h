// Slow work on a sequence's tokens, such as a file or a hand-off, without the cache's lock.
//
// While a lease lasts, other threads wait for its sequence but not for the cache. It can add tokens
// to be filled, and its destructor undoes them unless Keep was called. Two cases hold the lock all
// the same: pages that are not made of whole tiles, and kInspect within a step.
#pragma once

#include "cache/state.h"

namespace kvffi {

// What a snapshot says about the tokens that it adds.
struct LoadedState {
  int64_t exact_length = kNoLimit;         // as in Sequence
  std::span<const float> importance = {};  // of the added tokens, or empty
  // The saved sequence's sliding window. The added tokens then include the slots of its gap.
  Window window = {};
  int64_t late_window = 0;  // if positive, the layer window to assume; see paging/layer_windows.h
  std::optional<Ints> tokens = {};  // to publish, with the salt
  std::string_view salt = {};
  std::span<const Span> spans = {};
  Ints firsts = {};  // by layer: the first token that it has; empty if all have all
  Arrival arrival = Arrival::kRows;
};

class Lease {
 public:
  // Which state the sequence may be in. Any other raises.
  enum Purpose : uint8_t {
    kIdle,     // in no step, and with no reserved tokens
    kNew,      // not there yet: the lease adds it, and removes it again unless Keep is called
    kFill,     // with reserved tokens, to be written; see CacheState::ReserveTokens
    kInspect,  // idle, or in this thread's step, whose missing layers then read as zeros
    kSend,     // idle, or in any thread's step, which goes on appending layers meanwhile
  };

  // With a `listener`, raises if the sequence has another, as it would after its id was reused.
  Lease(CacheState& cache, SeqId id, Purpose purpose, const SequenceListener* listener = nullptr);
  // To read tokens [begin, end) of a prefix that no sequence need hold. Raises ValueError if they
  // have been evicted. Whoever needs their pages waits for this lease, so keep it short.
  Lease(CacheState& cache, const TakenPrefix& prefix, int64_t begin, int64_t end);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

  const CacheConfig& config() const { return cache_.config; }
  const Backend& backend() const { return *cache_.backend_; }
  const CachedSequence& sequence() const { return *seq_; }

  // Other threads can change the cache's identity and a sequence's marks at any time, so these
  // return what held when the lease began.
  const CacheIdentity& identity() const { return identity_; }
  int64_t exact_length() const { return exact_length_; }
  int64_t tokens_in(int64_t layer) const {  // as CacheState::TokensIn
    return tokens_in_.empty() ? seq_->committed() : tokens_in_[layer];
  }

  // For the backend: tokens by index, or by offset, which also reaches those that a window dropped.
  TokenRange Tokens(int64_t layer, int64_t begin, int64_t end) const {
    const PageTable table = cache_.paging_.TableOf(*seq_, config().places[layer].group);
    return {table, layer, begin, end, inspected_step_};
  }
  TokenRange TokensByOffset(int64_t layer, int64_t begin, int64_t end) const;

  int64_t first_held(int64_t layer) const {
    return seq_->groups[config().places[layer].group].first;
  }
  // Where a snapshot of tokens [begin, end) starts in this layer, which may have freed some.
  int64_t FirstToSave(int64_t layer, int64_t begin, int64_t end) const {
    return LastPart(SequenceHoldings(*seq_), config().places[layer].group, begin, end,
                    config().record_tokens)
        .begin;
  }
  // Where the layer starts if it is given its tokens only from `first` on, or nothing unless it
  // frees earlier ones. A float cache may have begun it inside one of this cache's records.
  std::optional<int64_t> StartAfterSkip(int64_t layer, int64_t first) const {
    const LayerGroup& group = config().groups[config().places[layer].group];
    if (!group.frees_pages() || !seq_->may_free()) return std::nullopt;
    return RoundUp(first, config().record_tokens);
  }
  // Of the tokens that are being added: the first that the layer is to be given.
  int64_t first_wanted(int64_t layer) const {
    return std::max(first_held(layer), firsts_.empty() ? 0 : firsts_[config().places[layer].group]);
  }

  // For kIdle and kNew: Grow adds tokens, once. Write those that are wanted, and then call a Keep,
  // last. With `loaded`, they are a snapshot's.
  void Grow(int64_t count, const LoadedState* loaded = nullptr);
  void Keep();
  void Keep(const LoadedState& loaded);

  // Recurrent states, outside a step. Call BorrowStates or AddStates, once: the sets then last as
  // long as the lease does.
  //
  // To read: the set at `length`, after those of the earlier checkpoints if they are wanted.
  // Returns their lengths, or raises ValueError if there is none at `length`.
  std::vector<int64_t> BorrowStates(int64_t length, bool with_checkpoints = false);
  // To write: new sets at these lengths, which the sequence gets from a Keep or from KeepStates.
  void AddStates(Ints lengths);
  std::byte* FindState(size_t set, int64_t index) const {
    return state_store().Find(states_[set], index);
  }
  const StateStore& state_store() const { return *cache_.states_; }
  // Called last. Cuts the sequence to the last set's length, or raises if that needs freed pages.
  void KeepStates();

  // For kFill: the tokens before `first` are not wanted.
  void SkipTo(int64_t first) { firsts_.assign(config().groups.size(), first); }
  // For kFill, once the tokens have been written.
  void MarkFilled(int64_t layer);
  void MarkArrival(Arrival arrival);
  void MarkSpans(int64_t begin, int64_t end, std::span<const Span> spans);

 private:
  friend class CacheState;

  CachedSequence& Acquire(Purpose purpose, const SequenceListener* listener);
  void Relock();
  void UnlockIfTileAligned();
  bool ConfirmGrowth();
  void AdoptStates(bool are_lasting);
  void Release();  // with the cache locked

  CacheState& cache_;
  const SeqId id_;
  CacheLock lock_;
  CacheIdentity identity_;
  std::vector<int64_t> tokens_in_;  // by layer, during a step
  const SequencePlan* inspected_step_ = nullptr;
  std::shared_lock<std::shared_mutex> reading_;  // a step's tokens, or borrowed pages
  std::optional<CachedSequence> borrowed_;
  CachedSequence* seq_ = nullptr;
  int64_t exact_length_;
  std::optional<Growth> growth_;  // until it is kept
  std::vector<int64_t> firsts_;   // by group: the first token that is wanted
  std::vector<StatesAt> states_;  // borrowed, or else held until they are kept
  bool adds_states_ = false;
  bool remove_;   // a new sequence, until it is kept
  bool is_user_;  // whether this lease set seq_->user; in a step, the step has
};

}  // namespace kvffi
