// Runs seeded random histories on Paging with recurrent states, against a plain model: a sequence
// is a list of ids, and its state a hash of them. Each new state is computed from the stored one,
// so a wrong set after a hit, a pop or a fork shows. It takes the number of histories.
#include <list>
#include <set>
#include <stdexcept>

#include "paging/policies/window.h"
#include "random_histories.h"

namespace kvffi {

namespace {

using Ids = std::vector<int64_t>;

int64_t Hash(std::span<const int64_t> ids, int64_t state = 0) {
  for (const int64_t id : ids) state = After(state, id);
  return state;
}

// One number for each set.
class ToyStates final : public StateMemory {
 public:
  explicit ToyStates(std::mt19937& random) : random_(random) {}

  int64_t Read(StatesAt states) const { return states.set ? numbers_.at(states.set->id) : 0; }
  void Write(StatesAt states, int64_t number) { numbers_.at(states.set->id) = number; }
  int64_t num_resident() const { return std::ssize(numbers_) - std::ranges::count(numbers_, -1); }

  void Reserve(int64_t count) override {
    if (count > std::ssize(numbers_) && random_() % 8 == 0) throw std::bad_alloc();
    numbers_.resize(std::max(count, std::ssize(numbers_)), -1);
  }
  void Discard(int32_t id) noexcept override { numbers_[id] = -1; }

 private:
  std::mt19937& random_;
  Ids numbers_;
};

struct Live {
  Sequence seq;
  Ids ids;
  Ids prompt = {};     // which `ids` is on the way to, or has been
  Ids rollbacks = {};  // lengths to which it must be able to return
};

class History {
 public:
  explicit History(int seed)
      : random_(seed),
        is_roomy_(seed % 3 == 0),
        config_(RandomConfig()),
        store_(config_, random_),
        sets_(random_),
        paging_(config_, store_) {
    paging_.EnableStates(is_roomy_ ? 1000 : Below(6), kTileTokens, sets_);
    paging_.await_borrowers = [] {};
  }

  void Run() {
    for (int i = 0; i < 60; ++i) {
      const int64_t move = live_.empty() ? 0 : Below(14);
      if (move < 2) Add();
      if (move >= 2 && move < 8) Step();
      if (move >= 8) Change(move, std::next(live_.begin(), Below(std::ssize(live_))));
      if (Below(6) == 0) Spill();
      Check();
    }
    if (loan_) paging_.Return(*loan_);
    for (Live& live : live_) paging_.Release(live.seq);
    paging_.UnpublishAll();
    paging_.DiscardFree();
    REQUIRE(pool().num_used() == 0 && pool().num_cached() == 0 && sets_.num_resident() == 0);
  }

 private:
  int64_t Below(int64_t count) { return static_cast<int64_t>(random_() % count); }
  StatePool& pool() { return paging_.state_pool(); }
  int64_t unit() const { return paging_.state_policy().unit(); }

  PagingConfig RandomConfig() {
    const int64_t page_size = std::array{1, 16, 16, 48, 64}[Below(5)];
    const int64_t pages = (is_roomy_ ? 40000 : 600 + Below(2000)) / page_size;
    PagingConfig config = {page_size, {{pages, false}}};
    if (!is_roomy_ && Below(3) == 0) {
      config.groups.push_back({pages, false, std::make_shared<WindowPolicy>(Reach{.window = 30})});
    }
    return config;
  }

  // Nearly all texts are one text, so that prefixes are shared.
  void AddText(Ids& ids, int64_t count) {
    while (count-- > 0) ids.push_back(Below(300) == 0 ? 1 : 0);
  }

  void Add() {
    Ids prompt;
    AddText(prompt, 1 + Below(500));
    const Live& live = live_.emplace_back(Live{paging_.Reuse(prompt, ""), prompt, prompt});
    live_.back().ids.resize(live.seq.length);
    seen["hits"] += live.seq.length > 0 ? 1 : 0;
    seen["hits that fall back"] += live.seq.length + unit() <= live.seq.checkpoints.shared ? 1 : 0;
    for (const Ids& end : published_ends_) {
      const bool leads = end.size() < prompt.size() && std::ranges::equal(end, Head(prompt, end));
      REQUIRE(!leads || live.seq.length >= std::ssize(end));
      seen["hits that must be"] += leads ? 1 : 0;
    }
  }

  static std::span<const int64_t> Head(const Ids& ids, const Ids& shorter) {
    return std::span(ids).first(shorter.size());
  }

  // As a host does: the prompt up to its next checkpoint, and then an answer in small steps.
  Ids NextTokens(const Live& live) {
    const int64_t length = live.seq.length;
    if (const int64_t end = std::ssize(live.prompt); length < end) {
      const int64_t stop = paging_.state_policy().NextCheckpoint(live.seq, end).value_or(end);
      REQUIRE(length < stop && (stop == end || stop % unit() == 0));
      return {live.prompt.begin() + length, live.prompt.begin() + stop};
    }
    Ids ids;
    AddText(ids, Below(2) == 0 ? 1 + Below(20) : unit() - length % unit());
    return ids;
  }

