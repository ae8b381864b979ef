#include "cache/paged_kv_cache.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <chrono>
#include <set>

#include "cache/retriever.h"
#include "cache/tvm_blocks.h"
#include "kernels/dispatch.h"
#include "support/log.h"
#include "support/threads.h"

namespace kvffi {
namespace {

CacheConfig Checked(CacheConfig config) {
  config.Check();
  // A bad KVFFI_ISA or KVFFI_NUM_THREADS raises now, and not halfway through a change.
  ActiveKernels();
  NumThreads();
  return config;
}

// Tells links that they are loose. Declare it before the lock, so that it does so afterwards.
class LooseLinks {
 public:
  LooseLinks() = default;
  LooseLinks(const LooseLinks&) = delete;
  LooseLinks& operator=(const LooseLinks&) = delete;
  ~LooseLinks() {
    for (const auto& link : links_) link->Unlinked();
  }

  void TakeFrom(Sequence& seq) {
    if (seq.link) links_.push_back(std::move(seq.link));
  }

 private:
  std::vector<std::shared_ptr<SequenceLink>> links_;
};

}  // namespace

PagedKVCacheObj::PagedKVCacheObj(CacheConfig config, Rope rope, Rope local_rope)
    : config_(Checked(std::move(config))),
      rope_(std::move(rope)),
      local_rope_(std::move(local_rope)),
      pages_(config_),
      layer_use_(config_.num_layers) {
  if (!config_.retrieval) return;
  if (rope_.mode() == RopeMode::kInline) {
    Fail(Error::kValue, "retrieval summarizes keys as they are stored, so it cannot work with ",
         "inline RoPE, which a compiled model's sliding window brings too");
  }
  retriever_ = std::make_unique<Retriever>(pages_, *config_.retrieval);
  pages_.OnWrite([this](PageId page) { retriever_->Forget(page); });
}

PagedKVCacheObj::~PagedKVCacheObj() {
  for (const auto& [id, seq] : sequences_) {
    if (seq.link) seq.link->Unlinked();
  }
}

std::string PagedKVCacheObj::Name(SeqId id) {
  return id.hidden ? "a held sequence" : Concat("sequence ", id.value);
}

Sequence& PagedKVCacheObj::Find(SeqId id) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) Fail(Error::kKey, Name(id), " is not in the cache");
  return found->second;
}

void PagedKVCacheObj::CheckUnused(SeqId id) const {
  if (!sequences_.contains(id)) return;
  Fail(Error::kValue, Name(id), " is already in the cache; remove it or use another id");
}

void PagedKVCacheObj::Wait(Lock& lock) {
  if (step_.open && step_.owner.expired()) return UndoStep();  // its thread has ended
  if (released_.wait_for(lock, std::chrono::milliseconds(50)) == std::cv_status::no_timeout) return;
  lock.unlock();  // Ctrl-C ends the wait, and its handler may call this cache
  if (TVMFFIEnvCheckSignals() != 0) throw ffi::EnvErrorAlreadySet();
  lock.lock();
}

// In the child of a fork, what other threads had begun will never end, so it is undone.
void PagedKVCacheObj::ForgetOtherThreads() {
  std::construct_at(&released_);  // destroying the old one would wait for its waiters
  // Transfers are the parent's. Even letting go of a link could cancel one.
  static auto& kept = *new std::vector<std::shared_ptr<SequenceLink>>;
  for (auto& [id, seq] : sequences_) {
    if (seq.link) kept.push_back(std::move(seq.link));
  }
  if (step_.open && !OwnsStep()) UndoStep();
  for (const Growth& growth : std::exchange(unlocked_, {})) {
    if (growth.count > 0) pages_.Undo(growth);
    growth.seq->user = nullptr;
  }
  for (const SeqId id : std::exchange(loading_, {})) sequences_.erase(id);
  for (auto& [id, seq] : sequences_) {
    if (!id.hidden || seq.awaited_layers.empty()) continue;
    pages_.Release(seq);  // it was being pulled, and its holder still expects to remove it
    seq = {};
  }
}

Sequence& PagedKVCacheObj::Await(Lock& lock, SeqId id) {
  for (;; Wait(lock)) {
    Sequence& seq = Find(id);
    if (seq.user == nullptr || seq.user == ThisThread().get()) return seq;
  }
}

Sequence& PagedKVCacheObj::Peek(Lock& lock, SeqId id) {
  Sequence& seq = Find(id);
  const bool shared_step = step_.open && step_.scope == kNoScope;
  return shared_step && seq.user == step_.growths[0].seq->user ? seq : Await(lock, id);
}

