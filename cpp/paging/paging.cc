// Paging: forking, growing, sealing, sliding and cutting sequences, and committing their trees.
// sequence.h explains a sequence's lengths, and page_edits.h what each edit means.
#include "paging/paging.h"

#include <tuple>

#include "support/error.h"

namespace kvffi {
namespace {

std::vector<int64_t> PoolSizes(const PagingConfig& config) {
  std::vector<int64_t> sizes;
  sizes.reserve(config.groups.size());
  for (const PagingConfig::Group& group : config.groups) sizes.push_back(group.num_pages);
  return sizes;
}

}  // namespace

Paging::Paging(const PagingConfig& config, PageStore& store)
    : page_size_(config.page_size),
      importance_per_token_(config.importance_per_token),
      store_(store),
      edits_(store),
      index_(config.page_size, PoolSizes(config), config.constant_prefix_hash) {
  for (const auto& [num_pages, quantized, policy] : config.groups) {
    const int64_t num_tiles = num_pages * page_size_ / kTileTokens;
    groups_.push_back({PagePool(num_pages),
                       {num_groups(), quantized ? num_tiles : 0, policy->record_tokens(), edits_}});
    policies_.push_back(policy);
    num_full_groups_ += policy->frees_pages() ? 0 : 1;
  }
}

PageTable Paging::TableOf(const Sequence& seq, int32_t group) const {
  const PageList& list = seq.groups[group];
  const TileStates& tiles = groups_[group].tiles;
  PageTable table = {list.pages,     page_size_,   seq.length, seq.window.sinks,
                     seq.window.gap, tiles.data(), list.first, tiles.record_tokens(),
                     list.tail};
  if (list.tail.exists()) table.tail.tile = table.Slot(list.tail.offset) / kTileTokens;
  return table;
}

PageId Paging::PartialPage(const Sequence& seq, int32_t group) const {
  return seq.end_offset() % page_size_ == 0 ? kNoPage : seq.groups[group].pages.back();
}

int64_t Paging::ImportanceOffset(const Sequence& seq, int64_t index) const {
  return std::min(std::ssize(seq.retrieval.importance), index * importance_per_token_);
}

Sequence Paging::Start() const {
  Sequence seq;
  seq.groups.resize(groups_.size());
  return seq;
}

Sequence Paging::Fork(const Sequence& parent, std::optional<int64_t> position) {
  Sequence child = Start();
  child.length = child.sealed_length = position.value_or(parent.length);
  // A child that lies within the sinks is a plain prefix, so it gets no window.
  if (!position || *position > parent.window.sinks) child.window = parent.window;
  child.exact_length = parent.exact_length;
  child.loaded_length = parent.loaded_length;
  child.usable_length = parent.usable_length;
  child.spans = parent.spans;
  child.ids = parent.ids;
  child.checkpoints = parent.checkpoints;
  child.traced = parent.traced;
  child.states = parent.states;
  child.ForgetMarksPastEnd();
  const auto importance = parent.retrieval.importance.begin();
  child.retrieval.importance.assign(importance,
                                    importance + ImportanceOffset(parent, child.length));
  for (int32_t group = 0; group < num_groups(); ++group) {
    const PageList& list = parent.groups[group];
    if (child.end_offset() == 0) break;
    child.groups[group] = {
        {list.pages.begin(), list.pages.begin() + NumPages(child)}, list.first, list.kept};
  }
  ForEachPage(child, [](PagePool& pool, PageId page) { pool.Hold(page); });
  for (int32_t group = 0; group < num_groups(); ++group) {
    const Tail& tail = parent.groups[group].tail;
    if (tail.offset < child.end_offset())
      groups_[group].tiles.Hold(child.groups[group].tail = tail);
  }
  for (int32_t group = num_full_groups_; group < num_groups(); ++group) {
    PagePool& pool = groups_[group].pool;
    for (const KeptPage& kept : child.groups[group].kept) {
      if (pool.version(kept.page) == kept.version) pool.Keep(kept.page);
    }
    FollowCut(child, group);
  }
  if (states_) ShareStates(child);
  return child;
}

// Copy-on-write: sets `copied_from` for each sequence that must copy its last page before writing
// to it, and returns how many do. Unless `copy_published` is set, a page that only the prefix index
// shares is written in place, and so leaves the index.
int64_t Paging::PlanCopies(std::span<Growth> growths, int32_t group, bool copy_published) {
  const PagePool& pool = groups_[group].pool;
  const auto source = [group](Sequence* seq) -> PageId& { return seq->groups[group].copied_from; };
  sharers_.clear();
  for (const Growth& growth : growths) {
    const PageId page = PartialPage(*growth.seq, group);
    const bool must_copy = page != kNoPage && (pool.holders(page) > 1 || IsPublished(group, page));
    source(growth.seq) = must_copy ? page : kNoPage;
    if (must_copy) sharers_.push_back(growth.seq);
  }
  std::ranges::sort(sharers_, {}, [&](Sequence* seq) {
    return std::tuple(source(seq), seq->end_offset() % page_size_);
  });
  // If all of a page's holders are here, the one with the most tokens in it need not copy. The
  // others return to the page on an undo, but their tokens lie before what it writes.
  int64_t copies = std::ssize(sharers_);
  for (size_t begin = 0, end = 0; begin < sharers_.size(); begin = end) {
    const PageId page = source(sharers_[begin]);
    while (end < sharers_.size() && source(sharers_[end]) == page) ++end;
    if (static_cast<int64_t>(end - begin) < pool.holders(page)) continue;
    if (copy_published && IsPublished(group, page)) continue;
    source(sharers_[end - 1]) = kNoPage;
    --copies;
  }
  return copies;
}

int64_t Paging::FirstNewPlace(const Growth& growth, int32_t group) const {
  const int64_t skipped = growth.firsts.empty() ? 0 : growth.firsts[group] / page_size_;
  return std::max(NumPages(*growth.seq), skipped);
}

// All of Grow that can fail.
void Paging::Reserve(std::span<Growth> growths) {
  int64_t nodes = 0;
  for (const Growth& growth : growths) {
    const Sequence& seq = *growth.seq;
    if (growth.count > kMaxTokens - seq.length - seq.window.dropped) {
      Fail(Error::kCacheFull, "a sequence cannot grow past ", kMaxTokens, " tokens");
    }
    nodes += std::ssize(growth.parents);
  }
  for (int32_t group = 0; group < num_groups(); ++group) {
    const auto& [pool, tiles] = groups_[group];
    int64_t fresh_pages = 0;
    for (const Growth& growth : growths) {
      fresh_pages += NumPages(*growth.seq, growth.count) - FirstNewPlace(growth, group);
    }
    int64_t needed = fresh_pages + PlanCopies(growths, group, /*copy_published=*/true);
    // Rather lose a cached prefix than refuse the step.
    if (needed > pool.num_available()) needed = fresh_pages + PlanCopies(growths, group, false);
    if (needed > pool.num_available()) {
      Fail(Error::kCacheFull, "the cache is full: this needs ", needed, " more pages of ",
           page_size_, " tokens, but ", pool.num_available(), " of ", pool.num_pages(),
           " are available", IsFull(group) ? "" : " to its window layers",
           "; remove a sequence, add fewer tokens or raise ",
           !IsFull(group) && pool.num_pages() < this->pool(0).num_pages() ? "window_tokens"
                                                                          : "max_tokens");
    }
    if (tiles.quantized())
      store_.ReserveOpenBuffers(group, tiles.BuffersFor(std::ssize(growths), nodes));
  }
  for (const Growth& growth : growths) {
    for (int32_t group = 0; group < num_groups(); ++group) {
      PageList& list = growth.seq->groups[group];
      ReserveFor(list.pages, NumPages(*growth.seq, growth.count));
      if (IsFull(group)) continue;
      ReserveFor(list.kept, MostKeptPages(group, growth.seq->length + growth.count));
    }
    if (!growth.parents.empty()) growth.seq->tree.Reserve(growth.count);
    if (growth.writes_states) ReserveStates(*growth.seq, 1);
  }
  if (states_) states_->Reserve(std::ranges::count(growths, true, &Growth::writes_states));
}

void Paging::Grow(std::span<Growth> growths) {
  Reserve(growths);
  for (int32_t group = 0; group < num_groups(); ++group) {
    // Copies first, while the pages that their last holders keep are still as they were.
    for (const Growth& growth : growths) {
      PageList& list = growth.seq->groups[group];
      if (list.copied_from == kNoPage) continue;
      list.pages.back() = CopyPage(group, list.copied_from, growth.seq->end_offset() % page_size_,
                                   TableOf(*growth.seq, group).tail);
    }
    for (const Growth& growth : growths) Extend(growth, group);
  }
  for (Growth& growth : growths) {
    if (!growth.continues_span && growth.seq->spans.IsInside(growth.seq->length))
      growth.seq->ForgetMarksPastEnd();
    growth.old_length = growth.seq->length;
    growth.seq->length += growth.count;
    growth.seq->tree.Grow(growth.parents);
    growth.seq->arrival = growth.arrival;
    growth.seq->popped = false;
    if (growth.writes_states) growth.states = states_->Take(growth.seq->length);
  }
  edits_.Flush();
}

// Adds a growth's pages in one group, and makes its tiles writable.
void Paging::Extend(const Growth& growth, int32_t group) {
  Sequence& seq = *growth.seq;
  if (const PageId page = PartialPage(seq, group); page != kNoPage) {
    AwaitBorrowers(group, page);
    if (IsPublished(group, page)) Withdraw(group, page);
    groups_[group].pool.set_ends_block(page, false);
    groups_[group].pool.Outdate(page);
    edits_.Add({.kind = PageEdit::kInvalidate, .group = group, .source = page, .target = page});
  }
  std::vector<PageId>& pages = seq.groups[group].pages;
  pages.resize(FirstNewPlace(growth, group), kNoPage);
  while (std::ssize(pages) < NumPages(seq, growth.count)) pages.push_back(TakePage(group));
  TileStates& tiles = groups_[group].tiles;
  if (!tiles.quantized()) return;
  const int64_t begin =
      std::max(seq.length - growth.overwrite, growth.firsts.empty() ? 0 : growth.firsts[group]);
  tiles.Prepare(TableOf(seq, group), begin, seq.length + growth.count, !growth.parents.empty(),
                growth.arrival);
}

// A new page with the first `tokens` of `source`.
PageId Paging::CopyPage(int32_t group, PageId source, int64_t tokens, const Tail& tail) {
  const PageId target = TakePage(group);
  TileStates& tiles = groups_[group].tiles;
  const bool tile_aligned = IsWholeTiles(page_size_);  // as quantized pages always are
  for (int64_t i = 0; i < tokens; i += tile_aligned ? kTileTokens : 1) {
    const int64_t from = source * page_size_ + i;
    const int64_t to = target * page_size_ + i;
    if (!tile_aligned) {
      edits_.Add({PageEdit::kMoveToken, group, from, to});
    } else if (tiles.quantized() && i >= RoundDown(tokens, tiles.record_tokens())) {
      tiles.Open(to / kTileTokens, /*keep=*/true, from / kTileTokens, tail);
    } else {
      tiles.Copy(from / kTileTokens, to / kTileTokens);
    }
  }
  return target;
}

void Paging::Undo(const Growth& growth) {
  const TokenIds ids = growth.seq->ids;  // the prompt is still to be computed
  Truncate(*growth.seq, growth.old_length);
  growth.seq->ids = ids;
  if (growth.writes_states) states_->Release(growth.states);
  for (int32_t group = 0; group < num_groups(); ++group) {
    PageList& list = growth.seq->groups[group];
    if (list.copied_from == kNoPage) continue;
    ReleasePage(group, std::exchange(list.pages.back(), list.copied_from));
  }
}

void Paging::Confirm(const Growth& growth) {
  if (growth.seq->tree.empty()) growth.seq->checkpoints.NoteStep(growth.old_length, growth.count);
  if (growth.writes_states) AdoptStates(*growth.seq, growth.states, /*is_lasting=*/false);
  for (int32_t group = 0; group < num_groups(); ++group) {
    const PageId page = growth.seq->groups[group].copied_from;
    if (page != kNoPage) ReleasePage(group, page);
    if (!growth.firsts.empty() && growth.firsts[group] > growth.old_length) {
      FreeBefore(*growth.seq, group, growth.firsts[group], growth.old_length);
    }
  }
}

void Paging::Seal(Sequence& seq, int64_t max_spares) {
  const Window& window = seq.window;
  const bool has_start = window.sinks > 0 || window.dropped == window.gap;
  // A tail must not outlast the window's hold on its page.
  const int64_t tail_tokens =
      std::min(rotated::kTailTokens, window.size > 0 ? window.size - window.sinks : kNoLimit);
  for (int32_t group = 0; group < num_groups(); ++group) {
    TileStates& tiles = groups_[group].tiles;
    if (!tiles.quantized()) continue;
    const PageTable table = TableOf(seq, group);
    tiles.SealFrom(table, std::max(seq.sealed_length, table.first), seq.arrival, has_start,
                   tail_tokens, seq.groups[group].tail);
    tiles.LimitSpares(max_spares);
  }
  edits_.Flush();
}

void Paging::SealAndSlide(Sequence& seq, int64_t max_spares) {
  if (!seq.tree.empty()) return;
  Seal(seq, max_spares);
  if (seq.excess() > 0) Slide(seq);
  seq.sealed_length = seq.length;
  FreeBehind(seq);
}

void Paging::Slide(Sequence& seq) {
  Window& window = seq.window;
  const int64_t count = seq.excess();
  std::vector<float>& importance = seq.retrieval.importance;
  importance.erase(importance.begin() + ImportanceOffset(seq, window.sinks),
                   importance.begin() + ImportanceOffset(seq, window.sinks + count));
  seq.MarkInexact(seq.spans.IsInside(window.sinks) ? seq.spans.Before(window.sinks) : kNoLimit);
  seq.spans.Erase(window.sinks, window.sinks + count);
  if (seq.exact_length != kNoLimit && seq.exact_length > window.sinks) {
    seq.exact_length = std::max(window.sinks, seq.exact_length - count);
  }
  seq.traced.CutTo(window.sinks);
  seq.length = window.size;
  window.dropped += count;
  window.gap += count;
  // The pages that now hold nothing but dropped tokens.
  const int64_t begin = CeilDiv(window.sinks, page_size_);
  const int64_t end = (window.sinks + window.gap) / page_size_;
  if (begin >= end) return;
  for (int32_t group = 0; group < num_groups(); ++group) {
    std::vector<PageId>& pages = seq.groups[group].pages;
    for (int64_t i = end - 1; i >= begin; --i) ReleasePage(group, pages[i]);
    pages.erase(pages.begin() + begin, pages.begin() + end);
    if (Tail& tail = seq.groups[group].tail; tail.exists())
      tail.offset -= (end - begin) * page_size_;
  }
  window.gap -= (end - begin) * page_size_;
}

void Paging::Release(Sequence& seq) {
  seq.window = {};
  Truncate(seq, 0);
}

void Paging::Truncate(Sequence& seq, int64_t length) {
  seq.tree.ShrinkTo(std::max<int64_t>(0, length - seq.committed()));
  seq.length = length;
  seq.ForgetMarksPastEnd();
  seq.checkpoints.latest_prompt = std::min(seq.checkpoints.latest_prompt, length);
  seq.cut_to = std::min(seq.cut_to, length);
  seq.sealed_length = std::min(seq.sealed_length, length);
  seq.retrieval.importance.resize(ImportanceOffset(seq, length));
  // A choice that was made among tokens that are gone counts as none.
  for (PageChoice& choice : seq.retrieval.choices) {
    if (choice.length > length) choice.length = 0;
    if (choice.read_length > length) choice.read_length = 0;
  }
  for (std::vector<uint64_t>& tags : seq.retrieval.anchor_tags)
    tags.resize(std::min(std::ssize(tags), length / page_size_));
  const int64_t num_pages = NumPages(seq);
  for (int32_t group = 0; group < num_groups(); ++group) {
    Tail& tail = seq.groups[group].tail;
    if (tail.offset >= seq.end_offset()) groups_[group].tiles.Drop(tail);
    // Last to first, so that a prefix's end is evicted before its head.
    std::vector<PageId>& pages = seq.groups[group].pages;
    for (; std::ssize(pages) > num_pages; pages.pop_back()) {
      if (pages.back() != kNoPage) ReleasePage(group, pages.back());
    }
    FollowCut(seq, group);
  }
  if (states_) CutStates(seq);
}

void Paging::Commit(Sequence& seq, int64_t leaf) {
  const int64_t start = seq.committed();
  const std::span<const int32_t> path = seq.tree.Path(leaf);
  for (int32_t group = 0; group < num_groups(); ++group) {
    const PageTable table = TableOf(seq, group);
    const auto locate = [&](int64_t node) {
      const int64_t slot = table.Slot(table.Offset(start + node));
      return table.Locate(slot / kTileTokens) * kTileTokens + slot % kTileTokens;
    };
    for (int64_t depth = 0; depth < std::ssize(path); ++depth) {
      if (path[depth] == depth) continue;
      edits_.Add({PageEdit::kMoveToken, group, locate(path[depth]), locate(depth)});
    }
  }
  edits_.Flush();
  if (seq.exact_length != kNoLimit && seq.exact_length > start) {  // the mark moves with its nodes
    seq.exact_length =
        start + (std::ranges::lower_bound(path, seq.exact_length - start) - path.begin());
  }
  int64_t known = start;  // and so do the ids
  for (const int32_t node : path) {
    if (start + node < seq.traced.size()) seq.traced.ids[known++] = seq.traced.ids[start + node];
  }
  seq.traced.CutTo(known);
  seq.tree.ShrinkTo(0);
  Truncate(seq, start + std::ssize(path));
}

void Paging::DiscardIdle(int32_t group) {
  groups_[group].pool.ForEachIdleRun([&](int64_t begin, int64_t end) {
    edits_.Add({PageEdit::kDiscard, group, CeilDiv(begin * page_size_, kTileTokens),
                end * page_size_ / kTileTokens});
  });
}

void Paging::DiscardFree() {
  for (int32_t group = 0; group < num_groups(); ++group) {
    groups_[group].pool.MarkAllIdle();
    DiscardIdle(group);
    groups_[group].tiles.DiscardFreeBuffers();
  }
  edits_.Flush();
  if (states_) states_->LimitIdle(0);
  index_.DiscardIfEmpty();
}

}  // namespace kvffi
