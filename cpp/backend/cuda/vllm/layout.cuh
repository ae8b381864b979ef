// Addresses in the vLLM layout.
#pragma once

#include "backend/cuda/common.cuh"
#include "backend/cuda/vllm/jobs.h"

namespace kvffi::cuda::vllm {

constexpr int kOctet = 8;  // the elements in one 16-byte load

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

}  // namespace kvffi::cuda::vllm