bool PagedKVCacheObj::AnyInUseElsewhere(Ints ids) {
  return std::ranges::any_of(ids, [&](int64_t id) {
    const void* user = Find(id).user;
    return user != nullptr && user != ThisThread().get();
  });
}

void PagedKVCacheObj::CheckIdle(SeqId id, const Sequence& seq) {
  if (seq.user != nullptr) {
    Fail(Error::kRuntime, Name(id), " is part of the open forward step; end the step first");
  }
  if (!seq.awaited_layers.empty()) {
    Fail(Error::kRuntime, Name(id),
         " still waits for imported data; finish the import or remove it");
  }
}

void PagedKVCacheObj::CheckCommitted(SeqId id, const Sequence& seq) {
  if (!seq.tree.empty()) Fail(Error::kRuntime, Name(id), " ends in a token tree; commit it first");
}

Sequence& PagedKVCacheObj::Claim(Lock& lock, SeqId id) {
  Sequence& seq = Await(lock, id);
  CheckIdle(id, seq);
  return seq;
}

int64_t PagedKVCacheObj::AddSequence(SeqId id, std::optional<Ints> tokens, std::string_view salt) {
  const Lock lock(mutex_);
  CheckUnused(id);
  const bool reuses = tokens && !rope_.TakesLongFactors(std::ssize(*tokens));
  Sequence& seq = sequences_[id];
  if (reuses) seq = pages_.Reuse(*tokens, salt);
  prefix_hits_ += seq.length > 0 ? 1 : 0;
  reused_tokens_ += seq.length;
  return seq.length;
}

void PagedKVCacheObj::RemoveSequence(SeqId id) {
  LooseLinks loose;
  Lock lock(mutex_);
  Sequence& seq = Await(lock, id);
  if (seq.user != nullptr) CheckIdle(id, seq);
  loose.TakeFrom(seq);
  pages_.Release(seq);
  sequences_.erase(id);
}

void PagedKVCacheObj::Link(SeqId id, std::shared_ptr<SequenceLink> link) {
  LooseLinks loose;
  Lock lock(mutex_);
  Sequence& seq = Await(lock, id);
  if (seq.user != nullptr) CheckIdle(id, seq);
  loose.TakeFrom(seq);
  seq.link = std::move(link);
}

void PagedKVCacheObj::Unlink(SeqId id, const SequenceLink* link) {
  LooseLinks loose;
  const Lock lock(mutex_);
  const auto found = sequences_.find(id);
  if (found != sequences_.end() && found->second.link.get() == link) loose.TakeFrom(found->second);
}

void PagedKVCacheObj::Fork(SeqId parent, SeqId child, std::optional<int64_t> position,
                           Protocol protocol) {
  Lock lock(mutex_);
  Sequence& seq = Claim(lock, parent);
  CheckUnused(child);
  CheckCommitted(parent, seq);
  const int64_t length = CheckRange("position", position.value_or(seq.length), 0, seq.length);
  // TVM always forks by position, so a child that lies within the sinks has no window.
  sequences_[child] = pages_.Fork(seq, protocol == Protocol::kTvm ? length : position);
  if (protocol == Protocol::kTvm) tvm_blocks::NoteFork(pages_, seq, length);
}

void PagedKVCacheObj::Pop(SeqId id, int64_t count, Protocol protocol) {
  Lock lock(mutex_);
  Sequence& seq = Claim(lock, id);
  CheckRange("the number of tokens to pop", count, 0, seq.length);
  if (seq.window.dropped > 0 && seq.length - count < seq.window.sinks) {
    Fail(Error::kValue, "cannot pop ", count, " tokens: the window of ", Name(id),
         " has dropped those before its latest ", seq.length - seq.window.sinks);
  }
  const bool shortens_window = seq.window.dropped > 0 && count > seq.tree.size();
  if (protocol == Protocol::kKvffi && shortens_window &&
      !std::exchange(warned_of_rollback_, true)) {
    lock.unlock();
    Warn("popping leaves the sliding window of ", Name(id), " short: the tokens that it dropped ",
         "do not come back. Run drafts as a tree and `commit` the accepted ones instead");
    return Pop(id, count);
  }
  const bool had_tree = !seq.tree.empty();
  if (protocol == Protocol::kTvm) {
    tvm_blocks::Pop(pages_, seq, seq.length - count, ListSequences(/*with_hidden=*/false, &seq));
  } else {
    pages_.Truncate(seq, seq.length - count);
  }
  if (had_tree) Settle(seq);
}

