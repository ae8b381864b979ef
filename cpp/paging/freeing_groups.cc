// Paging: the groups whose policy frees the pages that they no longer need.
//
// A prefix hit needs such a group's latest pages too. So the pages before a sequence's
// *checkpoints* are not freed but *kept*: they count as cached, and may be evicted, until the
// sequence publishes them or ends.
#include "paging/paging.h"

namespace kvffi {
namespace {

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

bool Paging::IsAtCheckpoint(const Sequence& seq, int32_t group, int64_t place) const {
  return std::ranges::any_of(seq.checkpoints.all(), [&](int64_t length) {
    return place < length / page_size_ && place * page_size_ >= FirstKept(seq, group, length);
  });
}

int64_t Paging::MostKeptPages(int32_t group, int64_t length) const {
  const int64_t each = policies_[group]->MostPages(page_size_, kMostSpanTokens);
  return std::min(length / page_size_, each * std::ssize(Checkpoints().all()));
}

PageId Paging::FindKept(const PageList& list, int32_t group, int64_t place) const {
  const auto kept = std::ranges::lower_bound(list.kept, place, {}, &KeptPage::place);
  const bool found = kept != list.kept.end() && kept->place == place;
  return found && pool(group).version(kept->page) == kept->version ? kept->page : kNoPage;
}

// Releases the kept pages that are at no checkpoint, or past the sequence's end.
void Paging::DropKept(Sequence& seq, int32_t group) {
  PagePool& pool = groups_[group].pool;
  std::erase_if(seq.groups[group].kept, [&](const KeptPage& kept) {
    if (pool.version(kept.page) != kept.version) return true;
    if (kept.place < seq.length / page_size_ && IsAtCheckpoint(seq, group, kept.place))
      return false;
    pool.Hold(kept.page);
    pool.Unkeep(kept.page);
    ReleasePage(group, kept.page);
    return true;
  });
}

// After a cut among the freed tokens, which can only be to length 0.
void Paging::FollowCut(Sequence& seq, int32_t group) {
  if (seq.length >= seq.groups[group].first) return;
  seq.groups[group].first = RoundDown(seq.length, page_size_);
  DropKept(seq, group);
}

// Frees the group's tokens before `first`. Pages from token `written` on are empty, so none is
// kept.
void Paging::FreeBefore(Sequence& seq, int32_t group, int64_t first, int64_t written) {
  PageList& list = seq.groups[group];
  if (first <= list.first) return;
  PagePool& pool = groups_[group].pool;
  DropKept(seq, group);
  for (int64_t place = list.first / page_size_; place < first / page_size_; ++place) {
    if (list.pages[place] == kNoPage) continue;
    const int64_t begin = place * page_size_;
    const bool is_whole = begin >= list.first && begin + page_size_ <= written;
    const PageId page = std::exchange(list.pages[place], kNoPage);
    const bool has_room = list.kept.size() < list.kept.capacity();  // Grow has reserved it
    if (has_room && is_whole && IsAtCheckpoint(seq, group, place)) {
      list.kept.push_back({static_cast<int32_t>(place), page, pool.Keep(page)});
    }
    ReleasePage(group, page);
  }
  list.first = first;
}

void Paging::FreeBehind(Sequence& seq) {
  const int64_t length = seq.FreeingLength(seq.length);
  for (int32_t group = num_full_groups_; group < num_groups(); ++group) {
    FreeBefore(seq, group, FirstKept(seq, group, length), length);
    if (pool(group).num_idle() * page_size_ > kMostIdleTokens + page_size_) DiscardIdle(group);
  }
  edits_.Flush();
}

// Publishes one page under an entry that exists. In a group that frees pages, an entry has one page
// at most, and stays in the index when that page is evicted.
void Paging::AttachPage(Sequence& seq, int32_t group, int64_t place, EntryId entry) {
  PageList& list = seq.groups[group];
  const bool held = list.HasWholePage(place, page_size_);
  const PageId page = held ? list.pages[place] : FindKept(list, group, place);
  if (page == kNoPage) return;
  PagePool& pool = groups_[group].pool;
  pool.Hold(page);  // releasing it below marks it as just used
  const EntryId earlier = index_.EntryOf(group, page);
  if (earlier != kNoEntry && index_.IsOrphan(earlier)) index_.RemovePage(group, page);
  PageId theirs = index_.PageOf(entry, group);
  if (theirs != kNoPage && !IsPublished(group, page) && pool.holders(theirs) == 0) {
    Evict(group, std::exchange(theirs, kNoPage));
  }
  if (theirs == kNoPage && !IsPublished(group, page)) {
    index_.AddPage(entry, group, page);
  } else if (theirs == kNoPage && pool.num_available() > 0) {
    const PageId copy = CopyPage(group, page, page_size_);
    index_.AddPage(entry, group, copy);
    ReleasePage(group, copy);
  } else if (theirs != kNoPage && held && !IsPublished(group, page)) {
    edits_.Flush();  // equal pages are shared, as in the other groups
    if (AreEqual(group, theirs, page)) {
      pool.Hold(theirs);
      ReleasePage(group, std::exchange(list.pages[place], theirs));
    }
  }
  ReleasePage(group, page);
}

}  // namespace kvffi
