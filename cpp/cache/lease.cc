#include "cache/lease.h"

#include "support/error.h"

namespace kvffi {

Lease::Lease(CacheState& cache, SeqId id, Purpose purpose, const SequenceListener* listener)
    : cache_(cache), id_(id), lock_(cache.Lock()), remove_(purpose == kNew) {
  if (purpose != kNew) seq_ = &Acquire(purpose, listener);
  identity_ = cache.identity_;
  ReserveFor(cache.leases_, cache.leases_.size() + 1);
  // Last of what can fail, since no destructor would remove it.
  if (purpose == kNew) seq_ = &cache.sequences_.Add(id, [&] { return cache.paging_.Start(); });
  cache.leases_.push_back(this);
  exact_length_ = seq_->exact_length;
  is_user_ = !seq_->in_step();
  if (is_user_) seq_->user = ThisThread();
  // The zeros that kInspect reads in a step are about to be overwritten, so it keeps the lock.
  if (is_user_ || purpose == kSend) UnlockIfTileAligned();
}

Lease::Lease(CacheState& cache, const TakenPrefix& prefix, int64_t begin, int64_t end)
    : cache_(cache),
      id_(0),
      lock_(cache.Lock()),
      identity_(cache.identity_),
      exact_length_(kNoLimit),
      remove_(false),
      is_user_(false) {
  CheckRange("start", begin, 0, CheckRange("end", end, 0, std::ssize(prefix.tokens)));
  ReserveFor(cache.leases_, cache.leases_.size() + 1);
  seq_ = &borrowed_.emplace();
  std::optional<Sequence> pages = cache.paging_.Borrow(prefix, begin, end);
  if (!pages) Fail(Error::kValue, "these tokens have been evicted");
  static_cast<Sequence&>(*seq_) = std::move(*pages);
  cache.leases_.push_back(this);
  reading_ = std::shared_lock(cache.borrowing_);
  UnlockIfTileAligned();
}

CachedSequence& Lease::Acquire(Purpose purpose, const SequenceListener* listener) {
  const auto is_leased = [](const CachedSequence& seq) {
    return seq.user != kNoThread && !seq.in_step();
  };
  while (purpose == kSend && is_leased(cache_.sequences_.Find(id_))) cache_.Wait(lock_);
  if (purpose == kInspect && cache_.sequences_.Find(id_).in_step()) {
    cache_.AwaitStep(lock_, kNoTicket);
  }
  CachedSequence& seq = purpose == kSend      ? cache_.sequences_.Find(id_)
                        : purpose == kInspect ? cache_.Peek(lock_, id_)
                                              : cache_.Await(lock_, id_);
  if (listener != nullptr) CheckListener(seq, listener);
  if (purpose == kFill) {
    if (!seq.has_reservation()) Fail(Error::kRuntime, id_.Name(), " is not being imported");
  } else if (purpose == kIdle || !seq.in_step() || !cache_.step_) {
    CheckIdle(id_, seq);
  } else if (purpose == kInspect) {
    cache_.step_->ZeroMissingLayers();
    inspected_step_ =
        &cache_.step_->plan().sequences[seq.growth - cache_.step_memory_.growths.data()];
  } else {  // kSend
    for (int64_t layer = 0; layer < config().num_layers; ++layer) {
      tokens_in_.push_back(cache_.TokensIn(seq, layer));
    }
    reading_ = std::shared_lock(cache_.step_memory_.readers);
  }
  return seq;
}

Lease::~Lease() {  // NOLINT(bugprone-exception-escape): releasing allocates nothing
  if (reading_) reading_.unlock();  // first, as a step may wait for it with the lock
  Relock();
  Release();
}

void Lease::Release() {
  if (borrowed_) cache_.paging_.Return(*borrowed_);
  for (size_t i = 0; !borrowed_ && i < states_.size(); ++i) {
    StatePool& pool = cache_.paging_.state_pool();
    adds_states_ ? pool.Release(states_[i]) : pool.Return(*states_[i].set);
  }
  if (growth_) cache_.paging_.Undo(*growth_);
  if (is_user_) {
    seq_->user = kNoThread;
    seq_->filled_length = kNoLimit;
  }
  if (remove_) cache_.paging_.Release(cache_.sequences_.Extract(id_).mapped());
  std::erase(cache_.leases_, this);
  cache_.released_.notify_all();
}

void Lease::Relock() {
  if (!lock_) lock_.lock();
}

void Lease::UnlockIfTileAligned() {
  if (config().HasWholeTilePages()) lock_.unlock();
}

TokenRange Lease::TokensByOffset(int64_t layer, int64_t begin, int64_t end) const {
  TokenRange range = Tokens(layer, begin, end);
  range.table.gap = 0;
  range.table.length = end;
  return range;
}

void Lease::Grow(int64_t count, const LoadedState* loaded) {
  CheckCommitted(id_, *seq_);
  if (count == 0) return;
  Relock();
  if (config().FreesPages() && (loaded == nullptr || loaded->window.size == 0)) {
    const bool window_may_change = loaded != nullptr && loaded->late_window > 0;
    Spans spans = seq_->spans;  // the sequence gets the loaded ones only in Keep
    for (const Span span : loaded != nullptr ? loaded->spans : std::span<Span>()) spans.Add(span);
    const int64_t length = window_may_change ? 0 : std::min(kMaxTokens, seq_->length + count);
    firsts_ = cache_.FirstsFor(*seq_, length, spans);
    for (int64_t layer = 0; loaded != nullptr && layer < std::ssize(loaded->firsts); ++layer) {
      int64_t& first = firsts_[config().places[layer].group];
      if (loaded->firsts[layer] > seq_->length) first = std::max(first, loaded->firsts[layer]);
    }
  }
  if (loaded != nullptr && !loaded->spans.empty()) seq_->spans.Reserve(loaded->spans.back().end);
  Growth growth = {
      .seq = seq_, .count = count, .firsts = firsts_, .continues_span = loaded != nullptr};
  if (loaded != nullptr) growth.arrival = loaded->arrival;
  cache_.paging_.Grow({&growth, 1});
  growth_ = growth;
  seq_->filled_length = growth.old_length;
  UnlockIfTileAligned();
}

// Returns whether the lease had added tokens.
bool Lease::ConfirmGrowth() {
  if (!growth_) return false;
  cache_.paging_.Confirm(*growth_);
  growth_.reset();
  return true;
}

void Lease::Keep() {
  Relock();
  if (ConfirmGrowth()) cache_.SealAndSlide(*seq_, /*own_leases=*/1);
  remove_ = false;
}

void Lease::Keep(const LoadedState& loaded) {
  Relock();
  CachedSequence& seq = *seq_;
  if (growth_ && !loaded.importance.empty()) {
    std::vector<float>& importance = seq.retrieval.importance;
    const int64_t earlier = growth_->old_length * config().ImportancePerToken();
    ReserveFor(importance, earlier + loaded.importance.size());
    importance.resize(earlier);
    importance.insert(importance.end(), loaded.importance.begin(), loaded.importance.end());
  }
  const bool weights_changed = identity_.model_id != cache_.identity_.model_id;
  seq.MarkInexact(weights_changed ? 0 : loaded.exact_length);
  // The snapshot was checked against one layer window, but the host may have told another since.
  const int64_t checked_window =
      loaded.late_window > 0 ? loaded.late_window : identity_.windows.late_size();
  if (loaded.late_window > 0 && cache_.identity_.windows.is_guess()) {
    cache_.ChangeLayerWindow(loaded.late_window, &seq);
  }
  const bool grew = ConfirmGrowth();
  AdoptStates(/*are_lasting=*/true);
  for (const Span span : loaded.spans) seq.spans.Add(span);
  if (loaded.window.size > 0) {
    // The sequence is to be as it was saved, so it does not slide.
    seq.window = loaded.window;
    seq.length -= seq.window.gap;
    cache_.paging_.Seal(seq, /*max_spares=*/kNoLimit);
    seq.sealed_length = seq.length;
  } else if (grew) {
    cache_.SealAndSlide(seq, /*own_leases=*/1);
  }
  seq.loaded_length = seq.length;

  cache_.MarkOtherWindow(seq, checked_window);
  if (loaded.tokens) {
    cache_.Publish(seq, *loaded.tokens, loaded.salt);
    // The index keeps them now. If the sequence did too, a chat saved at each turn would pile them.
    for (StateCheckpoint& checkpoint : seq.states.checkpoints) checkpoint.is_lasting = false;
  }
  remove_ = false;
}

std::vector<int64_t> Lease::BorrowStates(int64_t length, bool with_checkpoints) {
  // A borrowed prefix's set was lent with its pages. Locking could then deadlock, since a thread
  // that waits for those pages holds the lock.
  if (!borrowed_) Relock();
  if (!seq_->states.Has(length)) {
    Fail(Error::kValue, borrowed_ ? "the prefix" : id_.Name(), " has no recurrent states at a ",
         "length of ", length);
  }
  std::vector<StatesAt> sets;
  for (const StateCheckpoint& own : seq_->states.checkpoints) {
    if (with_checkpoints && own.length < length && own.exists()) sets.push_back(own);
  }
  if (length > 0) sets.push_back(seq_->states.LastUpTo(length));
  std::vector<int64_t> lengths(sets.size());
  std::ranges::transform(sets, lengths.begin(), &StatesAt::length);
  states_ = std::move(sets);
  if (borrowed_) return lengths;
  for (const StatesAt& states : states_) StatePool::Lend(*states.set);
  UnlockIfTileAligned();
  return lengths;
}

void Lease::AddStates(Ints lengths) {
  Relock();
  states_.reserve(lengths.size());
  cache_.paging_.ReserveStates(*seq_, std::ssize(lengths));
  adds_states_ = true;
  for (const int64_t length : lengths) states_.push_back(cache_.paging_.state_pool().Take(length));
  UnlockIfTileAligned();
}

void Lease::AdoptStates(bool are_lasting) {
  if (!adds_states_) return;
  for (const StatesAt& states : states_) cache_.paging_.AdoptStates(*seq_, states, are_lasting);
  states_.clear();
}

void Lease::KeepStates() {
  Relock();
  if (const int64_t length = states_.back().length; length < seq_->length) {
    cache_.CheckPagesFor(id_, *seq_, length, "cut to");
    cache_.paging_.Truncate(*seq_, length);
  }
  AdoptStates(/*are_lasting=*/false);
}

void Lease::MarkSpans(int64_t begin, int64_t end, std::span<const Span> spans) {
  Relock();
  if (!spans.empty()) seq_->spans.Reserve(spans.back().end);
  seq_->spans.Clear(begin, end);
  for (const Span span : spans) seq_->spans.Add(span);
}

void Lease::MarkFilled(int64_t layer) {
  Relock();
  seq_->missing_layers[layer] = false;
  seq_->arrival = Arrival::kRows;
}

void Lease::MarkArrival(Arrival arrival) {
  Relock();
  seq_->arrival = std::min(seq_->arrival, arrival);
}

}  // namespace kvffi