void PagedKVCacheObj::EnableWindow(SeqId id, int64_t size, int64_t sinks, Protocol protocol) {
  Lock lock(mutex_);
  Sequence& seq = Claim(lock, id);
  CheckRange("the window's size", size, 1, kMaxTokens);
  CheckRange("sinks", sinks, 0, size - 1);
  const int64_t asked = sinks;
  if (protocol == Protocol::kTvm) sinks = tvm_blocks::SinksFor(pages_, seq, size, sinks);
  if (seq.window.size > 0) {
    if (seq.window.size == size && (seq.window.sinks == sinks || seq.window.sinks == asked)) return;
    Fail(Error::kValue, Name(id), " already has a window of ", seq.window.size, " with ",
         seq.window.sinks, " sinks");
  }
  seq.choices.clear();
  seq.window.size = size;
  seq.window.sinks = sinks;
}

int64_t PagedKVCacheObj::PublishPages(const Sequence& seq, Ints tokens, std::string_view salt) {
  const int64_t count = std::min(seq.publishable(), std::ssize(tokens));
  longest_published_ = std::max(longest_published_, count);
  pages_.Publish(seq, tokens, salt);
  return count;
}

int64_t PagedKVCacheObj::Publish(SeqId id, Ints tokens, std::string_view salt) {
  Lock lock(mutex_);
  return PublishPages(Claim(lock, id), tokens, salt);
}

bool PagedKVCacheObj::MayReuse(int64_t prompt_length) {
  const Lock lock(mutex_);
  return !rope_.TakesLongFactors(prompt_length);
}

void PagedKVCacheObj::MarkAllInexact() {
  pages_.UnpublishAll();
  for (auto& [id, seq] : sequences_) seq.MarkInexact(0);
}

CacheIdentity PagedKVCacheObj::identity() {
  const Lock lock(mutex_);
  return Identity();
}

void PagedKVCacheObj::Clear(int64_t room) {
  LooseLinks loose;
  Lock lock(mutex_);
  std::set<PageId> held;
  for (const auto& [id, seq] : sequences_) {
    if (id.hidden && room > 0) held.insert(seq.pages.begin(), seq.pages.end());
  }
  if (const int64_t most = (config_.num_pages - std::ssize(held)) * config_.page_size;
      room > most) {
    Fail(Error::kCacheFull, "this needs room for ", room, " tokens, but the cache can free only ",
         most, held.empty() ? "; raise max_tokens" : "; release the keys that hold its pages");
  }
  if (OwnsStep()) UndoStep();
  const auto in_use = [](const auto& entry) { return !entry.first.hidden && entry.second.user; };
  while (std::ranges::any_of(sequences_, in_use)) Wait(lock);
  pages_.UnpublishAll();
  for (auto& [id, seq] : sequences_) {
    if (id.hidden) continue;
    loose.TakeFrom(seq);
    pages_.Release(seq);
  }
  std::erase_if(sequences_, [](const auto& entry) { return !entry.first.hidden; });
}

SeqId PagedKVCacheObj::NewHiddenId() {
  const Lock lock(mutex_);
  SeqId id = ++last_hidden_id_;
  id.hidden = true;
  return id;
}

bool PagedKVCacheObj::Contains(SeqId id) {
  const Lock lock(mutex_);
  return sequences_.contains(id);
}

int64_t PagedKVCacheObj::Length(SeqId id) {
  Lock lock(mutex_);
  return Peek(lock, id).length;
}

CacheStats PagedKVCacheObj::Stats() {
  const Lock lock(mutex_);
  const PagePool& pool = pages_.pool();
  CacheStats stats = {config_.num_pages, pool.num_free(), pool.num_cached(), 0,
                      prefix_hits_,      reused_tokens_,  pool.num_evicted()};
  for (const auto& [id, seq] : sequences_) stats.sequences += id.hidden ? 0 : 1;
  return stats;
}

std::string PagedKVCacheObj::model_id() {
  const Lock lock(mutex_);
  return model_id_;
}

void PagedKVCacheObj::set_model_id(std::string id) {
  if (!IsUtf8(id)) Fail(Error::kValue, "model_id must be UTF-8 text, but is ", Quote(id));
  const Lock lock(mutex_);
  if (id != model_id_) MarkAllInexact();
  model_id_ = std::move(id);
}

ffi::Any PagedKVCacheObj::attachment(const std::string& name) {
  const Lock lock(mutex_);
  const auto found = attachments_.find(name);
  return found == attachments_.end() ? ffi::Any() : found->second;
}

int64_t PagedKVCacheObj::TakeNumbers(int64_t count, int64_t limit) {
  const Lock lock(mutex_);
  if (count > limit - next_number_) next_number_ = 0;
  return std::exchange(next_number_, next_number_ + count);
}

void PagedKVCacheObj::set_attachment(const std::string& name, ffi::Any value) {
  const Lock lock(mutex_);
  std::swap(attachments_[name], value);  // the old value goes after the lock has
}

}  // namespace kvffi
