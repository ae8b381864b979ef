// A linear layer for a few rows. Under transformers it takes PyTorch's place in decode steps, where
// PyTorch's own products reach half of the memory's bandwidth or less.
#include <vector>

#include "backend/cpu/dispatch.h"
#include "support/registry.h"
#include "support/tensor.h"
#include "support/threads.h"

namespace kvffi {
namespace {

// out = x @ weights.T, with float32 sums. All three have one type.
void Linear(ffi::TensorView x_view, ffi::TensorView weights_view, ffi::TensorView out_view) {
  const auto x = TensorArg("x", x_view).OnCpu().Shape({kAnySize, kAnySize}).Contiguous();
  const Dtype type = x.FloatType();
  const int64_t rows = CheckRange("the number of rows", x.size(0), 1, kMostLinearRows);
  const int64_t depth = x.size(1);
  if (depth == 0 || depth % 16 != 0) Fail(Error::kValue, "x must have a multiple of 16 columns");
  const TensorArg weights("weights", weights_view);
  const int64_t width = weights.OnCpu().Type(type).Shape({kAnySize, depth}).Contiguous().size(0);
  const TensorArg out("out", out_view);
  out.OnCpu().Type(type).Shape({rows, width}).Contiguous().Apart(x).Apart(weights);

  const Kernels& kernels = ActiveKernels();
  const int64_t bytes = ElementBytes(type);
  std::vector<float> widened(type == Dtype::kFloat32 ? 0 : rows * depth);
  if (!widened.empty()) kernels.widen(type, x.data(), rows * depth, widened.data());
  const float* inputs = widened.empty() ? x.data<float>() : widened.data();
  ParallelRanges(width, kLinearColumns, [&](int64_t begin, int64_t end) {
    float sums[kMostLinearRows * kLinearColumns];
    kernels.linear(
        {type, rows, depth, end - begin, inputs, weights.data() + begin * depth * bytes, sums});
    for (int64_t row = 0; row < rows; ++row) {
      kernels.narrow(sums + row * kLinearColumns, end - begin, type,
                     out.data() + (row * width + begin) * bytes);
    }
  });
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() { GlobalDef().def("kvffi._linear", Linear); }

}  // namespace kvffi
