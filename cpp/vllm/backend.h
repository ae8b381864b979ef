// What a device provides for tvm.contrib.vllm.*.
#pragma once

#include "vllm/arguments.h"

namespace kvffi::vllm {

struct Backend {
  ffi::Tensor (*zeros)(ffi::ShapeView shape, DLDataType dtype, DLDevice device);
  void (*write)(const Transfer& transfer);
  void (*read)(const Transfer& transfer);  // into zeros
  void (*copy_blocks)(const BlockCopies& copies);
  void (*decode)(const Decode& decode, const Partitions* scratch);  // v1 has no scratch
};

const Backend& CpuBackend();

}  // namespace kvffi::vllm
