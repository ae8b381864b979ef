// Who holds each page. A page is in use (some sequence holds it), cached (only the prefix index
// knows it) or free.
#pragma once

#include <functional>

#include "cache/prefix_index.h"
#include "support/memory.h"

namespace kvffi {

class PagePool {
 public:
  // `on_free` hears of each page whose content no longer matters.
  PagePool(int64_t num_pages, bool constant_hash, std::function<void(PageId)> on_free);

  int64_t num_free() const { return num_free_; }
  int64_t num_cached() const { return num_cached_; }
  int64_t num_available() const { return num_free_ + num_cached_; }
  int64_t num_evicted() const { return num_evicted_; }

  int32_t holders(PageId page) const { return state(page).holders; }
  bool published(PageId page) const { return state(page).published; }
  // Whether a fork through TVM's protocol has cut after this page; see tvm_blocks.h.
  bool ends_block(PageId page) const { return state(page).ends_block; }
  void set_ends_block(PageId page, bool value) { state(page).ends_block = value; }

  // One must be available. Evicts only when none is free.
  PageId Take();
  void Hold(PageId page);
  // Release a sequence's pages last to first, so that tails are evicted before their heads.
  void Release(PageId page);

  PageId Find(const PrefixKey& key) const { return index_.Find(key); }
  void Publish(const PrefixKey& key, PageId page);  // a page in use
  void Unpublish(PageId page);
  void UnpublishAll();

 private:
  struct State {
    int32_t holders;
    bool published;
    bool ends_block;
    PageId older;  // in the list of cached pages
    PageId newer;  // in that list, or the next free page
  };

  State& state(PageId page) const { return states_.as<State>()[page]; }
  void Free(PageId page);
  void Link(PageId page);
  void Unlink(PageId page);

  LazyBuffer states_;
  PrefixIndex index_;
  std::function<void(PageId)> on_free_;
  // The page freed last is taken first, and a fresh one only when there is none: memory follows
  // use.
  PageId last_freed_ = kNoPage;
  PageId first_fresh_ = 0;
  PageId oldest_ = kNoPage;
  PageId newest_ = kNoPage;
  int64_t num_free_;
  int64_t num_cached_ = 0;
  int64_t num_evicted_ = 0;
};

}  // namespace kvffi
