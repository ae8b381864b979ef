// Paging under a policy that it has never heard of: that of a recurrent layer, which can resume
// only where it has saved its state. Each new state is computed from the one in the pages, so a
// wrong or missing page after a hit, a pop or a fork shows. It takes the number of histories.
#include <list>

#include "random_histories.h"

namespace kvffi {

namespace {

constexpr int64_t kInterval = 96;
constexpr int32_t kStates = 1;  // the group

// A token's slot holds the state after it, but only those at multiples of kInterval may be used.
class IntervalPolicy final : public GroupPolicy {
 public:
  bool frees_pages() const override { return false; }
  int64_t FirstNeeded(int64_t /*length*/) const override { return 0; }
  int64_t MostNeeded() const override { return 0; }
  int64_t StepBack(const Holdings& /*holdings*/, int32_t /*group*/, int64_t length) const override {
    return RoundDown(length, kInterval);
  }
};

using Ids = std::vector<int64_t>;

struct Live {
  Sequence seq;
  Ids ids;
};

class History {
 public:
  explicit History(int seed)
      : random_(seed),
        page_size_(std::array{1, 16, 48, 64}[seed % 4]),
        config_{page_size_,
                {{40000 / page_size_, false},
                 {40000 / page_size_, false, std::make_shared<IntervalPolicy>()}}},
        store_(config_, random_),
        paging_(config_, store_) {}

  void Run() {
    for (int i = 0; i < 25; ++i) {
      const int64_t move = live_.empty() ? 0 : Below(6);
      if (move == 0) {
        Hit();
      } else {
        Change(move, *std::next(live_.begin(), Below(std::ssize(live_))));
      }
      for (const Live& live : live_) Check(live);
    }
    for (Live& live : live_) paging_.Release(live.seq);
    paging_.UnpublishAll();
    REQUIRE(paging_.pool(kStates).num_free() == paging_.pool(kStates).num_pages());
  }

 private:
  int64_t Below(int64_t count) { return static_cast<int64_t>(random_() % count); }

  int64_t& StateAfter(const Sequence& seq, int64_t length) {
    REQUIRE(seq.groups[kStates].pages[(length - 1) / page_size_] != kNoPage);
    const int64_t slot = paging_.TableOf(seq, kStates).Slot(length - 1);
    return store_.At(kStates, slot / kTileTokens)[slot % kTileTokens];
  }

  void Grow(Live& live, const Ids& ids) {
    Growth growth = {&live.seq, std::ssize(ids)};
    paging_.Grow({&growth, 1});
    for (const int64_t id : ids) {
      const int64_t state = live.ids.empty() ? 0 : StateAfter(live.seq, std::ssize(live.ids));
      live.ids.push_back(id);
      StateAfter(live.seq, std::ssize(live.ids)) = After(state, id);
    }
    paging_.Confirm(growth);
    paging_.SealAndSlide(live.seq, 0);
  }

  Ids RandomIds(int64_t count) {
    Ids ids(count);
    for (int64_t& id : ids) id = Below(600) == 0 ? 1 : 0;
    return ids;
  }

  // The hit is the last saved state, at the edge of a page, that the prompt shares with any other.
  void Hit() {
    const Ids prompt = RandomIds(1 + Below(1000));
    int64_t shared = 0;
    for (const Ids& other : published_) {
      const auto differs = std::ranges::mismatch(prompt, other).in1;
      shared = std::max(shared, std::min(differs, prompt.end() - 1) - prompt.begin());
    }
    Live& live = live_.emplace_back(Live{paging_.Reuse(prompt, ""), {}});
    const int64_t hit = live.seq.length;
    REQUIRE(hit == RoundDown(shared, std::lcm(kInterval, page_size_)));
    seen["hits"] += hit > 0 ? 1 : 0;
    live.ids.assign(prompt.begin(), prompt.begin() + hit);
    Grow(live, {prompt.begin() + hit, prompt.end()});
    Publish(live);
  }

  void Publish(Live& live) {
    paging_.Publish(live.seq, live.ids, "");
    published_.push_back(live.ids);
  }

  void Change(int64_t move, Live& live) {
    if (move == 1) return Grow(live, RandomIds(1 + Below(400)));
    const int64_t length = RoundDown(Below(live.seq.length + 1), kInterval);
    const Ids head(live.ids.begin(), live.ids.begin() + length);
    if (move < 4) {
      paging_.Truncate(live.seq, length);
      live.ids = head;
      seen["pops"] += length > 0 ? 1 : 0;
      return Grow(live, RandomIds(1 + Below(3)));
    }
    Live& child = live_.emplace_back(Live{paging_.Fork(live.seq, length), head});
    seen["forks"] += length > 0 ? 1 : 0;
    Grow(child, RandomIds(1 + Below(400)));
  }

  void Check(const Live& live) {
    int64_t state = 0;
    for (int64_t length = 1; length <= live.seq.length; ++length) {
      state = After(state, live.ids[length - 1]);
      const bool is_saved = length % kInterval == 0;
      const bool can_resume = paging_.CanResumeAt(live.seq, length);
      REQUIRE(can_resume == is_saved);
      REQUIRE(!can_resume || StateAfter(live.seq, length) == state);
    }
  }

  std::mt19937 random_;
  const int64_t page_size_;
  const PagingConfig config_;
  ToyStore store_;
  Paging paging_;
  std::list<Live> live_;
  std::vector<Ids> published_;
};

}  // namespace
}  // namespace kvffi

int main(int /*argc*/, char** argv) { kvffi::RunHistories<kvffi::History>(std::atoi(argv[1])); }
