// Paging: the layer groups that free the pages which their queries no longer see.
//
// A prefix hit needs such a group's latest pages too. So the pages before a sequence's
// *checkpoints* are not freed but *kept*: they count as cached, and may be evicted, until the
// sequence publishes them or ends.
#include "paging/paging.h"

namespace kvffi {
namespace {

// A step of fewer tokens counts as decoding, or as checking a draft.
constexpr int64_t kLeastPromptStep = 16;
// Free pages for this many tokens keep their memory, so that short steps cause no page faults.
constexpr int64_t kMostIdleTokens = 256;

}  // namespace

void Checkpoints::NoteStep(int64_t old_length, int64_t count) {
  if (count >= kLeastPromptStep) {
    latest_prompt = old_length + count;
  } else if (first_prompt == 0) {
    first_prompt = latest_prompt;
  }
}

int64_t Paging::ShortestCut(const Sequence& seq) const {
  int64_t least = 0;
  for (int32_t group = 0; group < num_groups(); ++group) {
    least = std::max(least, reach(group).LeastLengthFrom(seq.groups[group].first));
  }
  return least;
}

// A hit ends at the edge of a page, or of a store's chunk, and outside any span. The margin is
// counted back to the nearest such length.
int64_t Paging::FirstKeptPlace(const Sequence& seq, int32_t group, int64_t length) const {
  const int64_t edge = std::max<int64_t>(0, length - kMarginTokens);
  int64_t shortest = edge;
  for (const int64_t unit : {page_size_, kStoreChunkTokens}) {
    int64_t hit = RoundDown(edge, unit);
    const int64_t least = hit - kMostSpanTokens;
    while (hit >= least && seq.spans.IsInside(hit)) hit -= unit;
    shortest = std::min(shortest, hit >= least ? hit : RoundDown(edge, unit));
  }
  return RoundDown(reach(group).FirstNeeded(shortest), kStoreChunkTokens) / page_size_;
}

bool Paging::IsAtCheckpoint(const Sequence& seq, int32_t group, int64_t place) const {
  return std::ranges::any_of(seq.checkpoints.all(), [&](int64_t length) {
    return place < length / page_size_ && place >= FirstKeptPlace(seq, group, length);
  });
}

int64_t Paging::MostKeptPages(int32_t group, int64_t length) const {
  const int64_t tokens = reach(group).window + int64_t{reach(group).chunk} + kMarginTokens;
  const int64_t each = (tokens + kMostSpanTokens + 2 * kStoreChunkTokens) / page_size_ + 3;
  return std::min(length / page_size_, each * std::ssize(Checkpoints().all()));
}

PageId Paging::FindKept(const PageList& list, int32_t group, int64_t place) const {
  const auto kept = std::ranges::lower_bound(list.kept, place, {}, &KeptPage::place);
  const bool found = kept != list.kept.end() && kept->place == place;
  return found && pool(group).version(kept->page) == kept->version ? kept->page : kNoPage;
}

// Lets go of the kept pages that are at no checkpoint, or of `all`.
void Paging::DropKept(Sequence& seq, int32_t group, bool all) {
  PagePool& pool = groups_[group].pool;
  std::erase_if(seq.groups[group].kept, [&](const KeptPage& kept) {
    if (pool.version(kept.page) != kept.version) return true;
    if (!all && IsAtCheckpoint(seq, group, kept.place)) return false;
    pool.Hold(kept.page);
    pool.Unkeep(kept.page);
    ReleasePage(group, kept.page);
    return true;
  });
}

// Gives up the group's tokens before `first`. Only those before `written` are worth keeping.
void Paging::FreeBefore(Sequence& seq, int32_t group, int64_t first, int64_t written) {
  PageList& list = seq.groups[group];
  if (first <= list.first) return;
  PagePool& pool = groups_[group].pool;
  DropKept(seq, group, /*all=*/false);
  for (int64_t place = list.first / page_size_; place < first / page_size_; ++place) {
    const PageId page = std::exchange(list.pages[place], kNoPage);
    if (page == kNoPage) continue;
    const bool has_room = list.kept.size() < list.kept.capacity();  // Grow has reserved it
    const bool is_whole = place * page_size_ >= list.first && (place + 1) * page_size_ <= written;
    if (has_room && is_whole && IsAtCheckpoint(seq, group, place)) {
      list.kept.push_back({static_cast<int32_t>(place), page, pool.Keep(page)});
    }
    ReleasePage(group, page);
  }
  list.first = first;
}

void Paging::FreeBehind(Sequence& seq) {
  if (seq.window.size > 0) return;  // sliding brings its sinks back into reach
  for (int32_t group = 0; group < num_groups(); ++group) {
    if (!reach(group).limited()) continue;
    const int64_t length = std::min(seq.length, seq.pinned_length);
    FreeBefore(seq, group, FirstKeptPlace(seq, group, length) * page_size_, length);
    if (pool(group).num_idle() * page_size_ > kMostIdleTokens + page_size_) DiscardIdle(group);
  }
  edits_.Flush();
}

// Whether the entries that lead up to a hit of `count` pages have what each window needs. If not,
// returns the next shorter length to try.
int64_t Paging::NearestCheckpoint(std::span<const EntryId> chain, int64_t count) const {
  for (int32_t group = 0; group < num_groups(); ++group) {
    if (!reach(group).limited()) continue;
    const int64_t first = reach(group).FirstNeeded(count * page_size_) / page_size_;
    for (int64_t place = count - 1; place >= first; --place) {
      if (index_.PageOf(chain[place], group) == kNoPage) return place;
    }
  }
  return count;
}

// An entry has one page at most in such a group, and does not depend on it.
void Paging::PublishWindowPage(Sequence& seq, int32_t group, int64_t place, EntryId entry) {
  PageList& list = seq.groups[group];
  const bool held = place * page_size_ >= list.first;
  const PageId own = held ? list.pages[place] : FindKept(list, group, place);
  if (own == kNoPage) return;
  PagePool& pool = groups_[group].pool;
  pool.Hold(own);  // letting go marks it as just used
  const EntryId earlier = index_.EntryOf(group, own);
  if (earlier != kNoEntry && index_.IsOrphan(earlier)) index_.RemovePage(group, own);
  PageId theirs = index_.PageOf(entry, group);
  if (theirs != kNoPage && !IsPublished(group, own) && pool.holders(theirs) == 0) {
    Evict(group, std::exchange(theirs, kNoPage));
  }
  if (theirs == kNoPage && !IsPublished(group, own)) {
    index_.AddPage(entry, group, own);
  } else if (theirs == kNoPage && pool.num_available() > 0) {
    const PageId copy = CopyPage(group, own, page_size_);
    index_.AddPage(entry, group, copy);
    ReleasePage(group, copy);
  } else if (theirs != kNoPage && held && !IsPublished(group, own)) {
    edits_.Flush();  // equal pages are shared, as in the other groups
    if (store_.AreEqual(group, theirs, own)) {
      pool.Hold(theirs);
      ReleasePage(group, std::exchange(list.pages[place], theirs));
    }
  }
  ReleasePage(group, own);
}

}  // namespace kvffi
