// Finds full pages by the tokens that lead up to and fill them.
//
// An entry stands for one page's worth of tokens after those of its parent, and has a page in each
// full group, and perhaps in the others. When several sequences computed those tokens apart, it has
// each one's: its *twins*.
//
// A page that ends inside a bidirectional span depends on later tokens too. So a *run* of entries,
// from the first such page to the next that ends outside, is found and inserted only as a whole.
// Several runs may start with the same key.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "paging/holdings.h"
#include "paging/id_lists.h"
#include "paging/page_table.h"
#include "paging/state_pool.h"

namespace kvffi {

using EntryId = int32_t;
inline constexpr EntryId kNoEntry = 0;

struct PrefixKey {
  EntryId parent;         // kNoEntry for a prompt's first page
  std::string_view salt;  // counts for a first page only: the others inherit it
  std::span<const int64_t> tokens;
};

class PrefixIndex {
 public:
  // `num_pages` is the size of each group's pool; every entry has a page in the first. With
  // `constant_hash`, every lookup collides.
  PrefixIndex(int64_t page_size, std::span<const int64_t> num_pages, bool constant_hash);

  int64_t page_size() const { return page_size_; }

  // The entries of the longest known prefix of `tokens`, head first.
  std::vector<EntryId> FindChain(std::span<const int64_t> tokens, std::string_view salt) const;
  // Finds the first entry of a run that the key's tokens cover, of `pages` entries unless that is
  // 0. Outside spans, a run is a single entry. A key's parent must be in the index, here and below.
  EntryId Find(const PrefixKey& key, int64_t pages = 0) const;
  // The entry has no pages yet. Only a first page with a salt allocates. `spans` are those of the
  // sequence, and `begin` is the index of the key's first token.
  EntryId Insert(const PrefixKey& key, const Spans& spans, int64_t begin);
  bool EndsInSpan(EntryId entry) const {
    return entries_[entry].has_spans && joins_[(entry + 1) * page_size_ - 1];
  }
  Spans SpansOf(std::span<const EntryId> chain) const;
  void Erase(EntryId entry);  // once it has no pages

  // kNoEntry for a first page, and for one whose parent has left.
  EntryId Parent(EntryId entry) const;
  // Whether its parent has left, so that no lookup can reach it.
  bool IsOrphan(EntryId entry) const {
    return entries_[entry].parent != kNoEntry && Parent(entry) == kNoEntry;
  }
  // Entries lie from 1 to here, among ids that are not in use.
  EntryId last_entry() const { return free_.first_fresh(); }
  bool Contains(EntryId entry) const { return entries_[entry].serial != 0; }
  int64_t capacity() const { return capacity_; }
  uint64_t SerialOf(EntryId entry) const { return entries_[entry].serial; }  // never used again
  std::span<const int64_t> Tokens(EntryId entry) const {
    return {TokensOf(entry), TokensOf(entry + 1)};
  }
  std::string_view SaltOf(EntryId entry) const;  // of a first page
  void DiscardIfEmpty() const;                   // gives memory back to the system

  // The entry's first page, which is the one that a hit gets, or kNoPage.
  PageId PageOf(EntryId entry, int32_t group) const { return groups_[group].first[entry]; }
  EntryId EntryOf(int32_t group, PageId page) const { return groups_[group].owners[page].entry; }
  bool HasTwin(int32_t group, PageId page) const;
  void AddPage(EntryId entry, int32_t group, PageId page);  // after those that it has
  void RemovePage(int32_t group, PageId page);
  // Its claim to the recurrent states after its last token, which few entries have.
  StatesAt& StatesOf(EntryId entry) const { return states_[entry]; }

 private:
  struct Entry {
    // Ids are reused, but serial numbers are not, so a stale child never matches.
    uint64_t serial;
    uint64_t parent_serial;  // 0 for a first page
    uint64_t hash;
    EntryId parent;
    EntryId next;  // in its bucket
    bool has_spans;
  };

  struct PageOwner {
    EntryId entry;
    PageId twin;  // the entry's next page
  };

  struct Group {
    LazyArray<PageId> first;      // by entry
    LazyArray<PageOwner> owners;  // by page
  };

  EntryId FindPage(const PrefixKey& key, EntryId after = kNoEntry) const;
  int64_t RunLength(EntryId first, std::span<const int64_t> tokens) const;
  uint64_t Hash(const PrefixKey& key) const;
  EntryId& Bucket(uint64_t hash) const { return buckets_[hash & (num_buckets_ - 1)]; }
  int64_t* TokensOf(EntryId entry) const { return &tokens_[entry * page_size_]; }

  const int64_t page_size_;
  const bool constant_hash_;
  const int64_t capacity_;
  const uint64_t num_buckets_;
  LazyArray<Entry> entries_;
  LazyArray<int64_t> tokens_;
  LazyArray<bool> joins_;  // as in Spans, for the entries that have any
  LazyArray<StatesAt> states_;
  LazyArray<EntryId> buckets_;
  FreeList free_;  // of entries, counted from 0
  std::vector<Group> groups_;
  std::unordered_map<EntryId, std::string> salts_;  // those that are not empty
  uint64_t last_serial_ = 0;
};

// The pages of a chain of entries, which a hit can cut after any entry that ends outside a span.
class ChainHoldings final : public Holdings {
 public:
  ChainHoldings(const PrefixIndex& index, std::span<const EntryId> chain)
      : index_(index), chain_(chain) {}

  int64_t HeldFrom(int32_t group, int64_t floor, int64_t end) const override;
  int64_t LastEdge(int64_t length) const override;
  int64_t LastStates(int32_t group, int64_t length) const override;

 private:
  const PrefixIndex& index_;
  std::span<const EntryId> chain_;
};

}  // namespace kvffi
