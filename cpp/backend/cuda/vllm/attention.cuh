// Decode attention. A thread block takes one part of one sequence's context, for up to eight query
// heads of one KV head. Its warps take tiles in turn and meet only at the end. If contexts are
// split, a second kernel merges the parts.
#pragma once

#include "backend/cuda/vllm/warp_attention.cuh"

namespace kvffi::cuda::vllm {

constexpr int kMaxWarps = 8;
constexpr int kMergeThreads = 128;

struct SplitAttention {
  Attention job;
  int64_t num_parts;
  int64_t part_tokens;
};

// A thread block's shared memory: the queries, and then each warp's part.
template <int R>
struct BlockMemory {
  int head_size;

  __host__ KVFFI_DEVICE size_t Bytes(int warps) const {
    const size_t rows = sizeof(float) * R * head_size;
    return rows + warps * (sizeof(WarpMemory<R>) + rows);
  }
  KVFFI_DEVICE float* query() const { return reinterpret_cast<float*>(kvffi_shared_memory); }
  KVFFI_DEVICE WarpMemory<R>& warp(int index) const {
    return *reinterpret_cast<WarpMemory<R>*>(kvffi_shared_memory + Bytes(index) / sizeof(float4));
  }
};

// The query heads of a thread block.
struct Heads {
  KVFFI_DEVICE Heads(const Attention& job, int rows) {
    const auto batches = static_cast<uint32_t>(CeilDiv(job.group, rows));
    const auto kv_heads = static_cast<uint32_t>(job.pages.num_heads);
    const uint32_t skipped = blockIdx.x % batches * rows;
    seq = blockIdx.x / batches / kv_heads;
    kv_head = blockIdx.x / batches % kv_heads;
    first = kv_head * job.group + skipped;
    count = Lesser(rows, job.group - skipped);
  }

  uint32_t seq;
  uint32_t kv_head;
  uint32_t first;
  int count;
};

// One channel of a softmax over some tokens.
struct Partial {
  float max;
  float sum;
  float out;  // not yet divided by the sum

  KVFFI_DEVICE float Result() const { return sum == 0 ? 0 : out / sum; }
};

template <typename PartAt>
KVFFI_DEVICE Partial Merge(int count, PartAt part_at) {
  Partial merged = {kNoScore, 0, 0};
  for (int i = 0; i < count; ++i) merged.max = fmaxf(merged.max, part_at(i).max);
  for (int i = 0; i < count; ++i) {
    const Partial part = part_at(i);
    const float weight = exp2f(part.max - merged.max);
    merged.sum += weight * part.sum;
    merged.out += weight * part.out;
  }
  return merged;
}

template <typename Type, int R>
KVFFI_DEVICE void LoadQueries(const Attention& job, Heads heads, float* query) {
  const int size = job.pages.head_size;
  const float scale = kLog2E * rsqrtf(size);  // to base 2
  for (int i = threadIdx.x; i < R * size; i += blockDim.x) {
    const int r = i / kOctet % R;
    const int channel = i / (kOctet * R) * kOctet + i % kOctet;
    query[i] = 0;
    if (r >= heads.count) continue;
    query[i] = Type::Widen(RowAt(job.query, heads.seq, heads.first + r)[channel]) * scale;
  }
}

template <typename Type, int R>
KVFFI_DEVICE void StoreResults(const SplitAttention& split, Heads heads, BlockMemory<R> memory) {
  const Attention& job = split.job;
  const int size = job.pages.head_size;
  for (int i = threadIdx.x; i < heads.count * size; i += blockDim.x) {
    const int r = i / size;
    const int channel = i % size;
    const Partial merged = Merge(blockDim.x / kWarpSize, [&](int index) {
      WarpMemory<R>& warp = memory.warp(index);
      return Partial{warp.max[r], warp.sum[r], warp.out()[i]};
    });
    const uint16_t result = Type::Narrow(merged.Result());
    if (split.num_parts == 1) {
      RowAt(job.out, heads.seq, heads.first + r)[channel] = result;
      continue;
    }
    const int64_t row = heads.seq * job.pages.num_heads * job.group + heads.first + r;
    const int64_t part = row * job.parts.count + blockIdx.y;
    job.parts.out[part * size + channel] = result;
    if (channel != 0) continue;
    job.parts.maxima[part] = merged.max;
    job.parts.sums[part] = merged.sum;
  }
}

// Up to four heads fit in 128 registers, which lets 16 warps share a multiprocessor.
template <typename Type, int R, bool kWholeOctets>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, R <= 4 ? 2 : 1)
    AttendKernel(const __grid_constant__ SplitAttention split) {
  const Attention& job = split.job;
  const Heads heads(job, R);
  const BlockMemory<R> memory = {job.pages.head_size};
  const int warp = threadIdx.x / kWarpSize;
  WarpAttention<Type, R, kWholeOctets> attention(job, heads.seq, heads.kv_head, memory.query(),
                                                 memory.warp(warp));
  int64_t length = IndexAt(job.lengths, heads.seq);
  if (length < 0 || length > job.max_length) {
    attention.ReportBadIndex();
    length = 0;
  }
  LoadQueries<Type, R>(job, heads, memory.query());
  __syncthreads();  // every warp reads all queries

  const int64_t begin = blockIdx.y * split.part_tokens;
  const int64_t end = Lesser(length, begin + split.part_tokens);
  const int step = blockDim.x / kWarpSize * kWarpTokens;
  for (int64_t first = begin + warp * kWarpTokens; first < end; first += step) {
    attention.AddTile(first, Lesser(kWarpTokens, end - first));
  }
  attention.Finish();
  __syncthreads();  // every thread reads all warps' results
  StoreResults<Type, R>(split, heads, memory);
}

