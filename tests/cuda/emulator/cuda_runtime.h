// As much of CUDA as cpp/backend/cuda/ uses, for a C++ compiler. runtime.cc and threads.cc
// implement it.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>

#define CUDART_VERSION 13000
#define __CUDA_ARCH_LIST__ 800, 900
#define __host__
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

struct dim3 {
  dim3(unsigned width = 1, unsigned height = 1) : x(width), y(height) {}
  unsigned x, y;
};

extern dim3 threadIdx, blockIdx, blockDim;

void __syncthreads();
void __syncwarp();
float __shfl_xor_sync(unsigned lanes, float value, int flipped_bits);

inline uint4 __ldg(const uint4* source) { return *source; }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInsufficientDriver = 35,
  cudaErrorNoDevice = 100,
};
enum cudaDeviceAttr { cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaMemcpyKind { cudaMemcpyDefault };
using cudaStream_t = struct Stream*;

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaMalloc(void** data, size_t bytes);
cudaError_t cudaFree(void* data);
cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);

namespace emulator {

inline constexpr size_t kMostSharedBytes = 99 << 10;  // on the smallest GPUs from sm_80 on

cudaError_t AllowSharedBytes(void* kernel, size_t bytes);
cudaError_t Launch(void* kernel, const std::function<void()>& thread, dim3 grid, dim3 block,
                   size_t shared_bytes, cudaStream_t stream);
void RunGrid(const std::function<void()>& thread, dim3 grid, dim3 block, size_t shared_bytes);

}  // namespace emulator

template <typename Job>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Job), cudaFuncAttribute /*attribute*/, int value) {
  return emulator::AllowSharedBytes(reinterpret_cast<void*>(kernel), value);
}

template <typename Job>
cudaError_t cudaLaunchKernel(void (*kernel)(Job), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  static_assert(sizeof(Job) <= 4096);
  const auto thread = [=] { kernel(*static_cast<Job*>(arguments[0])); };
  return emulator::Launch(reinterpret_cast<void*>(kernel), thread, grid, block, shared_bytes,
                          stream);
}
