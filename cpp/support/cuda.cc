#include "support/cuda.h"

#include <tvm/ffi/extra/c_env_api.h>

#include "support/error.h"

// Gives way to the definition in cpp/cuda/, when that is linked in.
extern "C" [[gnu::weak]] const kvffi::cuda::Api* KvffiCudaApi() { return nullptr; }

namespace kvffi::cuda {
namespace {

std::string VersionText(int version) { return Concat(version / 1000, ".", version % 1000 / 10); }

// Why the kernels cannot run on a GPU; empty if they can.
std::string Obstacle(const Api* api, int device) {
  if (api == nullptr) {
    return "kvffi was built without CUDA; with nvcc on the PATH, run "
           "`KVFFI_CUDA=ON pip install .` in a clone";
  }
  int count = 0;
  if (const Status status = api->count_devices(&count); status != 0) {
    int driver = 0;
    api->driver_version(&driver);
    if (driver == 0) return "no NVIDIA driver is installed";
    if (driver / 1000 >= api->runtime_version / 1000) return api->describe(status);
    return Concat("the NVIDIA driver is for CUDA ", VersionText(driver), "; update it to ",
                  VersionText(api->runtime_version));
  }
  if (device < 0 || device >= count) return Concat("the number of GPUs is ", count);
  int capability = 0;
  if (const Status status = api->capability(device, &capability); status != 0) {
    return api->describe(status);
  }
  if (capability >= api->least_capability) return "";
  return Concat("the GPU is sm_", capability, ", and the kernels need sm_", api->least_capability);
}

int CurrentDevice(const Api* api) {
  int device = 0;
  return api != nullptr && api->get_device(&device) == 0 ? device : 0;
}

}  // namespace

std::string Summary() {
  const Api* api = KvffiCudaApi();
  if (api == nullptr) return "not built";
  const std::string version = VersionText(api->runtime_version);
  const std::string obstacle = Obstacle(api, CurrentDevice(api));
  if (!obstacle.empty()) return Concat(version, ", not usable: ", obstacle);
  int count = 0;
  api->count_devices(&count);
  return Concat(version, ", ", count, count == 1 ? " GPU" : " GPUs");
}

std::optional<DLDevice> UsableDevice() {
  const Api* api = KvffiCudaApi();
  const int device = CurrentDevice(api);
  if (!Obstacle(api, device).empty()) return std::nullopt;
  return DLDevice{kDLCUDA, device};
}

Scope::Scope(DLDevice device) : api_(KvffiCudaApi()), device_(device) {
  if (const std::string obstacle = Obstacle(api_, device.device_id); !obstacle.empty()) {
    Fail(Error::kRuntime, "cannot use cuda:", device.device_id, ": ", obstacle);
  }
  stream_ = TVMFFIEnvGetStream(kDLCUDA, device.device_id);
  Check(api_->get_device(&previous_));
  if (previous_ != device.device_id) Check(api_->set_device(device.device_id));
}

Scope::~Scope() {
  if (previous_ != device_.device_id) api_->set_device(previous_);
}

void Scope::Check(Status status) const {
  if (status == 0) return;
  Fail(status == kOutOfMemory ? Error::kMemory : Error::kRuntime,
       "CUDA failed on cuda:", device_.device_id, ": ", api_->describe(status));
}

}  // namespace kvffi::cuda
