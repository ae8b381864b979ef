// PagedKVCache: beginning, ending and undoing a step, and committing trees.
#include <cstring>

#include "cache/paged_kv_cache.h"
#include "cache/retriever.h"

namespace kvffi {
namespace {

void CheckDistinct(Ints ids, std::vector<int64_t>& sorted) {
  sorted.assign(ids.begin(), ids.end());
  std::ranges::sort(sorted);
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end()) {
    Fail(Error::kValue, "sequence ", *twice, " is named twice in one batch");
  }
}

void CheckSameSize(Ints ids, const char* name, Ints values) {
  if (ids.size() == values.size()) return;
  Fail(Error::kValue, "there are ", ids.size(), " sequence ids, but ", values.size(), " ", name);
}

}  // namespace

void PagedKVCacheObj::CheckBatch(Ints ids, Ints lengths, std::optional<Ints> tree) {
  CheckDistinct(ids, sorted_ids_);
  int64_t total = 0;
  for (const int64_t length : lengths) total += CheckRange("a length", length, 1, kMaxTokens);
  if (tree && std::ssize(*tree) != total) {
    Fail(Error::kValue, "tree must have a parent for each of the ", total, " new tokens, but has ",
         tree->size());
  }
  for (size_t i = 0, first = 0; i < ids.size(); first += lengths[i++]) {
    const Sequence& seq = Find(ids[i]);
    CheckIdle(ids[i], seq);
    CheckUsable(ids[i], seq);
    tree ? seq.tree.CheckGrowth(tree->subspan(first, lengths[i])) : CheckCommitted(ids[i], seq);
  }
}

void PagedKVCacheObj::AwaitFills(Lock& lock, Ints ids) {
  for (const int64_t id : ids) {
    const Sequence& seq = Find(id);
    if (!seq.link || seq.awaited_layers.empty()) continue;
    std::shared_ptr<SequenceLink> link = seq.link;
    lock.unlock();
    std::exchange(link, nullptr)->AwaitFill(*this);
    lock.lock();
  }
}

void PagedKVCacheObj::BeginForward(Ints ids, Ints lengths, std::optional<Ints> tree,
                                   int64_t scope) {
  CheckSameSize(ids, "lengths", lengths);
  if (ids.empty()) Fail(Error::kValue, "a step needs at least one sequence");
  Lock lock(mutex_);
  if (OwnsStep() && scope != kNoScope && step_.scope != kNoScope) {
    Fail(Error::kRuntime, "this thread already has a forward step open on the cache; end it first");
  }
  if (OwnsStep()) UndoStep();  // TVM's protocol has no other way to abandon a step
  AwaitFills(lock, ids);
  while (step_.open || AnyInUseElsewhere(ids)) Wait(lock);
  CheckBatch(ids, lengths, tree);
  step_.growths.clear();
  for (size_t i = 0; i < ids.size(); ++i) step_.growths.push_back({&Find(ids[i]), lengths[i]});
  pages_.Grow(step_.growths, Filling::kByToken);
  for (size_t i = 0, first = 0; i < ids.size(); first += lengths[i++]) {
    Sequence& seq = *step_.growths[i].seq;
    seq.user = ThisThread().get();
    if (tree) seq.tree.Grow(tree->subspan(first, lengths[i]));
  }
  step_.open = true;
  ++step_.serial;
  step_.scope = scope;
  step_.owner = ThisThread();
  layer_use_.BeginStep();
  // Keys that were rotated before they were stored keep their positions when a window slides.
  step_.Plan(/*count_dropped=*/rope_.mode() == RopeMode::kNormal);
}

void PagedKVCacheObj::JoinStep(const char* what) {
  if (OwnsStep()) return;
  if (!step_.open || step_.scope != kNoScope) {
    Fail(Error::kRuntime, what, " needs an open forward step on this thread; begin one first");
  }
  step_.owner = ThisThread();
  for (const Growth& growth : step_.growths) growth.seq->user = ThisThread().get();
}

void PagedKVCacheObj::MarkStepInexact() {
  for (const Growth& growth : step_.growths) growth.seq->MarkInexact(growth.old_length);
}

void PagedKVCacheObj::ZeroUnrunLayers(const Growth& growth) {
  for (int64_t layer = 0; layer < config_.num_layers; ++layer) {
    if (layer_use_.appended(layer)) continue;
    ZeroTokens(pages_, {*growth.seq, layer, growth.old_length, growth.seq->length});
  }
}

bool PagedKVCacheObj::EndForward(int64_t scope) {
  std::vector<std::shared_ptr<SequenceLink>> links;
  Lock lock(mutex_);
  if (!step_.open || step_.scope != scope) return false;
  if (retriever_) retriever_->EndStep(/*keep=*/true);
  const LayerUse::Verdict verdict = layer_use_.EndStep();
  if (!verdict.step_is_whole) MarkStepInexact();
  if (!verdict.earlier_steps_were_whole) MarkAllInexact();
  for (const Growth& growth : step_.growths) {
    ZeroUnrunLayers(growth);
    pages_.Confirm(growth);
    Settle(*growth.seq);
    if (growth.seq->link) links.push_back(growth.seq->link);
  }
  CloseStep();
  lock.unlock();
  // The step stands whatever becomes of the transfers, and one that fails stops no other.
  std::exception_ptr failure;
  for (const auto& link : links) {
    try {
      link->StepEnded(*this);
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
  return true;
}

void PagedKVCacheObj::AbortForward(int64_t scope) {
  const Lock lock(mutex_);
  if (!step_.open || step_.scope != scope) return;
  if (scope != kNoScope || OwnsStep() || step_.owner.expired()) UndoStep();
}

void PagedKVCacheObj::UndoStep() {
  if (retriever_) retriever_->EndStep(/*keep=*/false);
  for (auto it = step_.growths.rbegin(); it != step_.growths.rend(); ++it) pages_.Undo(*it);
  CloseStep();
}

void PagedKVCacheObj::CloseStep() {
  for (const Growth& growth : step_.growths) growth.seq->user = nullptr;
  step_.open = false;
  released_.notify_all();
}

void PagedKVCacheObj::Commit(Ints ids, Ints leaves) {
  CheckSameSize(ids, "leaves", leaves);
  Lock lock(mutex_);
  while (AnyInUseElsewhere(ids)) Wait(lock);
  CheckDistinct(ids, sorted_ids_);
  for (size_t i = 0; i < ids.size(); ++i) {
    const Sequence& seq = Claim(lock, ids[i]);
    if (seq.tree.empty() && leaves[i] >= 0) {
      Fail(Error::kRuntime, Name(ids[i]), " has no token tree to commit");
    }
    CheckRange("a leaf", leaves[i], -1, seq.tree.size() - 1);
  }
  for (size_t i = 0; i < ids.size(); ++i) {
    Sequence& seq = Find(ids[i]);
    if (seq.tree.empty()) continue;
    pages_.Commit(seq, leaves[i]);
    Settle(seq);
  }
}

ffi::Tensor PagedKVCacheObj::QueryPositions() {
  const Lock lock(mutex_);
  JoinStep("asking for query positions");
  ffi::Tensor positions = EmptyTensor({step_.num_tokens()}, kInt32);
  std::ranges::copy(step_.positions, static_cast<int32_t*>(positions.data_ptr()));
  return positions;
}

}  // namespace kvffi
