// What sequences do to pages: grow, shrink, share, slide and publish. Takes no lock and checks no
// argument; PagedKVCache does both.
#pragma once

#include <functional>
#include <span>

#include "cache/page_pool.h"
#include "cache/sequence.h"
#include "cache/tile_store.h"

namespace kvffi {

// Tokens being added to a sequence, with what it takes to undo that.
struct Growth {
  Sequence* seq;
  int64_t count;
  int64_t old_length = 0;
  PageId shared_page = kNoPage;  // that the last page was copied from; held until the end
};

enum class Filling : uint8_t {
  kByToken,  // tokens may be written in any order, and moved
  kWhole,    // each layer is written in one go, so full tiles need not be open first
};

class Pages {
 public:
  explicit Pages(const CacheConfig& config);

  const CacheConfig& config() const { return config_; }
  const TileStore& store() const { return store_; }
  const PagePool& pool() const { return pool_; }

  // `listener` hears of each page that is about to be written.
  void OnWrite(std::function<void(PageId)> listener) { on_write_ = std::move(listener); }

  // Lengthens all the sequences, with pages that are theirs alone, or raises CacheFullError and
  // changes nothing. Each growth must then be undone or confirmed.
  void Grow(std::span<Growth> growths, Filling filling);
  void Undo(const Growth& growth);
  void Confirm(const Growth& growth);

  // Once a sequence's tokens are final: seals its full tiles and slides its window.
  void Settle(Sequence& seq, int64_t num_sequences);

  void Truncate(Sequence& seq, int64_t length);
  void Release(Sequence& seq);
  // With no position, the child is all of the parent, and has its window however short it is.
  Sequence Fork(const Sequence& parent, std::optional<int64_t> position);
  void Commit(Sequence& seq, int64_t leaf);
  void EndBlock(PageId page) { pool_.set_ends_block(page, true); }

  // A sequence on the cached pages that `tokens` starts with, leaving at least one token over.
  Sequence Reuse(std::span<const int64_t> tokens, std::string_view salt);
  void Publish(const Sequence& seq, std::span<const int64_t> tokens, std::string_view salt);
  void UnpublishAll() { pool_.UnpublishAll(); }

 private:
  int64_t PagesOf(const Sequence& seq, int64_t extra) const;
  PageId PartialPage(const Sequence& seq) const;
  int64_t PlanCopies(std::span<Growth> growths, bool spare_published);
  void Extend(Growth& growth, Filling filling);
  PageId CopyPage(PageId source, int64_t tokens);
  void Slide(Sequence& seq);
  void ReleaseFrom(Sequence& seq, int64_t first_page);

  const CacheConfig& config_;
  TileStore store_;
  PagePool pool_;
  std::function<void(PageId)> on_write_ = [](PageId) {};
  std::vector<Growth*> sharers_;  // scratch
  std::vector<int64_t> tiles_;    // scratch
};

}  // namespace kvffi
