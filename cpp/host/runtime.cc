#include "host/runtime.h"

#include "support/cuda_api.h"
#include "support/device.h"

namespace kvffi {
namespace {

// If neither kvffi nor TVM has CUDA, kvffi's error is the one that says what to do.
bool IsOurs(DLDevice device) {
  if (device.device_type != kDLCUDA) return IsHost(device);
  return KvffiCudaApi() != nullptr || !ffi::Function::GetGlobal("device_api.cuda");
}

// TVM itself fails an internal check, or reads past its table of device types.
void CheckTvmHas(DLDevice device) {
  if (IsOurs(device)) return;
  CheckRange("a device's type", device.device_type, kDLCPU, kDLHexagon);
  constexpr int kExists = 0;
  if (RuntimeFunction("runtime.GetDeviceAttr")(static_cast<int>(device.device_type),
                                               device.device_id, kExists)
          .try_cast<bool>() != true) {
    Fail(Error::kRuntime, "TVM cannot use ", DeviceName(device),
         "; check its build and the driver");
  }
}

}  // namespace

ffi::Function RuntimeFunction(std::string_view name) {
  const auto function = ffi::Function::GetGlobal(name);
  if (!function) Fail(Error::kRuntime, name, " is not registered; load TVM's runtime first");
  return *function;
}

ffi::Tensor EmptyOnDevice(const ffi::Shape& shape, DLDataType dtype, DLDevice device) {
  if (device.device_type == kDLCPU) return ZerosTensor(shape, dtype);
  if (IsOurs(device)) return EmptyTensorOn(shape, dtype, device);
  TensorBytes(shape, dtype);  // checks the shape
  CheckTvmHas(device);
  return RuntimeFunction("runtime.TVMTensorAllocWithScope")(shape, dtype, device, nullptr)
      .cast<ffi::Tensor>();
}

void CopyTensor(ffi::TensorView source, ffi::TensorView target) {
  if (!IsOurs(source.device()) || !IsOurs(target.device())) {
    CheckTvmHas(source.device());
    CheckTvmHas(target.device());
    RuntimeFunction("runtime.TVMTensorCopyFromTo")(source, target);
    return;
  }
  CopyBytes(TensorArg("target", target).data(), target.device(), TensorArg("source", source).data(),
            source.device(), TensorBytes(source.shape(), source.dtype()));
}

}  // namespace kvffi
