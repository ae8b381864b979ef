// What all kernels share: element types, warps, shared memory and launching.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "support/cuda_api.h"
#include "support/numbers.h"

#define KVFFI_DEVICE __device__ __forceinline__

extern __shared__ float4 kvffi_shared_memory[];

namespace kvffi::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFF;
constexpr uint16_t kNanBits = 0x7FFF;  // in float16 and in bfloat16

struct Float16 {
  static constexpr Dtype kType = Dtype::kFloat16;
  static constexpr uint32_t kOnes = 0x3C003C00;  // a pair

  static KVFFI_DEVICE float Widen(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
  static KVFFI_DEVICE uint16_t Narrow(float x) { return __half_as_ushort(__float2half_rn(x)); }
};

struct BFloat16 {
  static constexpr Dtype kType = Dtype::kBFloat16;
  static constexpr uint32_t kOnes = 0x3F803F80;

  static KVFFI_DEVICE float Widen(uint16_t bits) { return __uint_as_float(uint32_t{bits} << 16); }
  static KVFFI_DEVICE uint16_t Narrow(float x) {
    return __bfloat16_as_ushort(__float2bfloat16_rn(x));
  }
};

// The same, for code that is not worth compiling for each of the two.
KVFFI_DEVICE float Widen(Dtype type, uint16_t bits) {
  return type == Dtype::kFloat16 ? Float16::Widen(bits) : BFloat16::Widen(bits);
}
KVFFI_DEVICE uint16_t Narrow(Dtype type, float x) {
  return type == Dtype::kFloat16 ? Float16::Narrow(x) : BFloat16::Narrow(x);
}

__host__ KVFFI_DEVICE constexpr int64_t Lesser(int64_t a, int64_t b) { return a < b ? a : b; }

KVFFI_DEVICE int Lane() { return threadIdx.x % kWarpSize; }
KVFFI_DEVICE int Warp() { return threadIdx.x / kWarpSize; }

template <typename T>
KVFFI_DEVICE T* SharedAt(int offset) {
  return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(kvffi_shared_memory) + offset);
}

template <typename Job>
Status Launch(void (*kernel)(Job), Job job, dim3 grid, int threads, size_t shared_bytes,
              Stream stream) {
  void* arguments[] = {&job};
  return cudaLaunchKernel(kernel, grid, dim3(threads), arguments, shared_bytes,
                          static_cast<cudaStream_t>(stream));
}

}  // namespace kvffi::cuda
