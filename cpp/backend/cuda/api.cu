// The one file that nvcc compiles: the kernels and CUDA's runtime, behind the table of cuda_api.h.
#include "backend/cuda/attention.cuh"
#include "backend/cuda/copies.cuh"

namespace kvffi::cuda {
namespace {

static_assert(kOutOfMemory == cudaErrorMemoryAllocation);

constexpr int kArchitectures[] = {__CUDA_ARCH_LIST__};  // ascending

cudaStream_t Native(Stream stream) { return static_cast<cudaStream_t>(stream); }

Status Capability(int device, int* capability) {
  int major = 0;
  int minor = 0;
  Status status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  if (status != cudaSuccess) return status;
  status = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  *capability = 10 * major + minor;
  return status;
}

Api MakeApi() {
  return {
      .runtime_version = CUDART_VERSION,
      .least_capability = kArchitectures[0] / 10,
      .describe = [](Status status) { return cudaGetErrorString(cudaError_t(status)); },
      .driver_version = [](int* version) -> Status { return cudaDriverGetVersion(version); },
      .count_devices = [](int* count) -> Status { return cudaGetDeviceCount(count); },
      .capability = Capability,
      .get_device = [](int* device) -> Status { return cudaGetDevice(device); },
      .set_device = [](int device) -> Status { return cudaSetDevice(device); },
      .allocate = [](void** data, size_t bytes) -> Status { return cudaMalloc(data, bytes); },
      .free = [](void* data) -> Status { return cudaFree(data); },
      .zero = [](void* data, size_t bytes, Stream stream) -> Status {
        return cudaMemsetAsync(data, 0, bytes, Native(stream));
      },
      .copy = [](void* target, const void* source, size_t bytes, Stream stream) -> Status {
        return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, Native(stream));
      },
      .wait = [](Stream stream) -> Status { return cudaStreamSynchronize(Native(stream)); },
      .write_tokens = CopyTokens<true>,
      .read_tokens = CopyTokens<false>,
      .copy_blocks = CopyBlocks,
      .attend = Attend,
  };
}

}  // namespace
}  // namespace kvffi::cuda

extern "C" const kvffi::cuda::Api* KvffiCudaApi() {
  static const kvffi::cuda::Api api = kvffi::cuda::MakeApi();
  return &api;
}
