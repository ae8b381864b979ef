// Kernels that move tokens into and out of their slots, and that copy blocks.
#pragma once

#include "backend/cuda/vllm/layout.cuh"

namespace kvffi::cuda::vllm {

constexpr int kCopyThreads = 256;

// One thread block for each token. Padding is skipped. So is a slot outside the cache, which reads
// as NaN.
template <bool kWrite>
__global__ void __launch_bounds__(kCopyThreads) CopyTokensKernel(TokenCopy job) {
  const Pages& pages = job.pages;
  const int64_t token = blockIdx.x;
  const int64_t slot = IndexAt(job.slots, token);
  const bool inside = slot >= 0 && slot < pages.num_blocks * pages.block_size;
  if (slot == -1 || (kWrite && !inside)) return;
  const int64_t block = slot / pages.block_size;
  const int64_t offset = slot % pages.block_size;
  for (int64_t i = threadIdx.x; i < pages.num_heads * pages.head_size; i += kCopyThreads) {
    const int64_t head = i / pages.head_size;
    const int64_t channel = i % pages.head_size;
    uint16_t& key = RowAt(job.keys, token, head)[channel];
    uint16_t& value = RowAt(job.values, token, head)[channel];
    if (!inside) {
      key = value = kNanBits;
      continue;
    }
    const int64_t start = HeadStart(pages, block, head);
    const int64_t octet = channel / kOctet * pages.block_size + offset;
    uint16_t& stored_key = pages.keys[start + octet * kOctet + channel % kOctet];
    uint16_t& stored_value = pages.values[start + channel * pages.block_size + offset];
    (kWrite ? stored_key : key) = kWrite ? key : stored_key;
    (kWrite ? stored_value : value) = kWrite ? value : stored_value;
  }
}

// One thread block for each pair and cache. The host has checked the pairs.
__global__ void __launch_bounds__(kCopyThreads)
    CopyBlocksKernel(const __grid_constant__ BlockCopy job) {
  const BlockCopy::Pair pair = job.pairs[blockIdx.x];
  const BlockCopy::Cache cache = job.caches[blockIdx.y];
  const int64_t count = cache.block_bytes / int64_t{sizeof(uint4)};
  const uint4* __restrict__ source = static_cast<uint4*>(cache.data) + pair.source * count;
  uint4* __restrict__ target = static_cast<uint4*>(cache.data) + pair.target * count;
  for (int64_t i = threadIdx.x; i < count; i += kCopyThreads) target[i] = source[i];
}

template <bool kWrite>
Status CopyTokens(const TokenCopy& job, Stream stream) {
  return Launch(CopyTokensKernel<kWrite>, job, dim3(job.count), kCopyThreads, 0, stream);
}

inline Status CopyBlocks(const BlockCopy& job, Stream stream) {
  const dim3 grid(job.num_pairs, job.num_caches);
  return Launch(CopyBlocksKernel, job, grid, kCopyThreads, 0, stream);
}

}  // namespace kvffi::cuda::vllm
