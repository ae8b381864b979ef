// Runs seeded random histories on Paging, with no kernel and no FFI, against a naive model: each
// sequence is a plain list of numbers. It takes the number of histories.
#include <list>
#include <set>
#include <stdexcept>

#include "paging/policies/window.h"
#include "paging/step_plan.h"
#include "random_histories.h"

namespace kvffi {

namespace {

using Numbers = std::vector<int64_t>;

struct Model {
  Numbers ids;
  Numbers numbers;
  Numbers parents;  // of the last tokens, if they are a tree
  int64_t window = 0;
  int64_t sinks = 0;
  bool slid = false;
  std::vector<bool> inside = {};  // whether each token is in one span with the next
  int64_t exact = kNoLimit;       // from here on, a span was cut
  int64_t findable = 0;           // leading tokens that it has published, and still holds

  int64_t length() const { return std::ssize(ids); }
  int64_t committed() const { return length() - std::ssize(parents); }

  void Add(int64_t id, std::optional<int64_t> parent) {
    const int64_t before = parent ? committed() + *parent : length() - 1;
    const int64_t from = parent && *parent < 0 ? committed() - 1 : before;
    numbers.push_back(After(from < 0 ? 0 : numbers[from], id));
    ids.push_back(id);
    inside.push_back(false);
    if (parent) parents.push_back(*parent);
  }

  // The last `count` tokens see one another, so their numbers depend on them all.
  void JoinLast(int64_t count) {
    for (int64_t i = length() - count; i < length() - 1; ++i) {
      numbers[i] = After(numbers[i], numbers.back());
      inside[i] = true;
    }
  }

  void Cut(int64_t new_length) {
    int64_t whole = new_length;
    while (whole > 0 && inside[whole - 1]) inside[--whole] = false;
    exact = whole < new_length ? std::min(exact, whole) : exact < new_length ? exact : kNoLimit;
    inside.resize(new_length);
    parents.resize(std::max<int64_t>(0, new_length - committed()));
    ids.resize(new_length);
    numbers.resize(new_length);
    findable = std::min(findable, new_length);
  }

  void Slide() {
    if (window == 0 || length() <= window || !parents.empty()) return;
    for (Numbers* list : {&ids, &numbers}) {
      list->erase(list->begin() + sinks, list->end() - (window - sinks));
    }
    inside.resize(window);
    findable = std::min(findable, sinks);
    slid = true;
    ++seen["slides"];
  }
};

struct Live {
  Sequence seq;
  Model model;
};

class History {
 public:
  explicit History(int seed)
      : random_(seed),
        has_windows_(seed % 3 == 1),
        has_spans_(seed % 4 == 3),
        scale_(has_windows_ ? 5 : 1),
        config_(RandomConfig()),
        store_(config_, random_),
        paging_(config_, store_) {
    paging_.await_borrowers = [this] {
      CheckLoan();
      seen["waits for a borrower"] += std::exchange(is_copying_, false) ? 1 : 0;
    };
  }

  void Run() {
    for (int i = 0; i < 60; ++i) {
      const int64_t move = live_.empty() ? 0 : Below(16);
      if (move < 2) Add();
      if (move >= 2 && move < 8) Step();
      if (move >= 8) Change(move, std::next(live_.begin(), Below(std::ssize(live_))));
      if (current_seed % 2 == 0 && i >= 10 && Below(3) == 0) Spill();
      Check();
      CheckLoan();
    }
    if (backlog_ != nullptr) CheckFlush();
    for (Live& live : live_) paging_.Release(live.seq);
    paging_.UnpublishAll();
    for (int32_t group = 0; group < paging_.num_groups(); ++group) {
      REQUIRE(paging_.pool(group).num_free() == config_.groups[group].num_pages);
      REQUIRE(paging_.num_open_buffers(group) == 0);
    }
    seen["evictions"] += paging_.num_evicted();
  }

 private:
  int64_t Below(int64_t count) { return static_cast<int64_t>(random_() % count); }

