#include "support/device.h"

#include <algorithm>
#include <cstring>

#include "support/cuda.h"

namespace kvffi {
namespace {

using cuda::Api;

bool IsGpu(DLDevice device) {
  if (IsHost(device)) return false;
  if (device.device_type == kDLCUDA) return true;
  Fail(Error::kValue, "the device must be cpu or cuda, but is ", DeviceName(device));
}

struct GpuAllocator {
  int64_t bytes;

  void AllocData(DLTensor* tensor) const {
    const cuda::Scope gpu(tensor->device);
    const cuda::Status status = gpu.api().allocate(&tensor->data, std::max<int64_t>(bytes, 1));
    if (status == cuda::kOutOfMemory) {
      Fail(Error::kMemory, "cannot allocate ", bytes, " bytes on ", DeviceName(tensor->device),
           "; ask for less");
    }
    gpu.Check(status);
  }

  // CUDA waits for queued work before it frees, so a kernel never loses its tensor.
  static void FreeData(DLTensor* tensor) {
    try {
      cuda::Scope(tensor->device).api().free(tensor->data);
    } catch (const ffi::Error&) {  // NOLINT(bugprone-empty-catch): CUDA has shut down already
    }
  }
};

}  // namespace

ffi::Tensor EmptyTensorOn(ffi::ShapeView shape, DLDataType dtype, DLDevice device) {
  if (!IsGpu(device)) return EmptyTensor(shape, dtype);
  return ffi::Tensor::FromNDAlloc(GpuAllocator{TensorBytes(shape, dtype)}, shape, dtype, device);
}

ffi::Tensor ZerosTensorOn(ffi::ShapeView shape, DLDataType dtype, DLDevice device) {
  if (!IsGpu(device)) return ZerosTensor(shape, dtype);
  ffi::Tensor tensor = EmptyTensorOn(shape, dtype, device);
  const cuda::Scope gpu(device);
  gpu.Queue(&Api::zero, tensor.data_ptr(), TensorBytes(shape, dtype));
  gpu.Queue(&Api::wait);  // its first user may be on another stream
  return tensor;
}

void CopyBytes(void* target, DLDevice target_device, const void* source, DLDevice source_device,
               int64_t bytes) {
  const bool to_gpu = IsGpu(target_device);
  const bool from_gpu = IsGpu(source_device);
  if (bytes == 0) return;
  if (!to_gpu && !from_gpu) {
    std::memmove(target, source, bytes);
    return;
  }
  const bool within_one = to_gpu && from_gpu && target_device.device_id == source_device.device_id;
  if (to_gpu && from_gpu && !within_one) cuda::Scope(target_device).Queue(&Api::wait);
  const cuda::Scope gpu(from_gpu ? source_device : target_device);
  gpu.Queue(&Api::copy, target, source, bytes);
  if (!within_one) gpu.Queue(&Api::wait);
}

}  // namespace kvffi