// One thread block for each sequence and query head.
template <typename Type>
__global__ void __launch_bounds__(kMergeThreads) MergeKernel(SplitAttention split) {
  const Attention& job = split.job;
  const int size = job.pages.head_size;
  const auto heads = static_cast<uint32_t>(job.pages.num_heads * job.group);
  for (int channel = threadIdx.x; channel < size; channel += kMergeThreads) {
    const Partial merged = Merge(split.num_parts, [&](int index) {
      const int64_t part = blockIdx.x * job.parts.count + index;
      const float sum = job.parts.sums[part];
      const float result = Type::Widen(job.parts.out[part * size + channel]);
      return Partial{job.parts.maxima[part], sum, result * sum};
    });
    RowAt(job.out, blockIdx.x / heads, blockIdx.x % heads)[channel] = Type::Narrow(merged.Result());
  }
}

// Splits contexts until there are thread blocks enough to fill a large GPU several times over.
inline SplitAttention Split(const Attention& job, int64_t unsplit_blocks) {
  constexpr int64_t kEnoughBlocks = 2048;
  constexpr int64_t kLeastTokens = 512;
  const int64_t wanted = Lesser(job.parts.count, CeilDiv(kEnoughBlocks, unsplit_blocks));
  if (wanted <= 1 || job.max_length <= kLeastTokens) return {job, 1, job.max_length};
  const int64_t tokens = CeilDiv(job.max_length, wanted * kLeastTokens) * kLeastTokens;
  return {job, CeilDiv(job.max_length, tokens), tokens};
}

template <typename Type, int R, bool kWholeOctets>
Status AttendWith(const Attention& job, Stream stream) {
  constexpr size_t kPlainSharedBytes = 48 << 10;  // a kernel has to ask for more
  constexpr int kMostSharedBytes = 96 << 10;      // what every GPU from sm_80 on can give
  const auto kernel = AttendKernel<Type, R, kWholeOctets>;
  const int64_t kv_rows = job.num_seqs * job.pages.num_heads;
  const int64_t blocks = kv_rows * CeilDiv(job.group, R);
  const SplitAttention split = Split(job, blocks);
  const BlockMemory<R> memory = {job.pages.head_size};
  // A long context that stays whole makes up for its few thread blocks with more warps.
  const bool wide = split.num_parts == 1 && job.max_length > 1024;
  const int warps = wide && memory.Bytes(kMaxWarps) <= kPlainSharedBytes ? kMaxWarps : 4;
  Status status = cudaSuccess;
  if (memory.Bytes(warps) > kPlainSharedBytes) {
    status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostSharedBytes);
  }
  if (status != cudaSuccess) return status;
  const dim3 grid(blocks, split.num_parts);
  status = Launch(kernel, split, grid, warps * kWarpSize, memory.Bytes(warps), stream);
  if (status != cudaSuccess || split.num_parts == 1) return status;
  return Launch(MergeKernel<Type>, split, dim3(kv_rows * job.group), kMergeThreads, 0, stream);
}

// The head size is not a template parameter, which keeps the instances few and the build short.
template <typename Type>
Status AttendAs(const Attention& job, Stream stream) {
  if (job.pages.block_size % kOctet != 0) return AttendWith<Type, 4, false>(job, stream);
  if (job.group == 1) return AttendWith<Type, 1, true>(job, stream);
  if (job.group == 2) return AttendWith<Type, 2, true>(job, stream);
  const bool eight_fit = job.pages.head_size <= 512;  // in shared memory
  if (job.group <= 4 || !eight_fit) return AttendWith<Type, 4, true>(job, stream);
  return AttendWith<Type, 8, true>(job, stream);
}

inline Status Attend(const Attention& job, Stream stream) {
  return job.bfloat16 ? AttendAs<BFloat16>(job, stream) : AttendAs<Float16>(job, stream);
}

}  // namespace kvffi::cuda::vllm
