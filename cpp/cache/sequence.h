// One sequence: its pages, and where in them each token lies.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "cache/prefix_index.h"
#include "cache/sequence_link.h"
#include "cache/token_tree.h"

namespace kvffi {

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

inline constexpr int64_t kNoLimit = INT64_MAX;

struct Sequence {
  std::vector<PageId> pages;
  int64_t length = 0;          // tokens held; an *index* counts among these
  int64_t unsettled_from = 0;  // the index from which Pages::Settle has work to do
  Window window;
  TokenTree tree;                 // the last tree.size() tokens
  std::vector<float> importance;  // [token, layer, query head]; missing tokens have none
  std::vector<PageChoice> choices;
  bool popped = false;  // through TVM's protocol, since it last grew

  // Tokens from this index on may differ from what the model would compute, so none is published.
  int64_t exact_length = kNoLimit;
  int64_t loaded_length = 0;  // up to here, tokens came from a snapshot or a store
  // Loaded tokens from here on have turned out to be wrong, so that no step may follow them.
  int64_t usable_length = kNoLimit;

  // Tokens from `awaited_from` on were reserved for data from elsewhere, which these layers lack.
  int64_t awaited_from = 0;
  std::vector<bool> awaited_layers;
  std::shared_ptr<SequenceLink> link;

  const void* user = nullptr;  // the thread whose step, save or load has it

  // Null if the last token read every page.
  const PageChoice* LastChoice(int64_t layer) const {
    const bool chose = !choices.empty() && length > 0 && choices[layer].read_length == length;
    return chose ? &choices[layer] : nullptr;
  }
  void MarkInexact(int64_t from) {
    if (from < length) exact_length = std::min(exact_length, from);
  }
  // After the sequence has been cut.
  void ForgetMarksPastEnd() {
    if (exact_length >= length) exact_length = kNoLimit;
    if (usable_length >= length) usable_length = kNoLimit;
    loaded_length = std::min(loaded_length, length);
  }
  // How many leading tokens a later prompt may reuse.
  int64_t publishable() const {
    return std::min(exact_length, window.dropped > 0 ? window.sinks : committed());
  }
  int64_t committed() const { return length - tree.size(); }
  // Where a token lies among the slots of the sequence's pages.
  int64_t Offset(int64_t index) const { return index < window.sinks ? index : index + window.gap; }
  int64_t end_offset() const { return length + window.gap; }
  int64_t Slot(int64_t offset, int64_t page_size) const {
    return pages[offset / page_size] * page_size + offset % page_size;
  }
};

// Consecutive tokens in one tile.
struct Run {
  int64_t index;  // of the first
  int64_t tile;
  int begin;  // lanes
  int end;

  int64_t size() const { return end - begin; }
};

template <typename Visit>
void ForEachRun(const Sequence& seq, int64_t page_size, int64_t begin, int64_t end,
                const Visit& visit) {
  while (begin < end) {
    const bool in_sinks = begin < seq.window.sinks && seq.window.gap > 0;
    const int64_t stop = in_sinks ? std::min(end, seq.window.sinks) : end;
    const PageId* page = &seq.pages[seq.Offset(begin) / page_size];
    for (int64_t within = seq.Offset(begin) % page_size; begin < stop;) {
      const auto slot = static_cast<uint64_t>(*page * page_size + within);
      const auto lane = static_cast<int>(slot % kTileTokens);
      const int64_t size = std::min({kTileTokens - lane, page_size - within, stop - begin});
      visit(Run{begin, static_cast<int64_t>(slot / kTileTokens), lane,
                lane + static_cast<int>(size)});
      begin += size;
      within += size;
      if (within == page_size) {
        within = 0;
        ++page;
      }
    }
  }
}

}  // namespace kvffi
