// Who holds each page of one layer group. A page is in use (some sequence holds it), cached (only
// the prefix index knows it) or free.
#pragma once

#include "paging/id_lists.h"
#include "paging/page_table.h"

namespace kvffi {

class PagePool {
 public:
  explicit PagePool(int64_t num_pages)
      : num_pages_(num_pages), states_(num_pages), free_(num_pages), cached_(num_pages) {}

  int64_t num_pages() const { return num_pages_; }
  int64_t num_free() const { return num_pages_ - free_.num_taken(); }
  int64_t num_cached() const { return cached_.size(); }
  int64_t num_available() const { return num_free() + num_cached(); }
  PageId coldest() const { return cached_.oldest(); }

  int32_t holders(PageId page) const { return states_[page].holders; }
  // Whether a fork through TVM's protocol has cut after this page; see tvm_blocks.h.
  bool ends_block(PageId page) const { return states_[page].ends_block; }
  void set_ends_block(PageId page, bool value) { states_[page].ends_block = value; }

  // One must be free.
  PageId Take() {
    const PageId page = free_.Take();
    states_[page] = {.holders = 1, .ends_block = false};
    return page;
  }
  void Hold(PageId page) {
    if (states_[page].holders++ == 0) cached_.Remove(page);
  }
  // Returns whether that was the last holder. The page must then be freed or cached.
  bool Release(PageId page) { return --states_[page].holders == 0; }
  void Free(PageId page) { free_.Free(page); }
  void Cache(PageId page) { cached_.Add(page); }  // as the most recently used
  void Uncache(PageId page) { cached_.Remove(page); }

  template <typename Visit>
  void ForEachFreedRun(const Visit& visit) {
    free_.ForEachFreedRun(visit);
  }

 private:
  struct State {
    int32_t holders;
    bool ends_block;
  };

  int64_t num_pages_;
  LazyArray<State> states_;
  FreeList free_;
  LruList cached_;
};

}  // namespace kvffi
