// Finds full pages by the tokens that lead up to and fill them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace kvffi {

using PageId = int32_t;
inline constexpr PageId kNoPage = -1;

// A page's place in a chain of pages.
struct PrefixKey {
  PageId parent;          // kNoPage for a prompt's first page
  std::string_view salt;  // counts for a first page only: the others inherit it
  std::span<const int64_t> tokens;
};

class PrefixIndex {
 public:
  explicit PrefixIndex(bool constant_hash) : constant_hash_(constant_hash) {}

  // The parent in a key must be in the index.
  PageId Find(const PrefixKey& key) const;
  void Insert(const PrefixKey& key, PageId page);
  void Erase(PageId page);

  // kNoPage for a first page, and for one whose parent has left.
  PageId Parent(PageId page) const;
  // Whether its parent has left, so that no lookup can reach it.
  bool Orphaned(PageId page) const;

  std::vector<PageId> Pages() const;

 private:
  struct Entry {
    // Page ids are reused, but serial numbers are not, so a stale child never matches.
    uint64_t serial;
    uint64_t parent_serial;  // 0 for a first page
    PageId parent;
    uint64_t hash;
    std::string salt;
    std::vector<int64_t> tokens;
  };

  uint64_t SerialOf(PageId page) const { return page == kNoPage ? 0 : entries_.at(page).serial; }
  uint64_t Hash(const PrefixKey& key) const;

  const bool constant_hash_;
  std::unordered_map<PageId, Entry> entries_;
  std::unordered_multimap<uint64_t, PageId> by_hash_;
  uint64_t last_serial_ = 0;
};

}  // namespace kvffi
