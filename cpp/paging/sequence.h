// One sequence: its pages, and what is known of its tokens. page_table.h says where each one lies.
#pragma once

#include <array>
#include <vector>

#include "paging/holdings.h"
#include "paging/state_pool.h"
#include "paging/tile_states.h"
#include "paging/token_ids.h"
#include "paging/token_tree.h"

namespace kvffi {

// Token counts and positions fit in 32 bits, as TVM's do.
inline constexpr int64_t kMaxTokens = INT32_MAX - 1024;

// A sliding window keeps the first `sinks` tokens and the latest ones, `size` in all.
struct Window {
  int64_t size = 0;  // 0 for none
  int64_t sinks = 0;
  int64_t dropped = 0;  // tokens so far
  int64_t gap = 0;      // slots after the sinks that hold dropped tokens, in pages still held
};

// The pages that sparse attention last read in one layer.
struct PageChoice {
  int64_t length = 0;          // of the sequence when they were picked; 0 if there is no choice
  int64_t read_length = 0;     // of the sequence when they were last read
  std::vector<int32_t> picks;  // [unit, pick], weakest first, counted from the first candidate
  std::vector<int32_t> read;   // [unit, page]: places among the sequence's pages, ascending
  std::vector<float> shares;   // [query head]: of the attention mass, if it was measured
};

// What retrieval notes about a sequence. A backend fills it in, and paging only cuts it.
struct RetrievalState {
  std::vector<float> importance;    // [token, layer, query head]; missing tokens have none
  std::vector<PageChoice> choices;  // by layer, or empty
  // [layer][page], or empty: a hash of which tokens are the page's most important, so that they
  // need not be ranked at every step. It is 0, or missing, once their importance has changed.
  std::vector<std::vector<uint64_t>> anchor_tags;

  void SetImportance(std::vector<float> values) {
    importance = std::move(values);
    anchor_tags.clear();
  }

  // Null if the last of `length` tokens read every page.
  const PageChoice* LastChoice(int64_t layer, int64_t length) const {
    const bool chose = !choices.empty() && length > 0 && choices[layer].read_length == length;
    return chose ? &choices[layer] : nullptr;
  }
};

// A step of fewer tokens counts as decoding, or as checking a draft.
inline constexpr int64_t kLeastPromptStep = 16;

// The lengths at which a later prompt is likely to part from this sequence; see freeing_groups.cc
// and policies/states.h.
struct Checkpoints {
  int64_t first_prompt = 0;
  int64_t latest_prompt = 0;
  int64_t shared = 0;  // as far as the prefix index knew its prompt

  std::array<int64_t, 3> all() const { return {first_prompt, latest_prompt, shared}; }
  void NoteStep(int64_t old_length, int64_t count);
};

// The ids of a sequence's first tokens, as traced from a model's calls; see tvm/engine_store.h.
// Unlike TokenIds, which a caller states, they are certain, so the cache publishes them by itself.
struct TracedIds {
  std::vector<int64_t> ids;
  int64_t published = 0;  // how many of them have been

  int64_t size() const { return std::ssize(ids); }
  void CutTo(int64_t length) {
    ids.resize(std::min(size(), length));
    published = std::min(published, length);
  }
};

struct KeptPage {
  int32_t place;  // among the sequence's pages
  PageId page;
  uint64_t version;  // see PagePool::Keep
};

// A sequence's pages in one layer group.
struct PageList {
  std::vector<PageId> pages;
  // The tokens before this are freed. Their pages are kNoPage, but for the one that also has token
  // `first`.
  int64_t first = 0;
  std::vector<KeptPage> kept;  // among the freed ones, by place
  // While the sequence grows: the shared page that its last one was copied from, held for an undo.
  PageId copied_from = kNoPage;
  Tail tail = {};

