#include "paging/holdings.h"

namespace kvffi {
namespace {

// Returns `length` if a prefix can resume there, and otherwise the next shorter length to try.
int64_t StepBack(std::span<const Policy> policies, const Holdings& holdings, int64_t length) {
  if (const int64_t edge = holdings.LastEdge(length); edge < length) return edge;
  for (int32_t group = 0; group < std::ssize(policies); ++group) {
    const int64_t next = policies[group]->StepBack(holdings, group, length);
    if (next < length) return next;
  }
  return length;
}

}  // namespace

int64_t GroupPolicy::StepBack(const Holdings& holdings, int32_t group, int64_t length) const {
  if (!frees_pages()) return length;
  const int64_t needed = FirstNeeded(length);
  const int64_t held = holdings.HeldFrom(group, needed, length);
  // Every length from `held` to here needs the missing token too.
  return held > needed ? std::min(held, length) - 1 : length;
}

int64_t StoreHoldings::HeldFrom(int32_t group, int64_t floor, int64_t end) const {
  for (const Part& gap : gaps) {
    if (gap.group == group && gap.begin < end) floor = std::max(floor, std::min(gap.end, end));
  }
  return floor;
}

int64_t StoreHoldings::LastEdge(int64_t length) const {
  for (const Span span : tied) {
    if (span.begin < length && length < span.end) return span.begin;
  }
  return RoundDown(length, entry_tokens);
}

int64_t StoreHoldings::LastStates(int32_t group, int64_t length) const {
  while (length > 0 && HeldFrom(group, length - 1, length) == length) {
    length = RoundDown(length - 1, entry_tokens);
  }
  return length;
}

bool CanResumeAt(std::span<const Policy> policies, const Holdings& holdings, int64_t length) {
  return length == 0 || StepBack(policies, holdings, length) == length;
}

int64_t LongestResumable(const Policies& policies, const Holdings& holdings, int64_t length) {
  for (int64_t tried = -1; length > 0 && length != tried;) {
    tried = length;
    length = StepBack(policies, holdings, length);
  }
  return length;
}

Part LastPart(const Holdings& holdings, int32_t group, int64_t floor, int64_t end, int64_t unit) {
  const int64_t held = holdings.HeldFrom(group, floor, end);
  return {group, std::min(end, held > floor ? RoundUp(held, unit) : floor), end};
}

std::vector<Part> PartsToSave(const Policies& policies, const Holdings& holdings, int64_t length) {
  std::vector<Part> parts;
  for (int32_t group = 0; group < std::ssize(policies); ++group) {
    const int64_t entry = policies[group]->entry_tokens();
    for (int64_t end = length; policies[group]->keeps_states() && end > 0; --end) {
      end = holdings.LastStates(group, end);
      if (end > 0 && end % entry == 0) parts.push_back({group, end - entry, end});
    }
    if (!policies[group]->frees_pages()) continue;
    for (int64_t end = RoundDown(length, entry); end > 0;) {
      const Part part = LastPart(holdings, group, 0, end, entry);
      if (part.begin < part.end) parts.push_back(part);
      end = part.begin - entry;  // the entry before the part is not whole
    }
  }
  return parts;
}

std::vector<Part> PartsToLoad(const Policies& policies, const Holdings& holdings, int64_t begin,
                              int64_t length) {
  std::vector<Part> parts;
  for (int32_t group = 0; group < std::ssize(policies); ++group) {
    const int64_t entry = policies[group]->entry_tokens();
    if (policies[group]->keeps_states()) {
      parts.push_back({group, std::max(begin, length - entry), length});
    }
    if (!policies[group]->frees_pages()) continue;
    const int64_t kept = std::max(begin, policies[group]->FirstKept(length));
    parts.push_back(LastPart(holdings, group, kept, length, entry));
  }
  return parts;
}

}  // namespace kvffi