  void Step() {
    std::vector<std::pair<Live*, Ids>> batch;
    std::vector<Growth> growths;
    for (Live& live : live_) {
      if (Below(3) == 0) continue;
      const Ids& ids = batch.emplace_back(&live, NextTokens(live)).second;
      growths.push_back({.seq = &live.seq, .count = std::ssize(ids), .writes_states = true});
    }
    try {
      paging_.Grow(growths);
    } catch (const std::exception& error) {
      ++seen[dynamic_cast<const std::bad_alloc*>(&error) ? "out of memory" : "full"];
      return;
    }
    for (size_t i = 0; i < batch.size(); ++i) {
      const int64_t before = sets_.Read(growths[i].seq->states.latest);
      sets_.Write(growths[i].states, Hash(batch[i].second, before));
    }
    if (Below(5) == 0) {
      for (size_t i = growths.size(); i-- > 0;) paging_.Undo(growths[i]);
      return;
    }
    for (size_t i = 0; i < batch.size(); ++i) {
      auto& [live, ids] = batch[i];
      paging_.Confirm(growths[i]);
      paging_.SealAndSlide(live->seq, 0);
      live->ids.insert(live->ids.end(), ids.begin(), ids.end());
    }
  }

  static void Cut(Live& live, int64_t length) {
    live.ids.resize(length);
    live.prompt.clear();
    std::erase_if(live.rollbacks, [&](int64_t own) { return own > length; });
  }

  void Change(int64_t move, std::list<Live>::iterator live) {
    Sequence& seq = live->seq;
    const int64_t place = paging_.LongestResumable(seq, Below(seq.length + 1));
    if (move == 8) {
      paging_.Release(seq);
      live_.erase(live);
    } else if (move == 9) {
      seen["pops to a checkpoint"] += place > 0 && place < seq.length ? 1 : 0;
      paging_.Truncate(seq, place);
      Cut(*live, place);
    } else if (move == 10) {
      seen["forks at a checkpoint"] += place > 0 && place < seq.length ? 1 : 0;
      Cut(live_.emplace_back(Live{paging_.Fork(seq, place), live->ids, {}, live->rollbacks}),
          place);
    } else if (move == 11) {
      paging_.KeepRollback(seq, /*most=*/2);
      std::erase(live->rollbacks, seq.length);
      live->rollbacks.push_back(seq.length);
      if (live->rollbacks.size() > 2) live->rollbacks.erase(live->rollbacks.begin());
    } else {
      paging_.Publish(seq, live->ids, "");
      if (is_roomy_ && seq.length % unit() == 0) published_ends_.push_back(live->ids);
    }
  }

  // A store's writer borrows the set of a published checkpoint, or gives it back.
  void Spill() {
    if (loan_) return paging_.Return(*std::exchange(loan_, std::nullopt));
    const Ids zeros(600);
    const TakenPrefix prefix =
        TakenPrefix::Of(paging_.index(), paging_.policies(), paging_.index().FindChain(zeros, ""));
    if (prefix.parts.empty() || prefix.parts.back().group != paging_.num_groups()) return;
    loan_ = paging_.Borrow(prefix, prefix.parts.back().begin, prefix.parts.back().end);
    REQUIRE(loan_->states.latest.length == prefix.parts.back().end);
  }

  void Check() {
    std::map<const StateSet*, int32_t> holders;
    for (const auto& [seq, ids, prompt, rollbacks] : live_) {
      REQUIRE(seq.length == std::ssize(ids) && paging_.CanResumeAt(seq, seq.length));
      int64_t count = 0;
      for (int64_t length = seq.length; length > 0; --length, ++count) {
        const StatesAt states = seq.states.LastUpTo(length);
        REQUIRE(states.length == length || !paging_.CanResumeAt(seq, length));
        length = states.length;
        REQUIRE(sets_.Read(states) == Hash(std::span(ids).first(length)));
      }
      REQUIRE(count <= 10);
      for (const int64_t length : rollbacks) REQUIRE(seq.states.Has(length));
      ++holders[seq.states.latest.set];
      for (const StatesAt& rollback : seq.states.rollbacks) ++holders[rollback.set];
    }
    holders.erase(nullptr);
    for (const auto& [set, count] : holders) REQUIRE(set->holders == count);
    const bool is_loan_evicted = loan_ && !loan_->states.latest.exists();
    REQUIRE(pool().num_used() == std::ssize(holders) + (is_loan_evicted ? 1 : 0));
    REQUIRE(pool().num_cached() <= pool().max_cached());
    if (!loan_) return;
    REQUIRE(sets_.Read(loan_->states.latest) == Hash(Ids(loan_->length)));
    seen["evicted while lent"] += is_loan_evicted ? 1 : 0;
  }

  std::mt19937 random_;
  const bool is_roomy_;  // nothing is evicted
  const PagingConfig config_;
  ToyStore store_;
  ToyStates sets_;
  Paging paging_;
  std::list<Live> live_;
  std::vector<Ids> published_ends_;  // prefixes whose checkpoints the index must have
  std::optional<Sequence> loan_;
};

}  // namespace
}  // namespace kvffi

int main(int /*argc*/, char** argv) { kvffi::RunHistories<kvffi::History>(std::atoi(argv[1])); }
