// A policy says which tokens a group of layers needs, and so which pages it may free. It only
// answers questions: paging does the work, and holdings.h combines the answers of all groups.
//
// Each kind of group is one subclass in this folder. CacheConfig::PolicyOf chooses among those
// that have pages, and Paging::EnableStates adds the other.
#pragma once

#include <memory>

#include "paging/reach.h"
#include "paging/spans.h"

namespace kvffi {

// A group that frees pages keeps enough of them for a sequence to go back by this many tokens.
inline constexpr int64_t kMarginTokens = 256;
// A hit that would end inside a bidirectional span falls back to its start, by up to this much.
inline constexpr int64_t kMostSpanTokens = 2048;

// The tokens of a store's entry: whole records, and few, since a hit recomputes what follows.
constexpr int64_t EntryTokens(int64_t record_tokens) { return RoundUp(32, record_tokens); }

class Holdings;

class GroupPolicy {
 public:
  explicit GroupPolicy(int64_t record_tokens = kTileTokens) : record_tokens_(record_tokens) {}
  virtual ~GroupPolicy() = default;

  int64_t record_tokens() const { return record_tokens_; }
  int64_t entry_tokens() const { return EntryTokens(record_tokens_); }

  // If not, a group with pages is *full*: a sequence or a published prefix has all of its tokens
  // there.
  virtual bool frees_pages() const = 0;
  // To go on from `length`, the group needs the tokens from this one on. It never falls as
  // `length` grows.
  virtual int64_t FirstNeeded(int64_t length) const = 0;
  // About how many tokens that is at most, in a group that frees pages.
  virtual int64_t MostNeeded() const = 0;
  // Returns `length` if the group can go on from there with what `holdings` has of it, and
  // otherwise the next shorter length to try. By default it needs just its tokens.
  virtual int64_t StepBack(const Holdings& holdings, int32_t group, int64_t length) const;
  // Whether the group has recurrent states in place of pages. Such a group comes last.
  virtual bool keeps_states() const { return false; }

  // The first token that a sequence of this length keeps: enough to go back by the margin, and
  // from there to where a hit can end, which is the edge of a page or a store's entry, in no span.
  int64_t FirstKept(int64_t length, int64_t page_size = 1, const Spans& spans = {}) const {
    const int64_t edge = std::max<int64_t>(0, length - kMarginTokens);
    int64_t shortest = edge;
    for (const int64_t unit : {page_size, entry_tokens()}) {
      int64_t hit = RoundDown(edge, unit);
      const int64_t least = hit - kMostSpanTokens;
      while (hit >= least && spans.IsInside(hit)) hit -= unit;
      shortest = std::min(shortest, hit >= least ? hit : RoundDown(edge, unit));
    }
    return RoundDown(RoundDown(FirstNeeded(shortest), entry_tokens()), page_size);
  }
  // A bound on the pages from there to the sequence's end, if a span takes up to `span_tokens`.
  int64_t MostPages(int64_t page_size, int64_t span_tokens = 0) const {
    return (MostNeeded() + kMarginTokens + span_tokens + 2 * entry_tokens()) / page_size + 3;
  }

 private:
  int64_t record_tokens_;
};

using Policy = std::shared_ptr<const GroupPolicy>;
using Policies = std::vector<Policy>;  // by group

}  // namespace kvffi
