// Kernels over rows alone: merging attention's results, and the draft workspace's copies.
#include "backend/cuda/kernels/launches.h"
#include "backend/cuda/kernels/work.cuh"

namespace kvffi::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

// The grid is [item and KV head, rows], with a warp for each row.
template <int kDim>
__global__ void __launch_bounds__(kThreads)
    MergePartsKernel(const __grid_constant__ AttentionJob job) {
  const Work work(job);
  const int row = blockIdx.y * kWarps + Warp();
  if (row >= work.item.num_rows || work.NumParts() == 1) return;
  const float* first = work.Partial(0, row);
  MergedRow<kDim>(first, work.NumParts(), work.Partial(1, row) - first, job.layer.v_dim)
      .StoreResult(work, row, job.out.type);
}

KVFFI_DEVICE float LoadFloat(Dtype type, const std::byte* row, int channel) {
  return type == Dtype::kFloat32 ? reinterpret_cast<const float*>(row)[channel]
                                 : Widen(type, reinterpret_cast<const uint16_t*>(row)[channel]);
}

// A warp for each token and head.
__global__ void __launch_bounds__(kThreads) MergeResultsKernel(MergeArgs args) {
  const int64_t row = int64_t{blockIdx.x} * kWarps + Warp();
  if (row >= args.tokens * args.heads || args.other_lse[row] == -INFINITY) return;
  const float max = fmaxf(args.lse[row], args.other_lse[row]);
  const float keep = exp2f(args.lse[row] - max);
  const float weight = exp2f(args.other_lse[row] - max);
  __syncwarp();  // all have read the log-sum
  if (Lane() == 0) args.lse[row] = max + log2f(keep + weight);
  const Dtype type = args.out.type;
  std::byte* out = args.out.at(row / args.heads, row % args.heads);
  const std::byte* other = args.other.at(row / args.heads, row % args.heads);
  for (int c = Lane(); c < args.dim; c += kWarpSize) {
    const float merged =
        (keep * LoadFloat(type, out, c) + weight * LoadFloat(type, other, c)) / (keep + weight);
    if (type == Dtype::kFloat32) {
      reinterpret_cast<float*>(out)[c] = merged;
    } else {
      reinterpret_cast<uint16_t*>(out)[c] = Narrow(type, merged);
    }
  }
}

KVFFI_DEVICE int64_t SlotOf(const GatherJob& job, int64_t row) {
  if (job.indices == nullptr) return job.listed[row];
  const std::byte* index = job.indices + row * job.index_stride;
  return job.wide_indices ? *reinterpret_cast<const int64_t*>(index)
                          : *reinterpret_cast<const int32_t*>(index);
}

// The grid is [row, piece of it]. A slot that does not exist is skipped, or reads as NaN.
__global__ void __launch_bounds__(kThreads) GatherKernel(const __grid_constant__ GatherJob job) {
  const int64_t slot = SlotOf(job, blockIdx.x);
  const bool exists = slot >= 0 && slot < job.num_slots;
  auto* own = reinterpret_cast<uint16_t*>(job.in_order + blockIdx.x * job.order_stride);
  auto* kept = reinterpret_cast<uint16_t*>(job.by_slot + (exists ? slot : 0) * job.slot_stride);
  for (int64_t i = blockIdx.y * kThreads + threadIdx.x; i < job.row_bytes / 2;
       i += gridDim.y * kThreads) {
    if (job.gather) own[i] = exists ? kept[i] : kNanBits;
    if (!job.gather && exists) kept[i] = own[i];
  }
}

}  // namespace

Status MergeParts(const AttentionJob& job, Stream stream) {
  const auto kernel = job.geometry.dim == 64    ? MergePartsKernel<64>
                      : job.geometry.dim == 128 ? MergePartsKernel<128>
                                                : MergePartsKernel<256>;
  const dim3 grid(job.num_items * job.layer.num_heads, job.geometry.rows() / kWarps);
  return Launch(kernel, job, grid, kThreads, 0, stream);
}

Status MergeResults(const MergeArgs& args, Stream stream) {
  const dim3 grid(CeilDiv(args.tokens * args.heads, kWarps));
  return Launch(MergeResultsKernel, args, grid, kThreads, 0, stream);
}

Status Gather(const GatherJob& job, Stream stream) {
  const dim3 grid(job.count, Lesser(256, CeilDiv(job.row_bytes, 16 * kThreads)));
  return Launch(GatherKernel, job, grid, kThreads, 0, stream);
}

}  // namespace kvffi::cuda