  PagingConfig RandomConfig() {
    PagingConfig config = {std::array{1, 5, 16, 16, 48}[Below(5)], {}, 0, Below(4) == 0};
    const bool is_rotated = current_seed % 5 == 2;
    if (is_rotated) config.page_size = rotated::kTokens * (1 + Below(4) / 3);
    const int64_t record = is_rotated ? rotated::kTokens : kTileTokens;
    for (int64_t groups = 1 + Below(3); groups > 0; --groups) {
      config.groups.push_back(
          {(150 + Below(200)) * scale_ * scale_ * (is_rotated ? 3 : 1) / config.page_size + 1,
           config.page_size % kTileTokens == 0 && (is_rotated || Below(2) == 0),
           std::make_shared<FullPolicy>(record)});
    }
    for (int64_t groups = has_windows_ ? 1 + Below(2) : 0; groups > 0; --groups) {
      const auto size = static_cast<int32_t>(1 + Below(90));
      config.groups.push_back(
          {(500 + Below(1500)) / config.page_size + 1,
           config.page_size % kTileTokens == 0 && Below(2) == 0,
           std::make_shared<WindowPolicy>(
               Below(2) == 0 ? Reach{.window = size} : Reach{.chunk = size}, record)});
    }
    return config;
  }

  // Nearly all texts are one text, so that prefixes are shared.
  int64_t RandomId() { return Below(60 * scale_ * scale_) == 0 ? 1 : 0; }

  // A span has ids of its own, as an image has, and two differ in their last alone.
  void AddText(Model& model, int64_t count) {
    for (const int64_t end = model.length() + count; model.length() < end;) {
      if (!has_spans_ || model.length() % 40 != 7 || end - model.length() < kSpan + 1) {
        model.Add(RandomId(), {});
        continue;
      }
      for (int64_t i = 0; i < kSpan; ++i) model.Add(i < kSpan - 1 ? 2 : 3 + Below(2), {});
      model.JoinLast(kSpan);
    }
  }

  void Add() {
    Model prompt;
    AddText(prompt, Below(100 * scale_ * (has_windows_ ? 2 : 1)));
    Sequence seq = paging_.Reuse(prompt.ids, Below(8) == 0 ? "salt" : "");
    seen["hits"] += seq.length > 0 ? 1 : 0;
    seen["hits at checkpoints"] += seq.groups.back().first > 0 ? 1 : 0;
    seen["hits past spans"] += seq.spans.AnyIn(0, seq.length) ? 1 : 0;
    prompt.Cut(seq.length);
    REQUIRE(prompt.exact == kNoLimit);
    live_.push_back({std::move(seq), prompt});
  }

  void Step() {
    std::vector<Live*> batch;
    std::list<Model> grown;
    std::vector<Growth> growths;
    const bool trees = Below(4) == 0;
    for (Live& live : live_) {
      if (Below(2) == 0 || (!trees && !live.model.parents.empty())) continue;
      Model& model = grown.emplace_back(live.model);
      const int64_t count = 1 + Below(Below(2) == 0 ? 2 : trees ? 50 : 50 * scale_);
      for (int64_t i = 0; trees && i < count; ++i) {
        model.Add(RandomId(), Below(std::ssize(model.parents) + 1) - 1);
      }
      if (!trees) AddText(model, count);
      batch.push_back(&live);
      growths.push_back({&live.seq, count, std::span(model.parents).last(trees ? count : 0)});
    }
    try {
      paging_.Grow(growths);
    } catch (const std::length_error&) {
      ++seen["full"];
      return;
    } catch (const std::bad_alloc&) {
      ++seen["out of memory"];
      return;
    }
    auto model = grown.begin();
    for (const Growth& growth : growths) {
      for (int64_t i = growth.old_length; i < model->length(); ++i) {
        if (model->inside[i]) growth.seq->spans.Add({i, i + 2});
      }
      ++model;
    }
    plan_.Make(paging_, growths, /*count_dropped=*/false);
    model = grown.begin();
    for (const SequencePlan& seq : plan_.sequences) Append(seq, *model++);
    if (Below(5) == 0) {
      for (size_t i = growths.size(); i-- > 0;) paging_.Undo(growths[i]);
      return;
    }
    model = grown.begin();
    for (size_t i = 0; i < growths.size(); ++i) {
      paging_.Confirm(growths[i]);
      batch[i]->model = *model++;
      Finish(*batch[i]);
    }
  }

  // As a backend does, by the plan alone.
  void Append(const SequencePlan& seq, const Model& model) {
    REQUIRE(seq.length() == model.length());
    for (int32_t group = 0; group < paging_.num_groups(); ++group) {
      const PageTable& table = seq.tables[group];
      table.ForEachRun(seq.first_index, seq.length(), [&](const kvffi::Run& run) {
        const bool whole = run.index >= seq.whole_begin && run.index < seq.whole_end;
        const bool may_stay_open = table.record_tokens > kTileTokens && !table.IsSealed(run.tile);
        REQUIRE(may_stay_open ||
                table.IsSealed(run.tile) == (whole && config_.groups[group].quantized));
        for (int64_t i = 0; i < run.size(); ++i) {
          store_.At(group, table.Locate(run.tile))[run.begin + i] = model.numbers[run.index + i];
        }
      });
    }
  }

