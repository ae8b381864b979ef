#include "cache/state.h"

#include <tvm/ffi/error.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <chrono>

#include "cache/lease.h"
#include "cache/reusable.h"
#include "paging/tvm_blocks.h"
#include "support/error.h"

namespace kvffi {
namespace {

CacheConfig Completed(CacheConfig config) {
  config.Complete();
  return config;
}

void TellDetached(const std::shared_ptr<SequenceListener>& listener) {
  if (listener) listener->OnEvent(SequenceListener::Event::kDetached);
}

}  // namespace

CacheState::CacheState(CacheConfig own_config)
    : config(Completed(std::move(own_config))),
      backend_(config.device.device_type == kDLCUDA ? MakeCudaBackend(config)
                                                    : MakeCpuBackend(config)),
      identity_{&config, "", LayerWindows(config.largest_window)},
      paging_(config.ForPaging(identity_.windows), *backend_),
      step_memory_(config.num_layers) {
  paging_.await_borrowers = [this] { const std::lock_guard all_done(borrowing_); };
}

CacheState::~CacheState() {
  {
    const CacheLock lock = Lock();  // so that no os.fork sees a step half undone
    step_.reset();
  }
  for (const auto& [id, seq] : sequences_) TellDetached(seq.listener);
}

void CacheState::Wait(CacheLock& lock) {
  if (step_ && step_->IsAbandoned()) return step_.reset();
  if (released_.wait_for(lock, std::chrono::milliseconds(50)) == std::cv_status::no_timeout) return;
  lock.unlock();  // a signal's handler may call this cache
  if (TVMFFIEnvCheckSignals() != 0) throw tvm::ffi::EnvErrorAlreadySet();
  lock.lock();
}

CachedSequence& CacheState::Await(CacheLock& lock, SeqId id) {
  for (;; Wait(lock)) {
    CachedSequence& seq = sequences_.Find(id);
    if (seq.user == kNoThread || seq.user == ThisThread()) return seq;
  }
}

CachedSequence& CacheState::Peek(CacheLock& lock, SeqId id) {
  CachedSequence& seq = sequences_.Find(id);
  return step_ && step_->ticket() == kNoTicket && seq.in_step() ? seq : Await(lock, id);
}

CachedSequence& CacheState::Claim(CacheLock& lock, SeqId id) {
  CachedSequence& seq = Await(lock, id);
  CheckIdle(id, seq);
  return seq;
}

Step* CacheState::AwaitStep(CacheLock& lock, int64_t ticket) {
  const auto is_open = [&] { return step_ && step_->ticket() == ticket; };
  layer_ended_.wait(lock, [&] { return !layer_is_running_ || !is_open(); });
  return step_ && is_open() ? &*step_ : nullptr;
}

Step& CacheState::JoinStep(CacheLock& lock, const char* what) {
  if (step_ && step_->IsOwnedHere()) return *step_;
  Step* open = AwaitStep(lock, kNoTicket);
  if (open == nullptr) {
    Fail(Error::kRuntime, what, " needs an open forward step on this thread; begin one first");
  }
  open->OwnHere();
  return *open;
}

bool CacheState::TakesLongFactors(int64_t num_tokens) {
  return std::ranges::any_of(config.ropes, [&](const Rope& rope) {
    if (rope.rotation == nullptr) return false;
    // A probe runs the model's rotation, in the buffers that a running layer uses.
    std::unique_lock no_kernel(kernel_mutex_, std::defer_lock);
    if (rope.rotation->MustProbe(num_tokens)) no_kernel.lock();
    return rope.rotation->TakesLongFactors(num_tokens);
  });
}

int64_t CacheState::UsedPagesAsInTvm() {
  return tvm_blocks::UsedPages(paging_, sequences_.List(/*with_hidden=*/true),
                               step_ ? step_->growths() : std::span<const Growth>());
}

int64_t CacheState::TokensIn(const CachedSequence& seq, int64_t layer) const {
  if (seq.in_step() && !step_memory_.layers.appended(layer)) {
    return std::min(seq.committed(), seq.growth->old_length);
  }
  return std::min(seq.committed(), seq.filled_length);
}

void CacheState::CheckCut(SeqId id, const Sequence& seq, int64_t length, const char* verb) const {
  if (paging_.CanResumeAt(seq, length)) return;
  if (paging_.HasPagesFor(seq, length)) {
    Fail(Error::kValue, "cannot ", verb, " a length of ", length, ": ", id.Name(),
         length == seq.length ? " was given its last tokens without their recurrent states"
                              : " has no checkpoint of its recurrent states there",
         "; the last one before it is at ", paging_.LongestResumable(seq, length),
         length == seq.length ? ", so pop to that, or call write_states" : "");
  }
  CheckPagesFor(id, seq, length, verb);
}

void CacheState::CheckPagesFor(SeqId id, const Sequence& seq, int64_t length,
                               const char* verb) const {
  if (paging_.HasPagesFor(seq, length)) return;
  int64_t least = length;
  while (least <= seq.length && !paging_.HasPagesFor(seq, least)) ++least;
  Fail(Error::kValue, "cannot ", verb, " a length of ", length, ": the window layers of ",
       id.Name(), " have freed their earlier pages, so it ",
       least > seq.length
           ? std::string("can only start again from a length of 0")
           : Concat("can go back ", seq.length - least, " tokens at most, to a length of ", least));
}

std::vector<int64_t> CacheState::FirstsFor(const Sequence& seq, int64_t length,
                                           const Spans& spans) const {
  std::vector<int64_t> firsts(paging_.num_groups());
  for (int32_t group = 0; group < paging_.num_groups(); ++group) {
    const int64_t kept =
        paging_.policies()[group]->FirstKept(seq.FreeingLength(length), config.page_size, spans);
    firsts[group] = RoundUp(kept, config.record_tokens);
  }
  return firsts;
}

void CacheState::SealAndSlide(Sequence& seq, size_t own_leases) {
  // Another lease or a running layer may be reading a spare, without the lock.
  const bool is_alone = leases_.size() == own_leases && !layer_is_running_;
  const int64_t each = std::max<int64_t>(2, config.record_tokens / kTileTokens);
  paging_.SealAndSlide(seq, /*max_spares=*/is_alone ? 8 + each * sequences_.size() : kNoLimit);
}

int64_t CacheState::Publish(Sequence& seq, Ints tokens, std::string_view salt) {
  const int64_t count = FindReusable(identity_, seq, tokens).count;
  const int64_t seen = seq.committed() + seq.window.dropped;
  const TokenIds ids = seq.ids.With(tokens.first(std::min(seen, std::ssize(tokens))));
  paging_.Publish(seq, tokens.first(count), salt);
  seq.ids = ids;
  backlog_changed_.notify_all();
  longest_published_ = std::max(longest_published_, count);
  return count;
}

void CacheState::MarkAllInexact() {
  paging_.UnpublishAll();
  for (auto& [id, seq] : sequences_) seq.MarkInexact(0);
}

// In the child of a fork, what other threads had begun will never end, so it is undone.
void CacheState::ForgetOtherThreads() {
  std::construct_at(&released_);  // destroying the old ones would wait for their waiters
  std::construct_at(&step_memory_.readers);
  std::construct_at(&backlog_changed_);
  std::construct_at(&layer_ended_);
  layer_is_running_ = false;
  std::construct_at(&borrowing_);
  // Hand-offs belong to the parent, and destroying a listener could cancel one, so they leak.
  static auto& kept = *new std::vector<std::shared_ptr<SequenceListener>>;
  for (auto& [id, seq] : sequences_) {
    if (seq.listener) kept.push_back(std::move(seq.listener));
    seq.pinned_length = kNoLimit;
  }
  while (!leases_.empty()) leases_.back()->Release();
  if (step_ && !step_->IsOwnedHere()) step_.reset();
  for (auto& [id, seq] : sequences_) {
    if (!id.hidden || !seq.has_reservation()) continue;
    paging_.Release(seq);  // a hand-off was filling it; its holder will still remove it
    seq.missing_layers.clear();
  }
}

Departures::~Departures() {
  TellDetached(listener_);
  for (const auto& [id, seq] : removed_) TellDetached(seq.listener);
}

void Departures::Remove(CacheState& cache, SeqId id) {
  cache.paging_.Release(removed_.insert(cache.sequences_.Extract(id)).position->second);
}

}  // namespace kvffi
