// The one rule for where a prefix can resume, and the parts that are saved and loaded for that.
//
// The rule joins what each group needs, which its policy says, to what is there, which Holdings
// say. A sequence, a chain in the prefix index and a store each have their own Holdings.
#pragma once

#include "paging/policies/policy.h"

namespace kvffi {

// Tokens [begin, end) of one group. For recurrent states, the set after the last of them.
struct Part {
  int32_t group;
  int64_t begin;
  int64_t end;
};

class Holdings {
 public:
  virtual ~Holdings() = default;

  // The first token, `floor` or later, from which the group has every token up to `end`.
  virtual int64_t HeldFrom(int32_t group, int64_t floor, int64_t end) const = 0;
  // The longest length, up to `length`, at which the holder can cut its tokens.
  virtual int64_t LastEdge(int64_t length) const { return length; }
  // The longest length, up to `length`, at which it has the recurrent states of the group.
  virtual int64_t LastStates(int32_t group, int64_t length) const = 0;
};

// What is known of a store: it has whole entries of all tokens but the `gaps`, and cannot be cut
// inside `tied` tokens.
class StoreHoldings final : public Holdings {
 public:
  explicit StoreHoldings(int64_t own_entry_tokens) : entry_tokens(own_entry_tokens) {}

  const int64_t entry_tokens;
  std::vector<Part> gaps;
  std::vector<Span> tied;

  int64_t HeldFrom(int32_t group, int64_t floor, int64_t end) const override;
  int64_t LastEdge(int64_t length) const override;
  int64_t LastStates(int32_t group, int64_t length) const override;
};

// The holder must have the full groups' tokens up to `length`. Length 0 needs nothing.
bool CanResumeAt(std::span<const Policy> policies, const Holdings& holdings, int64_t length);
int64_t LongestResumable(const Policies& policies, const Holdings& holdings, int64_t length);

// The last tokens of [floor, end) that the group has without a gap. If they start after `floor`,
// they start at a multiple of `unit`.
Part LastPart(const Holdings& holdings, int32_t group, int64_t floor, int64_t end, int64_t unit);

// These two list whole store entries, of the groups that free pages or keep states.
// All that the holder has of the first `length` tokens.
std::vector<Part> PartsToSave(const Policies& policies, const Holdings& holdings, int64_t length);
// For each group, what a sequence keeps as it grows from `begin` to `length`, if the holder has it.
std::vector<Part> PartsToLoad(const Policies& policies, const Holdings& holdings, int64_t begin,
                              int64_t length);

}  // namespace kvffi
