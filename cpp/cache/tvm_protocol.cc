// PagedKVCache: the calls to which TVM's protocol gives a meaning of its own.
#include "cache/paged_kv_cache.h"
#include "cache/tvm_blocks.h"
#include "support/log.h"

namespace kvffi {

std::span<const Sequence* const> PagedKVCacheObj::ListSequences(bool with_hidden,
                                                                const Sequence* but) {
  listed_.clear();
  for (const auto& [id, seq] : sequences_) {
    if ((with_hidden || !id.hidden) && &seq != but) listed_.push_back(&seq);
  }
  return listed_;
}

int64_t PagedKVCacheObj::TvmAvailablePages() {
  const Lock lock(mutex_);
  const int64_t used = tvm_blocks::UsedPages(pages_, ListSequences(/*with_hidden=*/true),
                                             step_.open ? step_.growths : std::span<Growth>());
  return std::max<int64_t>(0, config_.num_pages - config_.hidden_pages - used);
}

int64_t PagedKVCacheObj::TvmTotalLength() {
  const Lock lock(mutex_);
  int64_t total = 0;
  for (const auto& [id, seq] : sequences_) total += id.hidden ? 0 : tvm_blocks::Length(seq);
  return total;
}

int64_t PagedKVCacheObj::WindowOf(int64_t layer) const {
  return config_.window(layer) > 0 && late_window_ > 0 ? late_window_ : config_.window(layer);
}

void PagedKVCacheObj::AwaitLayerWindow(int64_t assumed) {
  const Lock lock(mutex_);
  late_window_ = assumed;
}

bool PagedKVCacheObj::ChangeLayerWindow(int64_t size, const Sequence* fitting) {
  if (size == late_window_) return false;
  // Up to here, a token sees all before it under either size.
  const int64_t sound = std::min(size, late_window_);
  late_window_ = size;
  if (longest_published_ > sound) pages_.UnpublishAll();
  bool computed_wrongly = false;
  for (auto& [id, seq] : sequences_) {
    if (&seq == fitting || seq.length + seq.window.dropped <= sound) continue;
    seq.MarkInexact(seq.window.dropped > 0 ? std::min(sound, seq.window.sinks) : sound);
    if (seq.loaded_length > sound) seq.usable_length = std::min(seq.usable_length, sound);
    computed_wrongly |= seq.loaded_length <= sound;
  }
  return computed_wrongly;
}

void PagedKVCacheObj::CheckUsable(SeqId id, const Sequence& seq) const {
  if (seq.length <= seq.usable_length) return;
  Fail(Error::kSnapshot, Name(id), " was loaded with keys that were computed under another layer ",
       "window than the model's ", late_window_, ", so those after token ", seq.usable_length,
       " are wrong; compute them again");
}

void PagedKVCacheObj::TellLayerWindow(SeqId id, int64_t size) {
  Lock lock(mutex_);
  const Sequence& seq = Peek(lock, id);
  const int64_t before = late_window_ > 0 ? late_window_ : std::ranges::max(config_.layer_windows);
  const bool decides = late_window_ > 0 && !std::exchange(told_window_, true);
  const bool computed_wrongly = decides && ChangeLayerWindow(size);
  CheckUsable(id, seq);
  const bool ignored =
      !decides && before > 0 && size != before && !std::exchange(warned_of_window_, true);
  lock.unlock();
  if (computed_wrongly) {
    Warn("the model's layer window is ", size, ", but tokens past it were computed before the ",
         "host said so, with ", before, "; use kvffi.install(layer_window=", size, ")");
  }
  if (ignored) {
    Warn("the host asked for a window of ", size, ", but this cache's layers keep theirs of ",
         before);
  }
}

}  // namespace kvffi
