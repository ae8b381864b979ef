#include "cache/page_pool.h"

#include <utility>

namespace kvffi {

PagePool::PagePool(int64_t num_pages, bool constant_hash, std::function<void(PageId)> on_free)
    : states_(num_pages * static_cast<int64_t>(sizeof(State))),
      index_(constant_hash),
      on_free_(std::move(on_free)),
      num_free_(num_pages) {}

PageId PagePool::Take() {
  if (num_free_ == 0) {
    Unpublish(oldest_);
    ++num_evicted_;
  }
  const PageId page = last_freed_ != kNoPage ? last_freed_ : first_fresh_++;
  if (page == last_freed_) last_freed_ = state(page).newer;
  state(page).holders = 1;
  state(page).ends_block = false;
  --num_free_;
  return page;
}

void PagePool::Hold(PageId page) {
  if (state(page).holders++ == 0) Unlink(page);
}

void PagePool::Release(PageId page) {
  if (--state(page).holders > 0) return;
  if (!published(page)) return Free(page);
  Link(page);
  if (index_.Orphaned(page)) return Unpublish(page);
  // Pages before it that were cached earlier must not be evicted first.
  for (page = index_.Parent(page); page != kNoPage && holders(page) == 0;
       page = index_.Parent(page)) {
    Unlink(page);
    Link(page);
  }
}

void PagePool::Publish(const PrefixKey& key, PageId page) {
  index_.Insert(key, page);
  state(page).published = true;
}

void PagePool::Unpublish(PageId page) {
  index_.Erase(page);
  state(page).published = false;
  if (holders(page) > 0) return;
  Unlink(page);
  Free(page);
}

void PagePool::UnpublishAll() {
  for (const PageId page : index_.Pages()) Unpublish(page);
}

void PagePool::Free(PageId page) {
  state(page).newer = std::exchange(last_freed_, page);
  ++num_free_;
  on_free_(page);
}

void PagePool::Link(PageId page) {
  state(page).older = newest_;
  state(page).newer = kNoPage;
  (newest_ == kNoPage ? oldest_ : state(newest_).newer) = page;
  newest_ = page;
  ++num_cached_;
}

void PagePool::Unlink(PageId page) {
  const State& own = state(page);
  (own.older == kNoPage ? oldest_ : state(own.older).newer) = own.newer;
  (own.newer == kNoPage ? newest_ : state(own.newer).older) = own.older;
  --num_cached_;
}

}  // namespace kvffi
