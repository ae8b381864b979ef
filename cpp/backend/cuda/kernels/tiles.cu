// Kernels that move tokens between rows and tiles, and between tiles. A thread block takes one
// record, which passes through shared memory in the cache's dtype.
#include "backend/cuda/kernels/launches.h"
#include "backend/cuda/kernels/quantize.cuh"

namespace kvffi::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kLeastBlocks = 7;  // left to itself, the compiler spills to fit more

struct BlockMemory {
  alignas(16) uint16_t entries[16 * kMaxHeadDim];
  QuantizerMemory quantizer;
};

KVFFI_DEVICE void CopyRecord(void* target, const void* source, int bytes) {
  for (int i = threadIdx.x; i < bytes / 16; i += kThreads) {
    static_cast<uint4*>(target)[i] = static_cast<const uint4*>(source)[i];
  }
}

// A Load, and then any Stores.
class RecordBuffer {
 public:
  KVFFI_DEVICE RecordBuffer(const LayerRecords& layer, Side side)
      : dtype_(layer.plain.format.k),
        side_(side),
        dim_(layer.dim(side)),
        padded_(Padded(dim_)),
        memory_(*SharedAt<BlockMemory>(0)) {}

  KVFFI_DEVICE void Load(const Records& records) const {
    const Dtype type = records.format.of(side_);
    if (!IsQuantized(type)) CopyRecord(memory_.entries, records.data(side_), 32 * padded_);
    for (int i = threadIdx.x; IsQuantized(type) && i < 16 * padded_; i += kThreads) {
      float entry = Dequantize(records.data(side_), type, side_, padded_, i);
      // Rounding to the grid may have stepped just past the largest float16.
      if (dtype_ == Dtype::kFloat16 && fabsf(entry) > kLargestFloat16)
        entry = copysignf(kLargestFloat16, entry);
      memory_.entries[i] = Narrow(dtype_, entry);
    }
    __syncthreads();
  }

  KVFFI_DEVICE void Load(const HeadRows& rows, int head, const RowRun& run, const DeviceRope& rope,
                         const int32_t* positions) const {
    const int pairs = padded_ / 2;
    for (int i = threadIdx.x; i < (run.end - run.begin) * pairs; i += kThreads) {
      const int row = run.row + i / pairs;
      const ChannelPair channels(rope, i % pairs);
      ushort2 bits = {};
      if (rows.data != nullptr) {
        bits = channels.Load(rope, channels.turns ? positions[row] : 0, RowOf(rows, row, head),
                             dim_, dtype_);
      }
      memory_.entries[EntryIndex(side_, run.begin + i / pairs, channels.first)] = bits.x;
      memory_.entries[EntryIndex(side_, run.begin + i / pairs, channels.second)] = bits.y;
    }
    __syncthreads();
  }

  // Other lanes may be another sequence's, and are not written. A quantized record has none.
  KVFFI_DEVICE void Store(const Records& records, int begin = 0, int end = 16) const {
    if (const Dtype type = records.format.of(side_); IsQuantized(type)) {
      return BlockQuantizer(memory_.entries, dtype_, side_, dim_, memory_.quantizer)
          .Run(type, records.data(side_));
    }
    if (end - begin == 16) return CopyRecord(records.data(side_), memory_.entries, 32 * padded_);
    auto* target = reinterpret_cast<uint16_t*>(records.data(side_));
    for (int i = threadIdx.x; i < (end - begin) * padded_; i += kThreads) {
      const int at = EntryIndex(side_, begin + i / padded_, i % padded_);
      target[at] = memory_.entries[at];
    }
  }

  KVFFI_DEVICE void Store(const HeadRows& rows, int head, const RowRun& run) const {
    for (int i = threadIdx.x; i < (run.end - run.begin) * dim_; i += kThreads) {
      RowOf(rows, run.row + i / dim_, head)[i % dim_] =
          memory_.entries[EntryIndex(side_, run.begin + i / dim_, i % dim_)];
    }
  }

