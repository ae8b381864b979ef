// Functions for speculation: moving rows by slot, and verifying drafts.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "backend/cuda/jobs.h"
#include "support/cuda.h"
#include "support/device.h"
#include "support/registry.h"

namespace kvffi {
namespace {

// A checked copy, since the caller's indices could lie inside the target.
std::vector<int64_t> Slots(const TensorArg& indices, int64_t limit) {
  std::vector<int64_t> result(indices.size(0));
  for (int64_t i = 0; i < indices.size(0); ++i) {
    result[i] = CheckRange("indices", indices.index(i * indices.stride(0)), 0, limit - 1);
  }
  return result;
}

// Indices that are on the GPU stay there, where the kernel guards them.
void MoveRowsOnGpu(const TensorArg& by_slot, const TensorArg& in_order, const TensorArg& indices,
                   bool gather) {
  const int64_t count = CheckRange("the number of indices", indices.size(0), 0, INT32_MAX);
  cuda::GatherJob job = {by_slot.data(),
                         in_order.data(),
                         by_slot.byte_stride(0),
                         in_order.byte_stride(0),
                         by_slot.size(1) * by_slot.element_bytes(),
                         by_slot.size(0),
                         gather,
                         static_cast<int>(count),
                         indices.on_gpu() ? indices.data() : nullptr,
                         indices.byte_stride(0),
                         indices.element_bytes() == 8,
                         {}};
  const std::vector<int64_t> slots =
      indices.on_gpu() ? std::vector<int64_t>() : Slots(indices, by_slot.size(0));
  if (count == 0 || job.row_bytes == 0) return;
  const cuda::Scope gpu(by_slot.view().device());
  if (indices.on_gpu()) return gpu.Queue(&cuda::Api::gather, job);
  for (int64_t done = 0; done < count; done += job.count) {
    job.count = static_cast<int>(std::min<int64_t>(cuda::GatherJob::kMaxListed, count - done));
    job.in_order = in_order.data() + done * job.order_stride;
    std::copy_n(slots.begin() + done, job.count, job.listed);
    gpu.Queue(&cuda::Api::gather, job);
  }
}

// Gathers target[i] = source[indices[i]], or scatters target[indices[i]] = source[i].
template <bool kGather>
void MoveRows(ffi::TensorView source_view, ffi::TensorView indices_view,
              ffi::TensorView target_view) {
  const DLDevice device = CheckDevice((kGather ? source_view : target_view).device());
  const TensorArg source =
      TensorArg("source", source_view).On(device).Shape({kAnySize, kAnySize}).ContiguousRows();
  const TensorArg target = TensorArg("target", target_view)
                               .On(device)
                               .Shape({kAnySize, source.size(1)})
                               .Type(source.FloatType())
                               .ContiguousRows()
                               .Writable()
                               .Apart(source);
  const TensorArg& by_slot = kGather ? source : target;
  const TensorArg& in_order = kGather ? target : source;
  const TensorArg indices = TensorArg("indices", indices_view).Shape({kAnySize}).IndexType();
  indices.On(indices.on_gpu() ? device : kCpu);
  if (indices.size(0) > in_order.size(0)) {
    Fail(Error::kValue, in_order.name(), " must have a row for each of the ", indices.size(0),
         " indices, but has ", in_order.size(0));
  }
  if (source.on_gpu()) return MoveRowsOnGpu(by_slot, in_order, indices, kGather);
  const std::vector<int64_t> slots = Slots(indices, by_slot.size(0));
  if (source.size(1) == 0) return;
  for (int64_t i = 0; i < std::ssize(slots); ++i) {
    std::memcpy(target.data() + (kGather ? i : slots[i]) * target.byte_stride(0),
                source.data() + (kGather ? slots[i] : i) * source.byte_stride(0),
                source.size(1) * source.element_bytes());
  }
}

const float* Row(const TensorArg& rows, int64_t row) {
  return reinterpret_cast<const float*>(rows.data() + row * rows.byte_stride(0));
}

// In several chains, which the compiler turns into vector code.
double Sum(const float* values, int64_t count) {
  constexpr int64_t kChains = 8;
  double sums[kChains] = {};
  int64_t i = 0;
  for (; i + kChains <= count; i += kChains) {
    for (int64_t j = 0; j < kChains; ++j) sums[j] += values[i + j];
  }
  return std::accumulate(values + i, values + count, std::accumulate(sums, sums + kChains, 0.0));
}

// The target's distribution for the next token, less what rejected drafts have ruled out.
class Remaining {
 public:
  Remaining(const TensorArg& target, int64_t node)
      : weights_(Row(target, node)), size_(target.size(1)), total_(Sum(weights_, size_)) {
    if (!(total_ > 0 && std::isfinite(total_))) {
      Fail(Error::kValue, "row ", node, " of target_probs is no distribution; it sums to ", total_);
    }
  }