  void Finish(Live& live) {
    paging_.SealAndSlide(live.seq, /*max_spares=*/Below(3));
    live.model.Slide();
    for (int32_t group = 0; group < paging_.num_groups(); ++group) {
      const int64_t first = paging_.policies()[group]->FirstKept(
          live.seq.length - config_.page_size - (has_spans_ ? kMostSpanTokens : 0));
      REQUIRE(live.model.window > 0 || !live.seq.tree.empty() ||
              live.seq.groups[group].first >= first - config_.page_size);
    }
  }

  void Commit(Live& live) {
    Model& model = live.model;
    const int64_t start = model.committed();
    const int64_t leaf = Below(std::ssize(model.parents) + 1) - 1;
    Numbers path;
    for (int64_t node = leaf; node >= 0; node = model.parents[node]) {
      path.insert(path.begin(), model.ids[start + node]);
    }
    model.Cut(start);
    for (const int64_t id : path) model.Add(id, {});
    paging_.Commit(live.seq, leaf);
    Finish(live);
    ++seen["commits"];
  }

  // A window can resume at this length and at every later one, or at 0.
  int64_t ShortestCut(const Sequence& seq) {
    int64_t least = seq.length;
    for (int64_t stride = 1 << 16; stride > 0; stride /= 2) {
      if (least > stride && paging_.CanResumeAt(seq, least - stride)) least -= stride;
    }
    REQUIRE(paging_.CanResumeAt(seq, least + Below(seq.length - least + 1)));
    REQUIRE(least < 2 || !paging_.CanResumeAt(seq, 1 + Below(least - 1)));
    return least > 1 ? least : 0;
  }

  void Change(int64_t move, std::list<Live>::iterator live) {
    auto& [seq, model] = *live;
    const int64_t least = model.slid ? model.sinks : ShortestCut(seq);
    REQUIRE(least <= model.committed());
    const int64_t place =
        !model.slid && Below(20) == 0 ? 0 : least + Below(model.length() - least + 1);
    if (move == 8) {
      paging_.Release(seq);
      live_.erase(live);
    } else if (move == 9) {
      const bool had_tree = !model.parents.empty();
      paging_.Truncate(seq, place);
      model.Cut(place);
      if (had_tree) Finish(*live);
    } else if (move < 13) {
      const bool salted = Below(8) == 0;
      paging_.Publish(seq, model.ids, salted ? "salt" : "");
      any_salt_ |= salted;
      if (!salted)
        model.findable = std::min(model.exact, model.slid ? model.sinks : model.committed());
    } else if (!model.parents.empty()) {
      Commit(*live);
    } else if (move == 13) {
      Model child = model;
      child.Cut(place);
      child.findable = 0;
      if (place <= model.sinks)
        child = {.ids = child.ids,
                 .numbers = child.numbers,
                 .parents = {},
                 .inside = child.inside,
                 .exact = child.exact};
      live_.push_back({paging_.Fork(seq, place), child});
    } else if (move == 14 && model.window == 0 && least == 0 && !has_spans_ && Below(scale_) == 0) {
      seq.window.size = model.window = 2 + Below(70);
      seq.window.sinks = model.sinks = Below(model.window);
    } else {
      paging_.DiscardFree();
    }
  }

  // One move of a writer: it takes a prefix, borrows some of its pages, or gives either back.
  void Spill() {
    if (backlog_ == nullptr) backlog_ = &paging_.AddBacklog();
    if (loan_) {
      paging_.Return(*std::exchange(loan_, std::nullopt));
    } else if (!taken_) {
      taken_ = backlog_->TakeColdest(/*due_only=*/false);
    } else if (Below(3) == 0) {
      PutBack(Below(std::ssize(taken_->tokens) + 1));
    } else {
      const int64_t end = std::ssize(taken_->tokens);
      loan_ = paging_.Borrow(*taken_, Below(end), end);
      is_copying_ = loan_.has_value();
      ++seen[loan_ ? "loans" : "evicted before the loan"];
    }
  }

  void PutBack(int64_t stored) {
    const Numbers& tokens = taken_->tokens;
    if (taken_->salt.empty()) written_.emplace_back(tokens.begin(), tokens.begin() + stored);
    backlog_->PutBack(*taken_, stored, /*retry=*/true);
    taken_.reset();
  }

