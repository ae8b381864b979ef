// Paging: publishing prefixes, finding them again, and evicting them when pages run out.
//
// A published page that nobody holds is *cached*: it counts as available, beside the free ones.
// Only an entry's sole page can be cached, never a twin. An entry is an *orphan* once its parent
// has been unpublished; no lookup reaches it, and it is dropped when it is next touched.
#include "paging/paging.h"

namespace kvffi {

// The pool must have a free or a cached page. A cached one is evicted only if none is free.
PageId Paging::TakePage(int32_t group) {
  PagePool& pool = groups_[group].pool;
  if (pool.num_free() == 0) {
    Unpublish(index_.EntryOf(group, pool.coldest()));
    ++num_evicted_;
  }
  const PageId page = pool.Take();
  edits_.Add({.kind = PageEdit::kInvalidate, .group = group, .source = page, .target = page});
  return page;
}

void Paging::ReleasePage(int32_t group, PageId page) {
  PagePool& pool = groups_[group].pool;
  if (const bool was_last_holder = pool.Release(page); !was_last_holder) return;
  EntryId entry = index_.EntryOf(group, page);
  if (entry == kNoEntry) return FreePage(group, page);
  if (index_.HasTwin(group, page)) {  // twins are always held, so the entry lives on
    index_.RemovePage(group, page);
    return FreePage(group, page);
  }
  pool.Cache(page);
  if (index_.IsOrphan(entry)) return Unpublish(entry);
  // A prefix must lose its tail first, so its cached ancestors now count as used more recently.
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

// Takes a held page out of the index, and its entry too unless that has a twin.
void Paging::Withdraw(int32_t group, PageId page) {
  if (index_.HasTwin(group, page)) return index_.RemovePage(group, page);
  Unpublish(index_.EntryOf(group, page));
}

// Removes an entry, and frees those of its pages that were only cached.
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
  // Strictly less: the last token is left to compute, since sampling needs its logits.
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
  seq.sealed_length = seq.length;
  return seq;
}

// Makes an entry for the sequence's page number `place`, and holds the entry's pages. A page can be
// in one entry only, so one that is already published, say under another salt, is copied. Returns
// kNoEntry if there is no room for that.
EntryId Paging::PublishNew(const Sequence& seq, int64_t place, const PrefixKey& key) {
  for (int32_t group = 0; group < num_groups(); ++group) {
    const bool published = IsPublished(group, seq.groups[group].pages[place]);
    if (published && pool(group).num_available() == 0) return kNoEntry;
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

// A sequence publishes its page `own`, for which the index already has an entry. What the sequence
// reads must not change, so it switches to the entry's page only if the bytes are equal.
void Paging::JoinEntry(EntryId entry, int32_t group, PageId& own) {
  PagePool& pool = groups_[group].pool;
  const PageId first = index_.PageOf(entry, group);
  edits_.Flush();                  // before any bytes are compared
  if (pool.holders(first) == 0) {  // nobody uses the cached copy, so this one replaces it
    index_.AddPage(entry, group, own);
    index_.RemovePage(group, first);
    pool.Uncache(first);
    FreePage(group, first);
  } else if (store_.AreEqual(group, first, own)) {
    pool.Hold(first);
    if (pool.ends_block(own)) pool.set_ends_block(first, true);  // see tvm_blocks.h
    ReleasePage(group, std::exchange(own, first));
  } else {
    index_.AddPage(entry, group, own);  // as a twin
  }
}

void Paging::Publish(Sequence& seq, std::span<const int64_t> tokens, std::string_view salt) {
  // Each entry's first pages are held as the chain grows, which keeps them from eviction, and so
  // also first. Letting go at the end marks the chain as just used.
  EntryId last = kNoEntry;
  const int64_t count = std::min(seq.num_publishable(), std::ssize(tokens)) / page_size_;
  for (int64_t place = 0; place < count; ++place) {
    const PrefixKey key = {last, salt, tokens.subspan(place * page_size_, page_size_)};
    const EntryId found = index_.Find(key);
    for (int32_t group = 0; group < num_groups(); ++group) {
      PageId& own = seq.groups[group].pages[place];
      const EntryId earlier = index_.EntryOf(group, own);
      if (earlier != kNoEntry && index_.IsOrphan(earlier)) Unpublish(earlier);
      if (found == kNoEntry) continue;
      if (!IsPublished(group, own)) JoinEntry(found, group, own);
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
