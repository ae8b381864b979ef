// Element types, addresses in the vLLM layout, and launching.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "backend/cuda/jobs.h"
#include "support/cuda_api.h"

#define KVFFI_DEVICE __device__ __forceinline__

namespace kvffi::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFF;
constexpr int kOctet = 8;              // the elements in one 16-byte load
constexpr uint16_t kNanBits = 0x7FFF;  // in float16 and in bfloat16

struct Float16 {
  static KVFFI_DEVICE float Widen(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
  static KVFFI_DEVICE uint16_t Narrow(float x) { return __half_as_ushort(__float2half_rn(x)); }
};

struct BFloat16 {
  static KVFFI_DEVICE float Widen(uint16_t bits) { return __uint_as_float(uint32_t{bits} << 16); }
  static KVFFI_DEVICE uint16_t Narrow(float x) {
    return __bfloat16_as_ushort(__float2bfloat16_rn(x));
  }
};

__host__ KVFFI_DEVICE constexpr int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }
__host__ KVFFI_DEVICE constexpr int64_t Lesser(int64_t a, int64_t b) { return a < b ? a : b; }

KVFFI_DEVICE int64_t IndexAt(Indices indices, int64_t at) {
  return indices.wide ? static_cast<const int64_t*>(indices.data)[at]
                      : static_cast<const int32_t*>(indices.data)[at];
}

KVFFI_DEVICE uint16_t* RowAt(Rows rows, int64_t token, int64_t head) {
  return rows.data + token * rows.token_stride + head * rows.head_stride;
}

// Where one head of one block starts, in either cache.
KVFFI_DEVICE int64_t HeadStart(const Pages& pages, int64_t block, int64_t head) {
  return (block * pages.num_heads + head) * pages.head_size * pages.block_size;
}

template <typename Job>
Status Launch(void (*kernel)(Job), Job job, dim3 grid, int threads, size_t shared_bytes,
              Stream stream) {
  void* arguments[] = {&job};
  return cudaLaunchKernel(kernel, grid, dim3(threads), arguments, shared_bytes,
                          static_cast<cudaStream_t>(stream));
}

}  // namespace kvffi::cuda
