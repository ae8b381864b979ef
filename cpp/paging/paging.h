// What sequences do to pages: grow, shrink, share, slide and publish.
//
// It deals in integers only, takes no lock and checks no argument. By the time a call returns, the
// PageStore has been given its edits. A call that raises has changed nothing, and only those that
// say so can.
#pragma once

#include <functional>
#include <list>
#include <optional>

#include "paging/backlog.h"
#include "paging/page_pool.h"
#include "paging/policies/full.h"
#include "paging/policies/states.h"
#include "paging/sequence.h"
#include "paging/tile_states.h"

namespace kvffi {

struct PagingConfig {
  // Layers of one shape and policy share a pool, and a sequence has a list of pages in each.
  struct Group {
    int64_t num_pages;
    bool quantized;
    Policy policy = std::make_shared<FullPolicy>();
  };

  int64_t page_size;
  std::vector<Group> groups;  // the full ones first, and at least one of those
  int64_t importance_per_token = 0;
  bool constant_prefix_hash = false;
};

// Tokens being added to a sequence.
//
// In a quantized group, a record that they fill whole is marked as sealed at once, and so must be
// written in one go. The others are opened, as are all of a tree's, whose tokens may still move,
// and the rotated records that keep exact tokens.
struct Growth {
  Sequence* seq;
  int64_t count;
  std::span<const int64_t> parents = {};  // for a tree; read by Paging::Grow only
  int64_t overwrite = 0;  // the tokens before them in their first record, if those are written anew
  int64_t old_length = 0;  // set by Paging::Grow
  // Empty, or for each group the first token that will be written. Past the old length it must
  // start a record, in a group that frees pages, which then frees all tokens before it.
  std::span<const int64_t> firsts = {};
  bool continues_span = false;  // as a snapshot's tokens may; otherwise an unfinished span is cut
  bool writes_states = false;   // as a step does, of the recurrent states after its tokens
  StatesAt states = {};         // where it is to write them; set by Paging::Grow
  Arrival arrival = Arrival::kRows;
};

// For a part of a sharded cache, whose hit must be one that the other parts can have too.
struct HitLimits {
  int64_t length = kNoLimit;
  int64_t shared = kNoLimit;  // as in Checkpoints
};

class Paging {
 public:
  Paging(const PagingConfig& config, PageStore& store);
  Paging(const Paging&) = delete;
  Paging& operator=(const Paging&) = delete;

  int64_t page_size() const { return page_size_; }
  int32_t num_groups() const { return static_cast<int32_t>(groups_.size()); }
  const PagePool& pool(int32_t group) const { return groups_[group].pool; }
  int64_t num_open_buffers(int32_t group) const { return groups_[group].tiles.num_buffers(); }
  const Policies& policies() const { return policies_; }
  const PrefixIndex& index() const { return index_; }
  int64_t num_evicted() const { return num_evicted_; }
  // Valid until the sequence changes.
  PageTable TableOf(const Sequence& seq, int32_t group) const;
  // Whether the sequence can be forked at this length, be cut to it, and go on from it.
  bool CanResumeAt(const Sequence& seq, int64_t length) const {
    return kvffi::CanResumeAt(policies_, SequenceHoldings(seq), length);
  }

  // The longest such length, up to `length`.
  int64_t LongestResumable(const Sequence& seq, int64_t length) const {
    return kvffi::LongestResumable(policies_, SequenceHoldings(seq), length);
  }
  // As CanResumeAt, for a caller who has the recurrent states.
  bool HasPagesFor(const Sequence& seq, int64_t length) const {
    return kvffi::CanResumeAt(std::span(policies_).first(groups_.size()), SequenceHoldings(seq),
                              length);
  }

  // These three make a sequence, which must be released in the end. They may run out of memory.
  Sequence Start() const;
  // With no position, the child is all of the parent, and has its window however short it is.
  Sequence Fork(const Sequence& parent, std::optional<int64_t> position);
  // Starts on the longest cached prefix of `tokens` that can resume, short of their last token. A
  // group that frees pages also takes the cached pages of its margin.
  Sequence Reuse(std::span<const int64_t> tokens, std::string_view salt, HitLimits limits = {});
  void Release(Sequence& seq);

  // Lengthens all the sequences, with pages that are theirs alone. It may run out of memory, or
  // raise CacheFullError. Each growth must then be undone, last to first, or confirmed.
  void Grow(std::span<Growth> growths);
  void Undo(const Growth& growth);
  void Confirm(const Growth& growth);

  // Once a sequence's tokens are final, which a tree's are not: seals its full records, slides its
  // window and frees what its groups no longer need. `max_spares` is for
  // TileStates::LimitSpares.
  void SealAndSlide(Sequence& seq, int64_t max_spares);
  void Seal(Sequence& seq, int64_t max_spares);  // only seals
  void FreeBefore(Sequence& seq, int32_t group, int64_t first, int64_t written);
  void Truncate(Sequence& seq, int64_t length);
  // Keeps the path from the root of the sequence's tree to `leaf`, or nothing for -1.
  void Commit(Sequence& seq, int64_t leaf);
  void EndBlock(PageId page) { groups_[0].pool.set_ends_block(page, true); }

  // Offers the full pages that `tokens` covers to Reuse. It may run out of memory.
  void Publish(Sequence& seq, std::span<const int64_t> tokens, std::string_view salt);
  void UnpublishAll();
  // The ids of up to `limit` first tokens: those that the sequence was told, and then those of its
  // pages that another sequence has published. It may run out of memory.
  std::vector<int64_t> KnownIds(const Sequence& seq, int64_t limit) const;
  // Lets the memory of all free pages go back to the system.
  void DiscardFree();

