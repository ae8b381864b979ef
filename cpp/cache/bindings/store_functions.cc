// Registers kvffi._prefix.* and kvffi._backlog.*, by which stores learn what to load and write.
#include <tvm/ffi/container/array.h>

#include <chrono>

#include "cache/functions.h"
#include "cache/spilling.h"
#include "paging/policies/window.h"
#include "support/options.h"
#include "support/registry.h"

namespace kvffi {
namespace {

constexpr int64_t kLongestWait = 60'000;  // milliseconds

// Returns whether something is queued. It returns early if so, or once the backlog is closed.
bool Wait(const BacklogRef& source, int64_t milliseconds) {
  const std::chrono::milliseconds patience(CheckRange("the wait", milliseconds, 0, kLongestWait));
  CacheState& state = source->cache->state();
  CacheLock lock = state.Lock();
  const auto is_over = [&] { return source->backlog == nullptr || !source->backlog->empty(); };
  return state.backlog_changed().wait_for(lock, patience, is_over) && source->backlog != nullptr;
}

// Calls change(backlog) with the cache locked, unless the backlog is closed.
template <typename Change>
void IfOpen(const BacklogRef& source, const Change& change) {
  const CacheLock lock = source->cache->state().Lock();
  if (source->backlog != nullptr) change(*source->backlog);
}

OptionMap DescribePrefix(ffi::ObjectPtr<TakenPrefixObj> taken) {
  const TakenPrefix& prefix = taken->prefix;
  const int64_t length = std::ssize(prefix.tokens);
  const auto* tokens = reinterpret_cast<const char*>(prefix.tokens.data());
  return {{"tokens", ffi::Bytes(tokens, length * sizeof(int64_t))},
          {"salt", ffi::Bytes(prefix.salt)},
          {"spans", ffi::Shape(Flatten(prefix.spans.List(0, length)))},
          {"parts", AsShape(prefix.parts)},
          {"handle", ffi::ObjectRef(std::move(taken))}};
}

ffi::Optional<OptionMap> Take(const BacklogRef& source, bool due_only) {
  auto taken = ffi::make_object<TakenPrefixObj>(source);  // first, since it can fail
  IfOpen(source, [&](Backlog& backlog) {
    if (auto prefix = backlog.TakeColdest(due_only)) taken->prefix = std::move(*prefix);
  });
  if (taken->prefix.chain.empty()) return std::nullopt;
  return DescribePrefix(std::move(taken));
}

// Changes nothing in the cache, not even the order of eviction.
OptionMap FindPrefix(Cache cache, const ffi::Shape& tokens, Text salt) {
  auto found = ffi::make_object<TakenPrefixObj>(cache);
  CacheLock lock = cache->state().Lock();
  const Paging& paging = cache->state().paging();
  found->prefix = TakenPrefix::Of(paging.index(), paging.policies(),
                                  paging.index().FindChain(AsInts(tokens), salt));
  lock.unlock();
  return DescribePrefix(std::move(found));
}

int64_t CheckLength(int64_t length) { return CheckRange("a length", length, 0, kMaxTokens); }

// Calls visit(numbers) for each `size` of them in turn, once they are checked as lengths.
template <typename Visit>
void ForEachTuple(Ints numbers, size_t size, const Visit& visit) {
  if (numbers.size() % size != 0) Fail(Error::kValue, "expected ", size, " numbers for each item");
  for (const int64_t number : numbers) CheckLength(number);
  for (size_t i = 0; i < numbers.size(); i += size) visit(&numbers[i]);
}

// A store has a sequence's prompt from token `begin` to `end`, as far as is known but for `gaps`,
// and cannot be cut inside `tied`. Returns the length to load up to, and the parts to load. The
// sequence gets a checkpoint at `end`, since another prompt went that far with it.
ffi::Array<ffi::Any> PlanLoad(Cache cache, int64_t id, int64_t begin, int64_t end,
                              const ffi::Shape& gaps, const ffi::Shape& tied) {
  CheckRange("start", begin, 0, CheckLength(end));
  StoreHoldings store(EntryTokens(cache->config().record_tokens));
  ForEachTuple(AsInts(gaps), 3, [&](const int64_t* gap) {
    store.gaps.push_back({static_cast<int32_t>(gap[0]), gap[1], gap[2]});
  });
  ForEachTuple(AsInts(tied), 2, [&](const int64_t* at) { store.tied.push_back({at[0], at[1]}); });
  CacheLock lock = cache->state().Lock();
  int64_t& shared = cache->state().Claim(lock, id).checkpoints.shared;
  const Policies& policies = cache->state().paging().policies();
  const int64_t length = std::max(begin, LongestResumable(policies, store, end));
  ffi::Array<ffi::Any> plan = {length, AsShape(PartsToLoad(policies, store, begin, length))};
  shared = std::max(shared, end);
  return plan;
}

// For a survey, which has no cache. `layers` has the window, the chunk and the first stored token
// of each layer that frees pages. `states_end` is the length of the last stored set of states.
bool CanResumeFromStore(int64_t length, int64_t entry_tokens, const ffi::Shape& layers,
                        ffi::Optional<int64_t> states_end) {
  Policies policies;
  StoreHoldings store(CheckRange("an entry's tokens", entry_tokens, 1, kMaxTokens));
  ForEachTuple(AsInts(layers), 3, [&](const int64_t* layer) {
    const Reach reach = {static_cast<int32_t>(layer[0]), static_cast<int32_t>(layer[1])};
    if (!reach.limited()) return;
    store.gaps.push_back({static_cast<int32_t>(policies.size()), 0, layer[2]});
    policies.push_back(std::make_shared<WindowPolicy>(reach));
  });
  if (states_end.has_value()) {
    const int64_t end = CheckLength(states_end.value());
    store.gaps.push_back({static_cast<int32_t>(policies.size()), end, length});
    policies.push_back(std::make_shared<StatePolicy>(kTileTokens, kTileTokens));
  }
  return CanResumeAt(policies, store, CheckLength(length));
}

// For a plan, which has no cache either: the most tokens that a window keeps as it decodes.
int64_t MostKeptTokens(int64_t window, int64_t record_tokens) {
  const WindowPolicy policy({static_cast<int32_t>(CheckLength(window)), 0},
                            std::max(CheckLength(record_tokens), int64_t{kTileTokens}));
  const int64_t length = RoundUp(window + 2 * kMarginTokens, policy.entry_tokens());
  return length - policy.FirstKept(length - 1);
}

void MarkStored(const BacklogRef& source, const ffi::Shape& tokens, Text salt, int64_t begin) {
  CheckRange("start", begin, 0, std::ssize(tokens));
  IfOpen(source, [&](Backlog& backlog) { backlog.MarkStored(AsInts(tokens), salt, begin); });
}

int64_t DroppedTokens(const BacklogRef& source) {
  const CacheLock lock = source->cache->state().Lock();
  const Backlog* backlog = source->backlog;
  const int64_t pages = backlog != nullptr ? backlog->num_dropped() : source->dropped_when_closed;
  return pages * source->cache->config().page_size;
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  GlobalDef()
      .def("kvffi._prefix.find", FindPrefix)
      .def("kvffi._prefix.plan_load", PlanLoad)
      .def("kvffi._prefix.can_resume", CanResumeFromStore)
      .def("kvffi._prefix.most_kept", MostKeptTokens)
      .def("kvffi._prefix.may_reuse",
           [](Cache cache, int64_t length) { return cache->MayReuse(CheckLength(length)); })
      .def("kvffi._backlog.open", [](Cache cache) { return MakeRef<BacklogObj>(cache); })
      .def("kvffi._backlog.close", [](const BacklogRef& source) { source->Close(); })
      .def("kvffi._backlog.wait", Wait)
      .def("kvffi._backlog.make_all_due",
           [](const BacklogRef& source) {
             IfOpen(source, [](Backlog& backlog) { backlog.MakeAllDue(); });
           })
      .def("kvffi._backlog.take", Take)
      .def("kvffi._backlog.put_back",
           [](const TakenPrefixObj* taken, int64_t stored, bool retry) {
             const int64_t length = std::ssize(taken->prefix.tokens);
             taken->PutBack(CheckRange("the stored tokens", stored, 0, length), retry);
           })
      .def("kvffi._backlog.mark_stored", MarkStored)
      .def("kvffi._backlog.dropped_tokens", DroppedTokens);
}

}  // namespace kvffi