  bool HasWholePage(int64_t place, int64_t page_size) const {
    return pages[place] != kNoPage && (place != first / page_size || first % page_size == 0);
  }
};

struct StateCheckpoint : StatesAt {
  bool is_lasting = false;  // the sequence started from it or was loaded with it, so never drops it
};

// A sequence's sets of recurrent states; see states.cc.
struct SequenceStates {
  // Held. It lies before the sequence's end if the last tokens came without their states.
  StatesAt latest;
  std::vector<StatesAt> rollbacks;           // held at the caller's wish, by length
  std::vector<StateCheckpoint> checkpoints;  // claimed, by length

  StatesAt LastUpTo(int64_t length) const {
    if (latest.length <= length) return latest;
    StatesAt last;
    for (const StatesAt& own : rollbacks) last = own.length <= length ? own : last;
    for (const StateCheckpoint& own : checkpoints) {
      if (last.length < own.length && own.length <= length && own.exists()) last = own;
    }
    return last;
  }
  bool Has(int64_t length) const { return LastUpTo(length).length == length; }
};

struct Sequence {
  std::vector<PageList> groups;
  SequenceStates states;
  int64_t length = 0;         // tokens held
  int64_t sealed_length = 0;  // up to here, Paging::SealAndSlide has done its work
  int64_t cut_to = kNoLimit;  // the least length that it was cut to since a reader last reset this
  Window window;
  TokenTree tree;  // the last tree.size() tokens
  Spans spans;
  TokenIds ids;  // dropped tokens included, and the rest of a prompt that is being computed
  Checkpoints checkpoints;
  int64_t pinned_length = kNoLimit;  // pages are freed as if it were no longer than this
  RetrievalState retrieval;
  TracedIds traced;
  Arrival arrival = Arrival::kRows;  // of the tokens after `sealed_length`
  bool popped = false;               // through TVM's protocol, since it last grew

  // Three *marks* on the tokens. From this index on, they may differ from what the model would
  // compute, so none is published.
  int64_t exact_length = kNoLimit;
  int64_t loaded_length = 0;  // up to here, tokens came from a snapshot or a store
  // Tokens from here on have turned out to be wrong, so that no step may follow them.
  int64_t usable_length = kNoLimit;

  void MarkInexact(int64_t from) {
    if (from < length) exact_length = std::min(exact_length, from);
  }
  // After the sequence has been cut. What is left of a span has seen tokens that are gone.
  void ForgetMarksPastEnd() {
    MarkInexact(spans.Before(length));
    spans.CutTo(length);
    ids.CutTo(length + window.dropped);
    traced.CutTo(length);
    if (exact_length >= length) exact_length = kNoLimit;
    if (usable_length >= length) usable_length = kNoLimit;
    loaded_length = std::min(loaded_length, length);
  }
  // How many leading tokens a later prompt may reuse.
  int64_t num_publishable() const {
    return std::min(exact_length, window.dropped > 0 ? window.sinks : committed());
  }
  // As a sliding sequence drops tokens, its first ones come back into the layers' windows.
  bool may_free() const { return window.size == 0; }
  // The length that its groups free pages for, once it has `reached` tokens.
  int64_t FreeingLength(int64_t reached) const {
    return may_free() ? std::min(reached, pinned_length) : 0;
  }
  int64_t committed() const { return length - tree.size(); }
  int64_t end_offset() const { return length + window.gap; }
  // Tokens that the window will drop at the next Paging::SealAndSlide.
  int64_t excess() const {
    return window.size > 0 && tree.empty() ? std::max<int64_t>(0, length - window.size) : 0;
  }
};

class SequenceHoldings final : public Holdings {
 public:
  explicit SequenceHoldings(const Sequence& seq) : seq_(seq) {}

  // If `end` lies among freed tokens, the result exceeds it, which forbids any cut there.
  int64_t HeldFrom(int32_t group, int64_t floor, int64_t /*end*/) const override {
    return std::max(floor, seq_.groups[group].first);
  }
  // A length past the end counts as having states, since a later step can end there.
  int64_t LastStates(int32_t /*group*/, int64_t length) const override {
    return length > seq_.length ? length : seq_.states.LastUpTo(length).length;
  }

 private:
  const Sequence& seq_;
};

}  // namespace kvffi
