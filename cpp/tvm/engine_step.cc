#include "tvm/engine_step.h"

#include "tvm/embeddings.h"

namespace kvffi {

EngineStep::EngineStep(PagedKVCache cache) : cache_(std::move(cache)) {
  CacheState& state = cache_->state();
  CacheLock lock = state.Lock();
  Step* step = state.AwaitStep(lock, kNoTicket);
  if (step == nullptr) return;
  for (int64_t layer = 0; layer < state.config.num_layers; ++layer) {
    if (step->layers().appended(layer)) return;
  }
  std::vector<Member> members;
  for (size_t i = 0; i < step->size(); ++i) {
    const Sequence& seq = step->sequence(i);
    if (seq.spans.AnyIn(0, seq.length)) return;  // its tokens are not causal
    can_reopen_ &= seq.tree.empty();
    const SequencePlan& plan = step->plan().sequences[i];
    members.push_back({step->ids()[i], plan.first_index, plan.num_tokens, plan.first_token});
  }
  step->OwnHere();
  members_ = std::move(members);
}

void EngineStep::Identify(std::span<const int64_t> ids) {
  CacheState& state = cache_->state();
  const CacheLock lock = state.Lock();
  for (Member& member : members_) {
    CachedSequence& seq = state.Find(member.id);
    if (seq.traced.size() != member.old_length || seq.window.dropped > 0) continue;
    const auto own = ids.subspan(member.first_row, member.count);
    member.new_ids.assign(own.begin(), std::ranges::find(own, RecentEmbeddings::kUnknown));
    const int64_t length = member.old_length + member.count;
    // Where a window slides, a token's keys depend on how the prompt was cut into steps. Longrope
    // picks its factors by the number of rows. A hand-off follows the sequence's pages.
    member.may_skip = can_reopen_ && seq.exact_length == kNoLimit && seq.listener == nullptr &&
                      (seq.window.size == 0 || length <= seq.window.size) &&
                      !state.TakesLongFactors(std::ssize(ids));
    ReserveFor(seq.traced.ids, length);
  }
}

void EngineStep::Close() {
  was_closed_ = true;
  cache_->AbortForward();
}

void EngineStep::Skip(size_t member, int64_t rows, const ffi::Function& find) {
  Member& own = members_[member];
  CacheState& state = cache_->state();
  CacheLock lock = state.Lock();
  TracedIds traced = state.Find(own.id).traced;
  lock.unlock();
  traced.ids.reserve(own.old_length + own.count);
  traced.ids.insert(traced.ids.end(), own.new_ids.begin(), own.new_ids.begin() + rows - 1);
  traced.ids.push_back(0);  // a search leaves the last token over, whatever it is

  // The search also finds the tokens that the sequence has already, which are no hit.
  const CacheStats before = cache_->Stats();
  const auto prefix = find(ffi::Shape(traced.ids)).cast<HeldSequence>();
  const CacheStats after = cache_->Stats();
  cache_->AddToReuseStats(before.prefix_hits - after.prefix_hits,
                          before.reused_tokens - after.reused_tokens);

  const SeqId prefix_id = IdOf(cache_, prefix);
  const int64_t length =
      CheckRange("the stored prefix's length", cache_->Length(prefix_id), 0, traced.size() - 1);
  lock.lock();
  Sequence& longer = state.Find(prefix_id);
  if (length <= own.old_length) {  // but pages may have matched beyond the last checkpoint
    const int64_t shared = longer.checkpoints.shared;
    if (shared > own.old_length) state.Find(own.id).checkpoints.shared = shared;
    return lock.unlock();  // before the prefix goes
  }
  state.ShareRollbacks(state.Find(own.id), longer);
  traced.CutTo(length);
  longer.traced = std::move(traced);
  longer.window = state.Find(own.id).window;
  lock.unlock();
  own.original = prefix;
  Exchange(own);
  own.skipped = own.reused = length - own.old_length;
}

void EngineStep::RunToCheckpoints(size_t member, int64_t rows,
                                  const std::function<void(int64_t, int64_t)>& run) {
  Member& own = members_[member];
  while (const auto place = cache_->NextCheckpoint(own.id, own.old_length + own.count)) {
    const int64_t end = *place - own.old_length;
    const int64_t count = end - own.skipped;
    if (end >= rows) return;
    if (!own.original) own.original = MakeRef<HeldSequenceObj>(cache_, own.id, std::nullopt);
    try {
      cache_->BeginForward({&own.id, 1}, {&count, 1}, std::nullopt);
    } catch (const ffi::Error& error) {
      if (error.kind() != "CacheFullError") throw;
      return;  // Reopen will find the same
    }
    run(own.first_row + own.skipped, count);
    cache_->EndForward();
    LearnIds(own, end);
    own.skipped = end;
  }
}

void EngineStep::Reopen() {
  try {
    Begin();
  } catch (const ffi::Error& error) {
    if (error.kind() != "CacheFullError") throw;
    Restore();  // the originals took the pages that were missing
  }
}

void EngineStep::Restore() {
  if (!was_closed_) return;
  Close();
  for (Member& member : members_) {
    Exchange(member);
    member.original.reset();
    member.skipped = member.reused = 0;
  }
  Begin();
}

void EngineStep::Finish() {
  for (const Member& member : members_) {
    if (member.reused > 0) cache_->AddToReuseStats(1, member.reused);
    LearnIds(member, std::ssize(member.new_ids));
  }
}

// Tells the member's sequence the ids of its rows from the skipped ones up to `end`.
void EngineStep::LearnIds(const Member& member, int64_t end) {
  const CacheLock lock = cache_->state().Lock();
  std::vector<int64_t>& ids = cache_->state().Find(member.id).traced.ids;
  ids.insert(ids.end(), member.new_ids.begin() + member.skipped, member.new_ids.begin() + end);
}

void EngineStep::Begin() {
  std::vector<int64_t> ids;
  std::vector<int64_t> counts;
  for (const Member& member : members_) {
    ids.push_back(member.id);
    counts.push_back(member.count - member.skipped);
  }
  cache_->BeginForward(ids, counts, std::nullopt);
}

// Swaps the contents of the member's sequence and its `original`, if it has one.
void EngineStep::Exchange(const Member& member) {
  if (!member.original) return;
  const SeqId other = (*member.original)->id();
  CacheState& state = cache_->state();
  CacheLock lock = state.Lock();
  Sequence& own = state.Claim(lock, member.id);
  std::swap<Sequence>(own, state.Find(other));
}

}  // namespace kvffi
