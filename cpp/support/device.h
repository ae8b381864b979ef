// Tensors and copies on the CPU and on CUDA devices. Any other device raises ValueError.
#pragma once

#include "support/tensor.h"

namespace kvffi {

// Contiguous tensors. On the CPU these are EmptyTensor and ZerosTensor.
ffi::Tensor EmptyTensorOn(ffi::ShapeView shape, DLDataType dtype, DLDevice device);
ffi::Tensor ZerosTensorOn(ffi::ShapeView shape, DLDataType dtype, DLDevice device);

// Ranges on a GPU must not overlap. A copy that involves a GPU follows the work on the caller's
// stream, and has finished on return unless it stays within one GPU.
void CopyBytes(void* target, DLDevice target_device, const void* source, DLDevice source_device,
               int64_t bytes);

}  // namespace kvffi
