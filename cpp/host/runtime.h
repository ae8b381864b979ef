// What kvffi takes from TVM's runtime, which it reaches only by name.
#pragma once

#include <tvm/ffi/function.h>

#include <string_view>

#include "support/tensor.h"

namespace kvffi {

// Raises RuntimeError if TVM is not loaded.
ffi::Function RuntimeFunction(std::string_view name);

// Both use kvffi's own CUDA runtime if it is built, and leave other devices to TVM. The copy is of
// contiguous tensors of one size.
ffi::Tensor EmptyOnDevice(const ffi::Shape& shape, DLDataType dtype, DLDevice device);
void CopyTensor(ffi::TensorView source, ffi::TensorView target);

}  // namespace kvffi