  double Probability(int64_t token) const { return weights_[token] / total_; }

  void Reject(const float* draft) {
    std::vector<float> rest(size_);
    const auto scale = static_cast<float>(1 / total_);
    for (int64_t i = 0; i < size_; ++i) rest[i] = std::max(0.0F, weights_[i] * scale - draft[i]);
    const double total = Sum(rest.data(), size_);
    if (!(total > 0)) return;  // the two were equal but for rounding
    storage_ = std::move(rest);
    weights_ = storage_.data();
    total_ = total;
  }

  int64_t Sample(double uniform) const {
    double left = uniform * total_;
    int64_t last = 0;
    for (int64_t i = 0; i < size_ && left >= 0; ++i) {
      if (weights_[i] <= 0) continue;
      left -= weights_[i];
      last = i;
    }
    return last;
  }

 private:
  const float* weights_;
  int64_t size_;
  double total_;
  std::vector<float> storage_;
};

void CheckTree(const ffi::Shape& tokens, const ffi::Shape& parents, int64_t vocab) {
  if (tokens.empty() || parents.size() != tokens.size() || parents[0] != -1) {
    Fail(Error::kValue, "tokens and parents must have the same length and start with the root, ",
         "whose parent is -1");
  }
  for (int64_t node = 1; node < std::ssize(tokens); ++node) {
    CheckRange("a draft token", tokens[node], 0, vocab - 1);
    CheckRange("a draft's parent", parents[node], 0, node - 1);
  }
}

// An argument as the host can read it. Of one on a GPU, that is a copy of its first `rows`.
class OnHost {
 public:
  OnHost(const char* name, ffi::TensorView view, int64_t rows) : arg_(name, view) {
    if (!arg_.on_gpu() || view.ndim() == 0) return;
    std::vector<int64_t> shape(view.shape().begin(), view.shape().end());
    shape[0] = std::clamp<int64_t>(rows, 0, shape[0]);
    copy_ = EmptyTensor({shape.data(), shape.size()}, view.dtype());
    CopyBytes(copy_.data_ptr(), kCpu, arg_.Contiguous().data(), view.device(),
              TensorBytes(copy_.shape(), view.dtype()));
    arg_ = {name, copy_};
  }

  const TensorArg& floats() const { return arg_.OnCpu().Type(kFloat32); }

 private:
  ffi::Tensor copy_;
  TensorArg arg_;
};

// Walks down from node 0, trying each node's children in order. Returns the last accepted node and
// the token that follows it. Row i - 1 of draft_probs is what node i was drawn from. uniform[i]
// decides on node i, and uniform[0] draws the following token.
ffi::Shape VerifyDrafts(ffi::TensorView target_probs, ffi::TensorView draft_probs,
                        const ffi::Shape& tokens, const ffi::Shape& parents,
                        ffi::TensorView uniform_view) {
  const int64_t nodes = std::ssize(tokens);
  const OnHost host_target("target_probs", target_probs, kNoLimit);
  const TensorArg target = host_target.floats().Shape({nodes, kAnySize}).ContiguousRows();
  CheckTree(tokens, parents, target.size(1));
  const OnHost host_draft("draft_probs", draft_probs, nodes - 1);
  const TensorArg draft = host_draft.floats().Shape({kAnySize, target.size(1)}).ContiguousRows();
  CheckRange("the number of rows in draft_probs", draft.size(0), nodes - 1, INT64_MAX);
  const OnHost host_uniform("uniform", uniform_view, kNoLimit);
  const float* uniform = host_uniform.floats().Shape({nodes}).Contiguous().data<float>();
  if (!std::all_of(uniform, uniform + nodes, [](float u) { return u >= 0 && u < 1; })) {
    Fail(Error::kValue, "uniform must hold numbers from 0 up to, but not including, 1");
  }

  int64_t leaf = 0;
  Remaining remaining(target, leaf);
  for (int64_t node = 1; node < nodes; ++node) {
    if (parents[node] != leaf) continue;
    const float* drawn_from = Row(draft, node - 1);
    const double chance = drawn_from[tokens[node]];
    if (!(chance > 0)) {
      Fail(Error::kValue, "draft ", node, " cannot have been drawn from its row of draft_probs");
    }
    if (uniform[node] * chance < remaining.Probability(tokens[node])) {
      leaf = node;
      remaining = Remaining(target, leaf);
    } else {
      remaining.Reject(drawn_from);
    }
  }
  return {leaf, remaining.Sample(uniform[0])};
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  GlobalDef()
      .def("kvffi.gather_probs", MoveRows<true>)
      .def("kvffi.scatter_probs", MoveRows<false>)
      .def("kvffi.gather_hidden_states", MoveRows<true>)
      .def("kvffi.scatter_hidden_states", MoveRows<false>)
      .def("kvffi.verify_drafts", VerifyDrafts);
}

}  // namespace kvffi