 private:
  const Dtype dtype_;
  const Side side_;
  const int dim_;
  const int padded_;
  BlockMemory& memory_;
};

// The grid is [run, head, side].
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    AppendKernel(const __grid_constant__ AppendJob job) {
  const RowRun run = job.runs[blockIdx.x];
  const int head = blockIdx.y;
  const bool keys = blockIdx.z == 0;
  const RecordBuffer buffer(job.layer, keys ? Side::kKey : Side::kValue);
  buffer.Load(keys ? job.k : job.v, head, run, keys ? job.rope : DeviceRope{}, job.positions);
  if (run.staged != kNotStaged && job.layer.staged != nullptr) {
    buffer.Store(job.layer.FindStaged(run.staged, head), run.begin, run.end);
  }
  if (run.tile == nullptr) return;
  buffer.Store(job.layer.Find(run.tile, run.sealed, head), run.begin, run.end);
}

// The grid is [run, head].
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    CopyRowsKernel(const __grid_constant__ CopyRowsJob job) {
  const RowRun& run = job.runs[blockIdx.x];
  const int head = blockIdx.y;
  const HeadRows& rows = job.rows;
  const Records records = run.staged != kNotStaged ? job.layer.FindStaged(run.staged, head)
                                                   : job.layer.Find(run.tile, run.sealed, head);
  const RecordBuffer buffer(job.layer, job.side);
  if (job.to_tiles) {
    buffer.Load(rows, head, run, {}, nullptr);
    buffer.Store(records, run.begin, run.end);
  } else {
    buffer.Load(records);
    buffer.Store(rows, head, run);
  }
}

KVFFI_DEVICE void Move(const MoveJob& job, const TileMove& move, int head, Side side) {
  const LayerRecords& layer = job.layer;
  const Records source = job.layouts[move.source.layout].Find(move.source.records, 0, head);
  const Records target = job.layouts[move.target.layout].Find(move.target.records, 0, head);
  const int padded = Padded(layer.dim(side));
  if (move.from_lane != TileMove::kWhole) {
    for (int channel = threadIdx.x; channel < padded; channel += kThreads) {
      reinterpret_cast<uint16_t*>(target.data(side))[EntryIndex(side, move.to_lane, channel)] =
          reinterpret_cast<uint16_t*>(source.data(side))[EntryIndex(side, move.from_lane, channel)];
    }
  } else if (const Dtype type = source.format.of(side); type == target.format.of(side)) {
    CopyRecord(target.data(side), source.data(side), RecordBytes(type, side, padded));
  } else {
    const RecordBuffer buffer(layer, side);
    buffer.Load(source);
    buffer.Store(target);
  }
}

// The grid is [head, side, move]. Moves in order fall to the same thread block, one after another.
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    MoveKernel(const __grid_constant__ MoveJob job) {
  const auto side = static_cast<Side>(static_cast<unsigned>(job.first_side) + blockIdx.y);
  for (int i = blockIdx.z; i < job.num_moves; i += gridDim.z) {
    Move(job, job.moves[i], blockIdx.x, side);
    __syncthreads();
  }
}

}  // namespace

Status Append(const AppendJob& job, Stream stream) {
  const dim3 grid(job.num_runs, job.layer.num_heads, 2);
  return Launch(AppendKernel, job, grid, kThreads, sizeof(BlockMemory), stream);
}

Status CopyRows(const CopyRowsJob& job, Stream stream) {
  const dim3 grid(job.num_runs, job.layer.num_heads);
  return Launch(CopyRowsKernel, job, grid, kThreads, sizeof(BlockMemory), stream);
}

Status MoveTiles(const MoveJob& job, Stream stream) {
  const dim3 grid(job.layer.num_heads, job.num_sides, job.in_order ? 1 : job.num_moves);
  return Launch(MoveKernel, job, grid, kThreads, sizeof(BlockMemory), stream);
}

}  // namespace kvffi::cuda