  // Until paging has waited for the borrower, the lent pages hold the prefix's tokens.
  void CheckLoan() {
    if (!loan_ || !is_copying_) return;
    Model model;
    for (int64_t i = 0; i < loan_->length; ++i) {
      model.Add(taken_->tokens[i], {});
      if (taken_->spans.Joins(i - 1) && !taken_->spans.Joins(i)) model.JoinLast(kSpan);
    }
    for (int32_t group = 0; group < paging_.num_groups(); ++group) {
      const PageTable table = paging_.TableOf(*loan_, group);
      table.ForEachRun(table.first, taken_->spans.Before(table.length), [&](const kvffi::Run& run) {
        const ToyStore::Tile& tile = store_.At(group, table.Locate(run.tile));
        REQUIRE(std::equal(&tile[run.begin], tile.begin() + run.end, &model.numbers[run.index]));
      });
    }
  }

  // Once the backlog is empty, every prefix that hits has been written.
  void CheckFlush() {
    if (loan_) paging_.Return(*std::exchange(loan_, std::nullopt));
    if (taken_) PutBack(0);
    backlog_->MakeAllDue();
    while ((taken_ = backlog_->TakeColdest(/*due_only=*/true))) {
      PutBack(std::ssize(taken_->tokens));
    }
    REQUIRE(backlog_->empty());
    seen["dropped pages"] += backlog_->num_dropped();
    for (const Live& live : live_) {
      Sequence found = paging_.Reuse(live.model.ids, "");
      const auto hit = std::span(live.model.ids).first(found.length);
      REQUIRE(hit.empty() || std::ranges::any_of(written_, [&](const Numbers& own) {
                return std::ranges::mismatch(hit, own).in1 == hit.end();
              }));
      seen["flushed hits"] += hit.empty() ? 0 : 1;
      paging_.Release(found);
    }
  }

  void Check() {
    for (int32_t group = 0; group < paging_.num_groups(); ++group) {
      std::map<PageId, int32_t> holders;
      for (const auto& [seq, model] : live_) {
        const PageTable table = paging_.TableOf(seq, group);
        REQUIRE(seq.length == model.length() && seq.committed() == model.committed());
        REQUIRE(std::ssize(table.pages) == CeilDiv(seq.end_offset(), config_.page_size));
        REQUIRE(table.first <= paging_.policies()[group]->FirstNeeded(seq.committed()));
        table.ForEachRun(table.first, seq.length, [&](const kvffi::Run& run) {
          const ToyStore::Tile& tile = store_.At(group, table.Locate(run.tile));
          REQUIRE(std::equal(&tile[run.begin], tile.begin() + run.end, &model.numbers[run.index]));
        });
        for (const PageId page : table.pages.subspan(table.first / config_.page_size))
          ++holders[page];
        seen["tails"] += table.tail.exists() ? 1 : 0;
        seen["kept pages"] += seq.groups[group].kept.empty() ? 0 : 1;
      }
      const PagePool& pool = paging_.pool(group);
      for (const auto& [page, count] : holders) REQUIRE(pool.holders(page) == count);
      REQUIRE(pool.num_available() + std::ssize(holders) == pool.num_pages());
    }
    // A page that is published under two salts is copied, and nobody holds the copy.
    for (auto& [seq, model] : live_) {
      if (any_salt_ || has_windows_ || has_spans_ || model.findable < config_.page_size) continue;
      Numbers prompt(model.ids.begin(), model.ids.begin() + model.findable);
      prompt.push_back(0);
      Sequence found = paging_.Reuse(prompt, "");
      REQUIRE(found.length == model.findable / config_.page_size * config_.page_size);
      paging_.Release(found);
      ++seen["found while held"];
    }
  }

  static constexpr int64_t kSpan = 20;

  std::mt19937 random_;
  const bool has_windows_;
  const bool has_spans_;
  const int64_t scale_;  // of lengths, which must pass the margin for a window to free anything
  const PagingConfig config_;
  ToyStore store_;
  Paging paging_;
  StepPlan plan_;
  std::list<Live> live_;
  bool any_salt_ = false;
  Backlog* backlog_ = nullptr;
  std::optional<TakenPrefix> taken_;
  std::optional<Sequence> loan_;
  bool is_copying_ = false;
  std::vector<Numbers> written_;  // those with no salt
};

}  // namespace
}  // namespace kvffi

int main(int /*argc*/, char** argv) { kvffi::RunHistories<kvffi::History>(std::atoi(argv[1])); }
