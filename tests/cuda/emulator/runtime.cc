// CUDA's runtime for two emulated GPUs. Work runs at once, and each call leaves a line in a log.
//
// Device memory can be touched only by a copy or by a kernel on its own GPU. It starts as NaN, and
// has margins that AddressSanitizer watches.
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <string>
#include <utility>

#include "cuda_runtime.h"

// The tests set these to play other machines.
int emulated_driver = CUDART_VERSION;
int emulated_gpus = 2;
int emulated_capability = 80;

namespace {

constexpr size_t kMargin = 1 << 20;
constexpr size_t kMemoryBytes = size_t{16} << 30;
constexpr size_t kHuge = 64 << 20;  // such memory is never filled, so it takes no room
constexpr int kEveryDevice = -1;

struct Allocation {
  size_t bytes;
  int device;
};

// Never destroyed, since Python may free tensors late.
auto& allocations = *new std::map<char*, Allocation>;
auto& shared_limits = *new std::map<void*, size_t>;
auto& calls = *new std::string;
thread_local int current_device = 0;

void Log(const char* call, cudaStream_t stream = nullptr) {
  calls += std::string(call) + " " + std::to_string(current_device) + " " +
           std::to_string(reinterpret_cast<uintptr_t>(stream)) + "\n";
}

template <typename Work>
cudaError_t WithMemoryOf(int device, Work work) {
  const auto protect = [=](int access) {
    for (const auto& [data, allocation] : allocations) {
      if (device != kEveryDevice && device != allocation.device) continue;
      mprotect(data, allocation.bytes, access);
    }
  };
  protect(PROT_READ | PROT_WRITE);
  work();
  protect(PROT_NONE);
  return cudaSuccess;
}

}  // namespace

// The calls since the last look, each as "name device stream".
extern "C" const char* TakeCalls() {
  static std::string taken;
  taken = std::exchange(calls, "");
  return taken.c_str();
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorNoDevice ? "no CUDA-capable device is detected" : "an emulated error";
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = emulated_driver;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (emulated_driver < CUDART_VERSION) return cudaErrorInsufficientDriver;
  *count = emulated_gpus;
  return emulated_gpus == 0 ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  const bool major = attribute == cudaDevAttrComputeCapabilityMajor;
  *value = major ? emulated_capability / 10 : emulated_capability % 10;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** result, size_t bytes) {
  Log("allocate");
  if (bytes > kMemoryBytes) return cudaErrorMemoryAllocation;
  void* mapped = mmap(nullptr, bytes + 2 * kMargin, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return cudaErrorMemoryAllocation;
  char* data = static_cast<char*>(mapped) + kMargin;
  std::memset(data, 0xFF, bytes < kHuge ? bytes : 0);
  mprotect(data, bytes, PROT_NONE);
  __asan_poison_memory_region(mapped, kMargin);
  __asan_poison_memory_region(data + bytes, kMargin);
  allocations[data] = {bytes, current_device};
  *result = data;
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  Log("free");
  char* data = static_cast<char*>(pointer);
  const size_t bytes = allocations.at(data).bytes;
  allocations.erase(data);
  __asan_unpoison_memory_region(data - kMargin, kMargin);
  __asan_unpoison_memory_region(data + bytes, kMargin);
  munmap(data - kMargin, bytes + 2 * kMargin);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  Log("fill", stream);
  if (value == 0 && bytes >= kHuge && madvise(data, bytes, MADV_DONTNEED) == 0) return cudaSuccess;
  return WithMemoryOf(current_device, [=] { std::memset(data, value, bytes); });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  Log("copy", stream);
  return WithMemoryOf(kEveryDevice, [=] { std::memcpy(target, source, bytes); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Log("wait", stream);
  return cudaSuccess;
}

cudaError_t emulator::AllowSharedBytes(void* kernel, size_t bytes) {
  if (bytes > kMostSharedBytes) return cudaErrorInvalidValue;
  shared_limits[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t emulator::Launch(void* kernel, const std::function<void()>& thread, dim3 grid,
                             dim3 block, size_t shared_bytes, cudaStream_t stream) {
  Log("launch", stream);
  const bool fits = grid.x <= INT32_MAX && grid.y <= 65535 && block.x <= 1024 &&
                    shared_bytes <= std::max<size_t>(48 << 10, shared_limits[kernel]);
  if (!fits || std::min({grid.x, grid.y, block.x}) == 0) return cudaErrorInvalidValue;
  return WithMemoryOf(current_device, [&] { RunGrid(thread, grid, block, shared_bytes); });
}
