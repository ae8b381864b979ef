#include "cache/prefix_index.h"

#include <algorithm>

namespace kvffi {
namespace {

std::string_view SaltOf(const PrefixKey& key) { return key.parent == kNoPage ? key.salt : ""; }

}  // namespace

uint64_t PrefixIndex::Hash(const PrefixKey& key) const {
  if (constant_hash_) return 0;
  const std::hash<std::string_view> hash;
  const auto* bytes = reinterpret_cast<const char*>(key.tokens.data());
  return hash({bytes, key.tokens.size_bytes()}) ^
         (hash(SaltOf(key)) + SerialOf(key.parent)) * 0x9E3779B97F4A7C15U;
}

PageId PrefixIndex::Find(const PrefixKey& key) const {
  for (auto [it, end] = by_hash_.equal_range(Hash(key)); it != end; ++it) {
    const Entry& entry = entries_.at(it->second);
    if (entry.parent_serial == SerialOf(key.parent) && entry.salt == SaltOf(key) &&
        std::ranges::equal(entry.tokens, key.tokens)) {
      return it->second;
    }
  }
  return kNoPage;
}

void PrefixIndex::Insert(const PrefixKey& key, PageId page) {
  const uint64_t hash = Hash(key);
  entries_[page] = {
      ++last_serial_, SerialOf(key.parent),     key.parent,
      hash,           std::string(SaltOf(key)), {key.tokens.begin(), key.tokens.end()}};
  by_hash_.emplace(hash, page);
}

void PrefixIndex::Erase(PageId page) {
  const auto [begin, end] = by_hash_.equal_range(entries_.at(page).hash);
  by_hash_.erase(std::find_if(begin, end, [&](const auto& item) { return item.second == page; }));
  entries_.erase(page);
}

PageId PrefixIndex::Parent(PageId page) const {
  const Entry& entry = entries_.at(page);
  const auto parent = entries_.find(entry.parent);
  const bool present = parent != entries_.end() && parent->second.serial == entry.parent_serial;
  return present ? entry.parent : kNoPage;
}

bool PrefixIndex::Orphaned(PageId page) const {
  return entries_.at(page).parent != kNoPage && Parent(page) == kNoPage;
}

std::vector<PageId> PrefixIndex::Pages() const {
  std::vector<PageId> pages;
  pages.reserve(entries_.size());
  for (const auto& [page, entry] : entries_) pages.push_back(page);
  std::ranges::sort(pages);
  return pages;
}

}  // namespace kvffi
