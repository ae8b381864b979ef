// A linear layer. Under transformers it takes PyTorch's place in decode steps, where PyTorch's own
// products reach half of the memory's bandwidth or less, and for types that PyTorch is slow in.
#include <vector>

#include "backend/cpu/dispatch.h"
#include "cache/functions.h"
#include "support/registry.h"
#include "support/tensor.h"
#include "support/threads.h"

namespace kvffi {
namespace {

constexpr int64_t kRowsAtOnce = 64;

// out = x @ weights.T + bias, summed in float32 and rounded once. All have one type.
void Linear(ffi::TensorView x_view, ffi::TensorView weights_view, MaybeTensor bias_view,
            ffi::TensorView out_view) {
  const auto x = TensorArg("x", x_view).OnCpu().Shape({kAnySize, kAnySize}).Contiguous();
  const Dtype type = x.FloatType();
  const int64_t depth = x.size(1);
  if (depth == 0 || depth % 16 != 0) Fail(Error::kValue, "x must have a multiple of 16 columns");
  const TensorArg weights("weights", weights_view);
  const int64_t width = weights.OnCpu().Type(type).Shape({kAnySize, depth}).Contiguous().size(0);
  const TensorArg out("out", out_view);
  out.OnCpu().Type(type).Shape({x.size(0), width}).Contiguous().Apart(x).Apart(weights);

  const Kernels& kernels = ActiveKernels();
  std::vector<float> bias(bias_view.has_value() ? width : 0);
  if (const auto given = OptionalArg("bias", bias_view)) {
    given->OnCpu().Type(type).Shape({width}).Contiguous();
    kernels.widen(type, given->data(), width, bias.data());
  }
  const int64_t bytes = ElementBytes(type);
  std::vector<float> widened(type == Dtype::kFloat32 ? 0
                                                     : std::min(kRowsAtOnce, x.size(0)) * depth);
  for (int64_t first = 0; first < x.size(0); first += kRowsAtOnce) {
    const int64_t rows = std::min(kRowsAtOnce, x.size(0) - first);
    if (!widened.empty())
      kernels.widen(type, x.data() + first * depth * bytes, rows * depth, widened.data());
    const float* inputs = widened.empty() ? x.data<float>() + first * depth : widened.data();
    ParallelRanges(width, kLinearColumns, [&](int64_t begin, int64_t end) {
      float sums[kRowsAtOnce * kLinearColumns];
      kernels.linear(
          {type, rows, depth, end - begin, inputs, weights.data() + begin * depth * bytes, sums});
      for (int64_t row = 0; row < rows; ++row) {
        float* own = sums + row * kLinearColumns;
        for (int64_t i = begin; !bias.empty() && i < end; ++i) own[i - begin] += bias[i];
        kernels.narrow(own, end - begin, type,
                       out.data() + ((first + row) * width + begin) * bytes);
      }
    });
  }
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() { GlobalDef().def("kvffi._linear", Linear); }

}  // namespace kvffi
