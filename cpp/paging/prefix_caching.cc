// Paging: publishing prefixes, finding them again, and evicting them when pages run out.
#include "paging/paging.h"

namespace kvffi {

// One must be available. Evicts only when none is free.
PageId Paging::TakePage(int32_t group) {
  PagePool& pool = groups_[group].pool;
  if (pool.num_free() == 0) {
    Unpublish(index_.EntryOf(group, pool.coldest()));
    ++num_evicted_;
  }
  const PageId page = pool.Take();
  edits_.Add({PageEdit::kInvalidate, group, 0, page});
  return page;
}

void Paging::ReleasePage(int32_t group, PageId page) {
  PagePool& pool = groups_[group].pool;
  if (!pool.Release(page)) return;
  EntryId entry = index_.EntryOf(group, page);
  if (entry == kNoEntry) return FreePage(group, page);
  if (index_.HasTwin(group, page)) {  // which is in use, so this copy is not needed
    index_.RemovePage(group, page);
    return FreePage(group, page);
  }
  pool.Cache(page);
  if (index_.IsOrphan(entry)) return Unpublish(entry);
  // Pages before it that were cached earlier must not be evicted first.
  while ((entry = index_.Parent(entry)) != kNoEntry) {
    page = index_.PageOf(entry, group);
    if (pool.holders(page) > 0) break;
    pool.Uncache(page);
    pool.Cache(page);
  }
}

void Paging::FreePage(int32_t group, PageId page) {
  auto& [pool, tiles] = groups_[group];
  pool.Free(page);
  const int64_t count = tiles.quantized() ? page_size_ / kTileTokens : 0;
  for (int64_t i = 0; i < count; ++i) tiles.Forget(page * count + i);
}

// Takes a page that is in use out of the index.
void Paging::Withdraw(int32_t group, PageId page) {
  if (index_.HasTwin(group, page)) return index_.RemovePage(group, page);
  Unpublish(index_.EntryOf(group, page));
}

void Paging::Unpublish(EntryId entry) {
  for (int32_t group = 0; group < num_groups(); ++group) {
    for (PageId page; (page = index_.PageOf(entry, group)) != kNoPage;) {
      index_.RemovePage(group, page);
      if (pool(group).holders(page) > 0) continue;
      groups_[group].pool.Uncache(page);
      FreePage(group, page);
    }
  }
  index_.Erase(entry);
}

void Paging::UnpublishAll() {
  for (EntryId entry = index_.last_entry(); entry != kNoEntry; --entry) {
    if (index_.Contains(entry)) Unpublish(entry);
  }
}

Sequence Paging::Reuse(std::span<const int64_t> tokens, std::string_view salt) {
  Sequence seq = Start();
  for (EntryId entry = kNoEntry; seq.length + page_size_ < std::ssize(tokens);) {
    entry = index_.Find({entry, salt, tokens.subspan(seq.length, page_size_)});
    if (entry == kNoEntry) break;
    for (int32_t group = 0; group < num_groups(); ++group) {
      seq.groups[group].pages.push_back(index_.PageOf(entry, group));
    }
    seq.length += page_size_;
  }
  for (int32_t group = 0; group < num_groups(); ++group) {
    for (const PageId page : seq.groups[group].pages) groups_[group].pool.Hold(page);
  }
  seq.final_length = seq.length;
  return seq;
}

// Makes an entry for the sequence's page at `place`, and holds the entry's pages. A page can be in
// one entry only, so under a second key it is copied. Returns kNoEntry if there is no room for
// that.
EntryId Paging::PublishNew(const Sequence& seq, int64_t place, const PrefixKey& key) {
  for (int32_t group = 0; group < num_groups(); ++group) {
    const bool taken = IsPublished(group, seq.groups[group].pages[place]);
    if (taken && pool(group).num_available() == 0) return kNoEntry;
  }
  const EntryId entry = index_.Insert(key);
  for (int32_t group = 0; group < num_groups(); ++group) {
    PageId page = seq.groups[group].pages[place];
    if (IsPublished(group, page)) {
      page = CopyPage(group, page, page_size_);
    } else {
      groups_[group].pool.Hold(page);
    }
    index_.AddPage(entry, group, page);
  }
  return entry;
}

// A sequence publishes its page `own`, for which the index already has an entry. Its bytes never
// change: it shares the entry's page only if that is equal, and else adds its own as a twin.
void Paging::PublishTwin(EntryId entry, int32_t group, PageId& own) {
  PagePool& pool = groups_[group].pool;
  const PageId first = index_.PageOf(entry, group);
  if (pool.holders(first) == 0) {  // nobody uses the cached copy, so this one replaces it
    index_.AddPage(entry, group, own);
    index_.RemovePage(group, first);
    pool.Uncache(first);
    FreePage(group, first);
  } else if (edits_.Flush(); store_.AreEqual(group, first, own)) {
    pool.Hold(first);
    if (pool.ends_block(own)) pool.set_ends_block(first, true);
    ReleasePage(group, std::exchange(own, first));
  } else {
    index_.AddPage(entry, group, own);
  }
}

void Paging::Publish(Sequence& seq, std::span<const int64_t> tokens, std::string_view salt) {
  // Holding the chain keeps it from eviction meanwhile, and letting go marks it as just used.
  EntryId last = kNoEntry;
  const int64_t count = std::min(seq.publishable(), std::ssize(tokens)) / page_size_;
  for (int64_t place = 0; place < count; ++place) {
    const PrefixKey key = {last, salt, tokens.subspan(place * page_size_, page_size_)};
    const EntryId found = index_.Find(key);
    for (int32_t group = 0; group < num_groups(); ++group) {
      PageId& own = seq.groups[group].pages[place];
      const EntryId earlier = index_.EntryOf(group, own);
      if (earlier != kNoEntry && index_.IsOrphan(earlier)) Unpublish(earlier);
      if (found == kNoEntry) continue;
      if (!IsPublished(group, own)) PublishTwin(found, group, own);
      groups_[group].pool.Hold(index_.PageOf(found, group));
    }
    const EntryId entry = found != kNoEntry ? found : PublishNew(seq, place, key);
    if (entry == kNoEntry) break;
    last = entry;
  }
  for (; last != kNoEntry; last = index_.Parent(last)) {
    for (int32_t group = 0; group < num_groups(); ++group) {
      ReleasePage(group, index_.PageOf(last, group));
    }
  }
  edits_.Flush();
}

}  // namespace kvffi