  // states.cc. EnableStates is called once, while no sequence or prefix has a token, and the others
  // only afterwards. It and ReserveStates may raise.
  void EnableStates(int64_t max_checkpoints, int64_t record_tokens, StateMemory& memory);
  // Makes sure that `count` sets can be taken from the pool, and adopted by the sequence.
  void ReserveStates(Sequence& seq, int64_t count);
  // Makes a set that was just written the sequence's latest, and takes over the caller's hold.
  void AdoptStates(Sequence& seq, StatesAt latest, bool is_lasting);
  // Holds the latest set as one of the sequence's rollbacks, of which it keeps the last `most`. It
  // may run out of memory.
  void KeepRollback(Sequence& seq, int64_t most);
  // Gives a sequence that has no rollbacks those of a shorter one with the same first tokens.
  void ShareRollbacks(const Sequence& shorter, Sequence& seq);
  StatePool& state_pool() { return *states_; }
  const StatePolicy& state_policy() const { return *state_policy_; }

  // A new backlog has all that is published so far. It may run out of memory.
  Backlog& AddBacklog();
  void RemoveBacklog(const Backlog& backlog);
  // A sequence that has only the pages around tokens [begin, end), to be read and then returned.
  // None if they were evicted, though a group that frees pages may lack them. It has the recurrent
  // states at `end` if the prefix does. It may run out of memory.
  std::optional<Sequence> Borrow(const TakenPrefix& prefix, int64_t begin, int64_t end);
  void Return(const Sequence& borrowed);
  // Called before a lent page is freed or overwritten. It returns once nobody reads it any more.
  std::function<void()> await_borrowers;

 private:
  struct Group {
    PagePool pool;
    TileStates tiles;
  };

  bool IsFull(int32_t group) const { return group < num_full_groups_; }
  // Calls visit(pool, page) for each page that the sequence lists.
  template <typename Visit>
  void ForEachPage(const Sequence& seq, const Visit& visit) {
    for (int32_t group = 0; group < num_groups(); ++group) {
      for (const PageId page : seq.groups[group].pages) {
        if (page != kNoPage) visit(groups_[group].pool, page);
      }
    }
  }

  // paging.cc
  int64_t NumPages(const Sequence& seq, int64_t extra = 0) const {
    return CeilDiv(seq.end_offset() + extra, page_size_);
  }
  PageId PartialPage(const Sequence& seq, int32_t group) const;
  int64_t ImportanceOffset(const Sequence& seq, int64_t index) const;
  int64_t FirstNewPlace(const Growth& growth, int32_t group) const;
  void Reserve(std::span<Growth> growths);
  int64_t PlanCopies(std::span<Growth> growths, int32_t group, bool copy_published);
  void Extend(const Growth& growth, int32_t group);
  PageId CopyPage(int32_t group, PageId source, int64_t tokens, const Tail& tail = {});
  void Slide(Sequence& seq);
  void DiscardIdle(int32_t group);

  // freeing_groups.cc
  int64_t FirstKept(const Sequence& seq, int32_t group, int64_t length) const {
    return policies_[group]->FirstKept(length, page_size_, seq.spans);
  }
  bool IsAtCheckpoint(const Sequence& seq, int32_t group, int64_t place) const;
  int64_t MostKeptPages(int32_t group, int64_t length) const;
  PageId FindKept(const PageList& list, int32_t group, int64_t place) const;
  void DropKept(Sequence& seq, int32_t group);
  void FollowCut(Sequence& seq, int32_t group);
  void FreeBehind(Sequence& seq);
  void AttachPage(Sequence& seq, int32_t group, int64_t place, EntryId entry);

  // states.cc
  void DropCheckpoints(Sequence& seq);
  void CutStates(Sequence& seq);
  void ShareStates(Sequence& child);
  void AttachStates(const Sequence& seq, int64_t length, EntryId entry);

  // prefix_caching.cc
  bool IsPublished(int32_t group, PageId page) const {
    return index_.EntryOf(group, page) != kNoEntry;
  }
  PageId TakePage(int32_t group);
  void Evict(int32_t group, PageId page);
  void ReleasePage(int32_t group, PageId page);
  void FreePage(int32_t group, PageId page);
  void Withdraw(int32_t group, PageId page);
  void Unpublish(EntryId entry);
  PageList LastPagesOf(std::span<const EntryId> chain, int32_t group, int64_t floor) const;
  EntryId PublishNew(const Sequence& seq, int64_t place, const PrefixKey& key);
  bool AreEqual(int32_t group, PageId a, PageId b) const;
  void JoinEntry(EntryId entry, int32_t group, PageId& page);
  void AwaitBorrowers(int32_t group, PageId page) const {
    if (pool(group).is_lent(page)) await_borrowers();
  }

  const int64_t page_size_;
  const int64_t importance_per_token_;
  PageStore& store_;
  EditQueue edits_;
  std::vector<Group> groups_;
  Policies policies_;
  int32_t num_full_groups_ = 0;
  std::unique_ptr<StatePool> states_;
  const StatePolicy* state_policy_ = nullptr;
  PrefixIndex index_;
  std::list<Backlog> backlogs_;
  int64_t num_evicted_ = 0;
  std::vector<Sequence*> sharers_;  // scratch
};

}  // namespace kvffi
