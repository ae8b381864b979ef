// The uncommitted tree at the end of a sequence. Nodes are numbered in the order they were added.
#pragma once

#include <span>
#include <vector>

#include "paging/tree_mask.h"

namespace kvffi {

class TokenTree {
 public:
  int64_t size() const { return std::ssize(parents_); }
  bool empty() const { return parents_.empty(); }
  int64_t depth(int64_t node) const { return depths_[node]; }

  // Raises ValueError unless each new node's parent is -1 or an earlier node.
  void CheckGrowth(std::span<const int64_t> parents) const;
  void Reserve(int64_t more);  // after which nothing below allocates
  void Grow(std::span<const int64_t> parents);
  void ShrinkTo(int64_t new_size);

  // The nodes from a root down to `leaf`; none for -1. It ends the life of the last Mask.
  std::span<const int32_t> Path(int64_t leaf);

  // Valid until the tree changes. `start` is the index of node 0 in its sequence.
  TreeMask Mask(int64_t start);

 private:
  std::vector<int32_t> parents_;
  std::vector<int32_t> depths_;
  std::vector<int32_t> enter_;
  std::vector<int32_t> leave_;
};

}  // namespace kvffi
