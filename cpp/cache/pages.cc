#include "cache/pages.h"

#include <tuple>

#include "support/error.h"

namespace kvffi {
namespace {

int64_t ImportanceStride(const CacheConfig& config) {
  return config.num_layers * config.num_qo_heads;
}

int64_t ImportanceUpTo(const CacheConfig& config, const Sequence& seq, int64_t index) {
  return std::min(std::ssize(seq.importance), index * ImportanceStride(config));
}

}  // namespace

Pages::Pages(const CacheConfig& config)
    : config_(config),
      store_(config),
      pool_(config.num_pages, config.constant_prefix_hash, [this](PageId page) {
        const int64_t tiles = config_.page_size / kTileTokens;
        for (int64_t i = 0; i < tiles; ++i) store_.Forget(page * tiles + i);
      }) {}

int64_t Pages::PagesOf(const Sequence& seq, int64_t extra) const {
  return CeilDiv(seq.end_offset() + extra, config_.page_size);
}

PageId Pages::PartialPage(const Sequence& seq) const {
  return seq.end_offset() % config_.page_size == 0 ? kNoPage : seq.pages.back();
}

// Marks the growths that must copy their last page first, and counts them.
int64_t Pages::PlanCopies(std::span<Growth> growths, bool spare_published) {
  sharers_.clear();
  for (Growth& growth : growths) {
    const PageId page = PartialPage(*growth.seq);
    const bool shared = page != kNoPage && (pool_.holders(page) > 1 || pool_.published(page));
    growth.shared_page = shared ? page : kNoPage;
    if (shared) sharers_.push_back(&growth);
  }
  std::ranges::sort(sharers_, {}, [&](const Growth* growth) {
    return std::tuple(growth->shared_page, growth->seq->end_offset() % config_.page_size, growth);
  });
  // If all of a page's holders are here, the one with the most tokens in it can keep it: it writes
  // only beyond what the others would need for an undo.
  int64_t copies = std::ssize(sharers_);
  for (size_t begin = 0, end = 0; begin < sharers_.size(); begin = end) {
    const PageId page = sharers_[begin]->shared_page;
    while (end < sharers_.size() && sharers_[end]->shared_page == page) ++end;
    if (static_cast<int64_t>(end - begin) < pool_.holders(page)) continue;
    if (spare_published && pool_.published(page)) continue;
    sharers_[end - 1]->shared_page = kNoPage;
    --copies;
  }
  return copies;
}

void Pages::Grow(std::span<Growth> growths, Filling filling) {
  int64_t fresh = 0;
  for (const Growth& growth : growths) {
    const Sequence& seq = *growth.seq;
    if (growth.count > kMaxTokens - seq.length - seq.window.dropped) {
      Fail(Error::kCacheFull, "a sequence cannot grow past ", kMaxTokens, " tokens");
    }
    fresh += PagesOf(seq, growth.count) - PagesOf(seq, 0);
  }
  int64_t needed = fresh + PlanCopies(growths, /*spare_published=*/true);
  if (needed > pool_.num_available()) needed = fresh + PlanCopies(growths, false);
  if (needed > pool_.num_available()) {
    Fail(Error::kCacheFull, "the cache is full: this needs ", needed, " more pages of ",
         config_.page_size, " tokens, but ", pool_.num_available(), " of ", config_.num_pages,
         " are available; remove a sequence, add fewer tokens or raise max_tokens");
  }
  // Copies first, while the pages that their last holders keep are still as they were.
  for (Growth& growth : growths) {
    if (growth.shared_page == kNoPage) continue;
    growth.seq->pages.back() =
        CopyPage(growth.shared_page, growth.seq->end_offset() % config_.page_size);
  }
  for (Growth& growth : growths) Extend(growth, filling);
}

void Pages::Extend(Growth& growth, Filling filling) {
  Sequence& seq = *growth.seq;
  if (const PageId page = PartialPage(seq); page != kNoPage) {
    if (pool_.published(page)) pool_.Unpublish(page);
    pool_.set_ends_block(page, false);
    on_write_(page);
  }
  for (int64_t i = PagesOf(seq, 0); i < PagesOf(seq, growth.count); ++i) {
    seq.pages.push_back(pool_.Take());
    on_write_(seq.pages.back());
  }
  growth.old_length = seq.length;
  seq.length += growth.count;
  seq.popped = false;
  if (!config_.quantized()) return;
  ForEachRun(seq, config_.page_size, growth.old_length, seq.length, [&](const Run& run) {
    if (filling == Filling::kWhole && run.size() == kTileTokens) return store_.MarkSealed(run.tile);
    store_.Open(run.tile, /*keep=*/run.begin > 0, run.tile);
  });
}

PageId Pages::CopyPage(PageId source, int64_t tokens) {
  const PageId target = pool_.Take();
  const int64_t size = config_.page_size;
  on_write_(target);
  if (size % kTileTokens != 0) {
    for (int64_t i = 0; i < tokens; ++i) store_.CopyToken(source * size + i, target * size + i);
    return target;
  }
  for (int64_t i = 0; i < tokens; i += kTileTokens) {
    const int64_t from = (source * size + i) / kTileTokens;
    const int64_t to = (target * size + i) / kTileTokens;
    const bool unfinished = config_.quantized() && tokens - i < kTileTokens;
    unfinished ? store_.Open(to, /*keep=*/true, from) : store_.CopyTile(from, to);
  }
  return target;
}

void Pages::Undo(const Growth& growth) {
  Truncate(*growth.seq, growth.old_length);
  if (growth.shared_page == kNoPage) return;
  pool_.Release(std::exchange(growth.seq->pages.back(), growth.shared_page));
}

void Pages::Confirm(const Growth& growth) {
  if (growth.shared_page != kNoPage) pool_.Release(growth.shared_page);
}

void Pages::Settle(Sequence& seq, int64_t num_sequences) {
  if (!seq.tree.empty()) return;
  if (config_.quantized()) {
    tiles_.clear();
    const int64_t first = seq.Offset(seq.unsettled_from) / kTileTokens * kTileTokens;
    for (int64_t at = first; at + kTileTokens <= seq.end_offset(); at += kTileTokens) {
      const int64_t tile = seq.Slot(at, config_.page_size) / kTileTokens;
      if (store_.is_open(tile)) tiles_.push_back(tile);
    }
    store_.Seal(tiles_, 8 + 2 * num_sequences);
  }
  Slide(seq);
  seq.unsettled_from = seq.length;
}

void Pages::Slide(Sequence& seq) {
  Window& window = seq.window;
  if (window.size == 0 || seq.length <= window.size) return;
  const int64_t count = seq.length - window.size;
  seq.importance.erase(seq.importance.begin() + ImportanceUpTo(config_, seq, window.sinks),
                       seq.importance.begin() + ImportanceUpTo(config_, seq, window.sinks + count));
  if (seq.exact_length != kNoLimit && seq.exact_length > window.sinks) {
    seq.exact_length = std::max(window.sinks, seq.exact_length - count);
  }
  seq.length = window.size;
  window.dropped += count;
  window.gap += count;
  const int64_t begin = CeilDiv(window.sinks, config_.page_size);
  const int64_t end = (window.sinks + window.gap) / config_.page_size;
  if (begin >= end) return;
  for (int64_t i = end - 1; i >= begin; --i) pool_.Release(seq.pages[i]);
  seq.pages.erase(seq.pages.begin() + begin, seq.pages.begin() + end);
  window.gap -= (end - begin) * config_.page_size;
}

void Pages::ReleaseFrom(Sequence& seq, int64_t first_page) {
  for (; std::ssize(seq.pages) > first_page; seq.pages.pop_back()) pool_.Release(seq.pages.back());
}

void Pages::Truncate(Sequence& seq, int64_t length) {
  seq.tree.Shrink(std::max<int64_t>(0, length - seq.committed()));
  seq.length = length;
  seq.ForgetMarksPastEnd();
  if (seq.link) seq.link->Truncated(length);
  seq.unsettled_from = std::min(seq.unsettled_from, length);
  seq.importance.resize(ImportanceUpTo(config_, seq, length));
  for (PageChoice& choice : seq.choices) {
    if (choice.length > length) choice.length = 0;
    if (choice.read_length > length) choice.read_length = 0;
  }
  ReleaseFrom(seq, PagesOf(seq, 0));
}

void Pages::Release(Sequence& seq) { ReleaseFrom(seq, 0); }

Sequence Pages::Fork(const Sequence& parent, std::optional<int64_t> position) {
  Sequence child;
  child.length = child.unsettled_from = position.value_or(parent.length);
  if (!position || *position > parent.window.sinks) child.window = parent.window;
  child.exact_length = parent.exact_length;
  child.loaded_length = parent.loaded_length;
  child.usable_length = parent.usable_length;
  child.ForgetMarksPastEnd();
  child.importance.assign(
      parent.importance.begin(),
      parent.importance.begin() + ImportanceUpTo(config_, parent, child.length));
  child.pages.assign(parent.pages.begin(), parent.pages.begin() + PagesOf(child, 0));
  for (const PageId page : child.pages) pool_.Hold(page);
  return child;
}

void Pages::Commit(Sequence& seq, int64_t leaf) {
  const int64_t start = seq.committed();
  const std::vector<int64_t> path = seq.tree.Path(leaf);
  const auto slot = [&](int64_t node) {
    return seq.Slot(seq.Offset(start + node), config_.page_size);
  };
  for (int64_t depth = 0; depth < std::ssize(path); ++depth) {
    if (path[depth] != depth) store_.CopyToken(slot(path[depth]), slot(depth));
  }
  if (seq.exact_length != kNoLimit && seq.exact_length > start) {  // the mark moves with its nodes
    seq.exact_length =
        start + (std::ranges::lower_bound(path, seq.exact_length - start) - path.begin());
  }
  seq.tree.Shrink(0);
  Truncate(seq, start + std::ssize(path));
}

Sequence Pages::Reuse(std::span<const int64_t> tokens, std::string_view salt) {
  const int64_t size = config_.page_size;
  Sequence seq;
  for (PageId page = kNoPage; seq.length + size < std::ssize(tokens); seq.length += size) {
    page = pool_.Find({page, salt, tokens.subspan(seq.length, size)});
    if (page == kNoPage) break;
    seq.pages.push_back(page);
  }
  for (const PageId page : seq.pages) pool_.Hold(page);
  seq.unsettled_from = seq.length;
  return seq;
}

void Pages::Publish(const Sequence& seq, std::span<const int64_t> tokens, std::string_view salt) {
  const int64_t size = config_.page_size;
  // Holding the chain keeps it from eviction meanwhile, and letting go marks it as just used.
  Sequence chain;
  for (int64_t i = 0; i < std::min(seq.publishable(), std::ssize(tokens)) / size; ++i) {
    const PrefixKey key = {i == 0 ? kNoPage : chain.pages.back(), salt,
                           tokens.subspan(i * size, size)};
    const PageId found = pool_.Find(key);
    PageId page = found != kNoPage ? found : seq.pages[i];
    if (found == kNoPage && pool_.published(page)) {  // under another salt, or an evicted parent
      if (pool_.num_available() == 0) break;
      page = CopyPage(page, size);
    } else {
      pool_.Hold(page);
    }
    chain.pages.push_back(page);
    if (found == kNoPage) pool_.Publish(key, page);
  }
  Release(chain);
}

}  // namespace kvffi
