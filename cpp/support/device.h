// Tensors and copies on the CPU and on CUDA devices. Any other device raises ValueError.
#pragma once

#include "support/tensor.h"

namespace kvffi {

bool IsGpu(DLDevice device);
// "cuda" is GPU 0. An error names `argument`.
DLDevice ParseDevice(std::string_view argument, std::string_view text);
DLDevice CheckDevice(DLDevice device);  // any of the host's becomes kCpu

// Contiguous tensors. On the CPU these are EmptyTensor and ZerosTensor.
ffi::Tensor EmptyTensorOn(ffi::ShapeView shape, DLDataType dtype, DLDevice device);
ffi::Tensor ZerosTensorOn(ffi::ShapeView shape, DLDataType dtype, DLDevice device);
// An EmptyTensorOn for work on the caller's stream. In steady use it neither allocates on a GPU
// nor, when it is freed, waits for it.
ffi::Tensor ResultTensorOn(ffi::ShapeView shape, DLDataType dtype, DLDevice device);

ffi::Tensor CopyTo(ffi::TensorView source, DLDevice device);  // of a contiguous tensor
inline ffi::Tensor ToHost(const ffi::Tensor& tensor) {        // itself, or a copy of a GPU's
  return IsHost(tensor.device()) ? tensor : CopyTo(tensor, kCpu);
}

void WaitFor(DLDevice device);                               // the caller's stream there
void ZeroBytes(void* data, DLDevice device, int64_t bytes);  // on the caller's stream

// Ranges on a GPU must not overlap. A copy that involves a GPU follows the work on the caller's
// stream, and has finished on return unless it stays within one GPU.
void CopyBytes(void* target, DLDevice target_device, const void* source, DLDevice source_device,
               int64_t bytes);

}  // namespace kvffi
