#include "paging/token_tree.h"

#include <algorithm>

#include "support/error.h"
#include "support/memory.h"

namespace kvffi {

void TokenTree::CheckGrowth(std::span<const int64_t> parents) const {
  int64_t node = size();
  for (const int64_t parent : parents) {
    if (parent < -1 || parent >= node) {
      Fail(Error::kValue, "in tree, the parent of node ", node,
           " must be an earlier node of its sequence's tree or -1, but is ", parent);
    }
    ++node;
  }
}

void TokenTree::Reserve(int64_t more) {
  for (auto* nodes : {&parents_, &depths_, &enter_, &leave_}) ReserveFor(*nodes, size() + more);
}

void TokenTree::Grow(std::span<const int64_t> parents) {
  for (const int64_t parent : parents) {
    parents_.push_back(static_cast<int32_t>(parent));
    depths_.push_back(parent < 0 ? 0 : depths_[parent] + 1);
  }
}

void TokenTree::ShrinkTo(int64_t new_size) {
  if (new_size == size()) return;
  parents_.resize(new_size);
  depths_.resize(new_size);
}

std::span<const int32_t> TokenTree::Path(int64_t leaf) {
  std::vector<int32_t>& path = enter_;
  path.clear();
  for (auto node = static_cast<int32_t>(leaf); node >= 0; node = parents_[node]) {
    path.push_back(node);
  }
  std::ranges::reverse(path);
  return path;
}

// Numbers the nodes depth first. Parents precede their children, so two sweeps do.
TreeMask TokenTree::Mask(int64_t start) {
  enter_.resize(size());
  leave_.assign(size(), 1);  // first the size of each subtree, then its next unused number
  for (int64_t node = size() - 1; node >= 0; --node) {
    if (parents_[node] >= 0) leave_[parents_[node]] += leave_[node];
  }
  int32_t next_root = 0;
  for (int64_t node = 0; node < size(); ++node) {
    int32_t& next = parents_[node] < 0 ? next_root : leave_[parents_[node]];
    enter_[node] = next;
    next += leave_[node];
    leave_[node] = enter_[node] + 1;
  }
  return {start, enter_.data(), leave_.data(), depths_.data()};
}

}  // namespace kvffi
