// The attention kernel, for decode and prefill and every storage type. A thread block loads its
// queries, its teams stream tiles through shared memory to their warps' softmax, and it merges what
// the teams found. jobs.h has the words.
#pragma once

#include "backend/cuda/kernels/launches.h"
#include "backend/cuda/kernels/softmax.cuh"

namespace kvffi::cuda {

// Offsets in a thread block's shared memory, where the queries come first. In the end the partial
// rows take the place of it all.
struct SharedLayout {
  __host__ KVFFI_DEVICE constexpr explicit SharedLayout(Geometry g)
      : ring_bytes(g.prefill ? 3 * g.stage_tiles() * 64 * g.dim
                             : 2 * 64 * (g.dim < 128 ? 128 : g.dim)),
        scale_bytes(g.dim * ScaleTable<Float16>::kBytesPerScale),
        rotated_bytes(g.stage_tiles() * 32 * g.dim),
        rings(g.rows() * g.dim * 2),
        scales(rings + g.teams() * ring_bytes),
        visible(scales + g.warps() * scale_bytes),
        lanes(visible + g.rows() * sizeof(Visible)),
        rotated(lanes + g.teams() * Geometry::kMaxStages * g.stage_tiles() * sizeof(TileLanes)),
        end(rotated + g.teams() * rotated_bytes) {}

  // Only a kernel that rotates keys needs the last part.
  constexpr int Bytes(bool rotate_keys) const { return rotate_keys ? end : rotated; }

  int ring_bytes, scale_bytes, rotated_bytes;  // of one team or warp
  int rings, scales, visible, lanes, rotated, end;
};

template <typename Type, int kDim, bool kPrefill, bool kRules>
class BlockAttention {
 public:
  static constexpr int kWarps = Geometry{kDim, kPrefill}.warps();

  KVFFI_DEVICE explicit BlockAttention(const Work& work) : work_(work), job_(work.job) {}

  KVFFI_DEVICE void Run() {
    const int parts = work_.NumParts();
    if (work_.item.part >= parts) return;
    int begin = 0;
    int end = 0;
    if (work_.FirstKey() < work_.EndKey()) {
      const int first = work_.FindRun(work_.FirstKey());
      const int count = work_.FindRun(work_.EndKey() - 1) + 1 - first;
      const auto start = [&](int part) {
        return first + count / parts * part + min(part, count % parts);
      };
      begin = start(work_.item.part);
      end = start(work_.item.part + 1);
    }
    LoadQueries();
    __syncthreads();

    Softmax softmax(work_, FirstRow(), SharedAt<std::byte>(FirstRow() * kDim * 2),
                    SharedAt<Visible>(Shared().visible) + FirstRow(),
                    SharedAt<LaneScales>(Shared().scales + Warp() * Shared().scale_bytes));
#pragma unroll 1
    for (int stop = 0; begin < end; begin = stop) {
      const bool sealed = begin < work_.item.seq.num_sealed;
      stop = sealed ? min(end, work_.item.seq.num_sealed) : end;
      Stream(softmax, begin, stop, sealed);
    }
    __syncthreads();  // all have left the queries and rings
    softmax.Store(SharedAt<float>(0) + Warp() * kWarpRows * kPartial, kPartial);
    __syncthreads();
    StoreRows(/*whole=*/parts == 1);
  }

 private:
  static constexpr int kTeams = Geometry{kDim, kPrefill}.teams();
  static constexpr int kTeamThreads = kWarps * kWarpSize / kTeams;
  static constexpr int kRows = Geometry{kDim, kPrefill}.rows();
  static constexpr int kWarpRows = Geometry{kDim, kPrefill}.warp_rows();
  static constexpr int kTiles = Geometry{kDim, kPrefill}.stage_tiles();
  static constexpr int kTileThreads = kTeamThreads / kTiles;  // that fetch one tile of a stage
  static constexpr int kPartial = Geometry{kDim, kPrefill}.partial_floats();
  static_assert(kTeams * kRows * kPartial * 4 <= SharedLayout(Geometry{kDim, kPrefill}).rotated);
  static_assert(SharedLayout(Geometry{kDim, kPrefill}).end <=
                99 << 10);  // as the smallest GPUs allow

  using Softmax = WarpSoftmax<Type, kDim, kWarpRows / 16, kTiles, kRules>;

  static KVFFI_DEVICE constexpr SharedLayout Shared() {
    return SharedLayout(Geometry{kDim, kPrefill});
  }
  static KVFFI_DEVICE int Team() { return kPrefill ? 0 : Warp(); }
  static KVFFI_DEVICE int FirstRow() { return kPrefill ? Warp() * kWarpRows : 0; }
  static KVFFI_DEVICE int OwnTile() { return threadIdx.x % kTeamThreads / kTileThreads; }
  static KVFFI_DEVICE int TileThread() { return threadIdx.x % kTileThreads; }
  static KVFFI_DEVICE void SyncTeam() { kPrefill ? __syncthreads() : __syncwarp(); }

  // Rows past the item's last are zeros, and see what it sees.
  KVFFI_DEVICE void LoadQueries() const {
    const int num_rows = work_.item.num_rows;
    for (int row = threadIdx.x; row < kRows; row += kWarps * kWarpSize) {
      SharedAt<Visible>(Shared().visible)[row] = work_.VisibleTo(min(row, num_rows - 1));
    }
#pragma unroll 4
    for (int row = Warp(); row < kRows; row += kWarps) {
      const int token = work_.item.seq.first_token + work_.Token(min(row, num_rows - 1));
      const uint16_t* query = RowOf(job_.q, token, work_.Head(row));
      const int position = job_.positions[token];
      std::byte* record = SharedAt<std::byte>(row / 16 * kDim * 32);
#pragma unroll
      for (int i = 0; i < kDim / 2 / kWarpSize; ++i) {
        const ChannelPair channels(job_.rope, i * kWarpSize + Lane());
        const ushort2 bits = channels.Load(job_.rope, position, query,
                                           row < num_rows ? job_.layer.k_dim : 0, Type::kType);
        SwizzledEntry(record, EntryIndex(Side::kValue, row % 16, channels.first)) = bits.x;
        SwizzledEntry(record, EntryIndex(Side::kValue, row % 16, channels.second)) = bits.y;
      }
    }
  }

  // Runs [begin, end) of the sequence, which are all sealed or all not. While the team works on one
  // stage of its ring, the others are on their way. Quantized tiles are smaller, so more stages
  // fit.
  KVFFI_DEVICE void Stream(Softmax& softmax, int begin, int end, bool sealed) const {
    constexpr int kStride = kTeams * kTiles;  // runs from one of a team's stages to its next
    const TileLayout& layout = sealed ? job_.layer.sealed : job_.layer.plain;
    const int tile_bytes = static_cast<int>(layout.pair_bytes);
    const int stages = min(Geometry::kMaxStages, Shared().ring_bytes / (kTiles * tile_bytes));
    std::byte* const ring = SharedAt<std::byte>(Shared().rings + Team() * Shared().ring_bytes);
    TileLanes* const lanes =
        SharedAt<TileLanes>(Shared().lanes) + Team() * Geometry::kMaxStages * kTiles;
    const KeyRun* const runs = job_.runs + work_.item.seq.first_run;
    const int first_key = work_.FirstKey();
    const int end_key = work_.EndKey();

    begin += Team() * kTiles;
    int ahead = begin;                                   // the first run of the next stage to fetch
    KeyRun run = runs[min(ahead + OwnTile(), end - 1)];  // read a stage early, to hide its latency
    const auto fetch = [&](int stage) {
      if (ahead < end) {
        const int slot = stage * kTiles + OwnTile();
        const int low = min(16, max(run.begin, first_key - run.index));
        const int high = ahead + OwnTile() < end ? min(run.end, end_key - run.index) : 0;
        const uint32_t used = ((1U << high) - 1) >> low << low;
        if (TileThread() == 0) lanes[slot] = {run.index, used};
        Fetch(ring + slot * tile_bytes, run, layout, used);
      }
      CommitCopies();
      ahead += kStride;
      run = runs[min(ahead + OwnTile(), end - 1)];
    };
#pragma unroll 1
    for (int stage = 0; stage < stages - 1; ++stage) fetch(stage);
#pragma unroll 1
    for (int stage = 0, freed = stages - 1; begin < end; begin += kStride) {
      stages == 2 ? AwaitCopies<0>() : stages == 3 ? AwaitCopies<1>() : AwaitCopies<2>();
      SyncTeam();  // this stage has arrived, and all have left the one before
      fetch(freed);
      std::byte* const keys = ring + stage * kTiles * tile_bytes;
      TileSet tiles = {keys,       keys + layout.key_bytes, tile_bytes,
                       tile_bytes, layout.format,           lanes + stage * kTiles};
      if (job_.rotate_keys) RotateKeys(tiles, keys);
      if (FirstRow() < work_.item.num_rows) softmax.Add(tiles);
      freed = stage;
      stage = stage + 1 == stages ? 0 : stage + 1;
    }
    SyncTeam();  // before the ring is used again
  }

  KVFFI_DEVICE void Fetch(std::byte* target, const KeyRun& run, const TileLayout& layout,
                          uint32_t used) const {
    const int64_t pair = run.staged ? run.tile * job_.layer.num_heads : job_.layer.first_pair;
    std::byte* tile = run.staged ? job_.layer.staged : reinterpret_cast<std::byte*>(run.tile);
    const std::byte* source = layout.Find(tile, 0, pair + work_.kv_head).k;
    const int key_bytes = static_cast<int>(layout.key_bytes);
    FetchRecord(target, source, key_bytes, layout.format.k, true);
    // A weight of zero does not hide NaN, so the values of unused lanes become zeros. Threads step
    // by whole blocks, so each copies parts of the same token throughout.
    FetchRecord(target + key_bytes, source + key_bytes,
                static_cast<int>(layout.pair_bytes) - key_bytes, layout.format.v,
                (used >> TileThread() / 2 % 16 & 1) != 0);
  }

  static KVFFI_DEVICE void FetchRecord(std::byte* target, const std::byte* source, int bytes,
                                       Dtype type, bool floats_wanted) {
    const int own = 16 * TileThread();
    target += IsQuantized(type) ? own : Swizzle(own);
#pragma unroll
    for (int at = 0; at < 32 * kDim; at += 16 * kTileThreads) {
      if (at + own < bytes)
        CopyAsync(target + at, source + own + at, IsQuantized(type) || floats_wanted);
    }
  }

  // Inline RoPE: points `tiles` to a rotated copy of their keys.
  KVFFI_DEVICE void RotateKeys(TileSet& tiles, std::byte* keys) const {
    std::byte* const rotated =
        SharedAt<std::byte>(Shared().rotated + Team() * Shared().rotated_bytes);
    std::byte* const source = keys + OwnTile() * tiles.key_stride;
    std::byte* const target = rotated + OwnTile() * 32 * kDim;
    const TileLanes lanes = tiles.lanes[OwnTile()];
    const int token = TileThread() % 16;
    const int padded = Padded(job_.layer.k_dim);
    const int position = (lanes.used >> token & 1) != 0 ? work_.Position(lanes.index + token) : 0;
    const auto load = [&](int channel) {
      const int index = EntryIndex(Side::kKey, token, channel);
      return IsQuantized(tiles.format.k)
                 ? Dequantize(source, tiles.format.k, Side::kKey, padded, index)
                 : Type::Widen(SwizzledEntry(source, index));
    };
#pragma unroll 1
    for (int pair = TileThread() / 16; pair < padded / 2; pair += kTileThreads / 16) {
      const ChannelPair channels(job_.rope, pair);
      const float2 turned =
          channels.Rotate(job_.rope, position, load(channels.first), load(channels.second));
      SwizzledEntry(target, EntryIndex(Side::kKey, token, channels.first)) = Type::Narrow(turned.x);
      SwizzledEntry(target, EntryIndex(Side::kKey, token, channels.second)) =
          Type::Narrow(turned.y);
    }
    SyncTeam();
    tiles.keys = rotated;
    tiles.key_stride = 32 * kDim;
    tiles.format.k = Type::kType;
  }

  KVFFI_DEVICE void StoreRows(bool whole) const {
#pragma unroll 1
    for (int row = Warp(); row < work_.item.num_rows; row += kWarps) {
      const MergedRow<kDim> merged(SharedAt<float>(0) + row * kPartial, kTeams, kRows * kPartial,
                                   job_.layer.v_dim);
      if (whole) {
        merged.StoreResult(work_, row, Type::kType);
      } else {
        merged.StorePartial(work_.Partial(work_.item.part, row));
      }
    }
  }

  const Work& work_;
  const AttentionJob& job_;
};

// The grid is [item and KV head]. Three decode blocks fit in the shared memory of a large GPU's
// multiprocessor, so their registers must too.
template <typename Type, int kDim, bool kPrefill, bool kRules>
__global__ void __launch_bounds__(BlockAttention<Type, kDim, kPrefill, kRules>::kWarps* kWarpSize,
                                  kPrefill ? 2 : 3)
    AttentionKernel(const __grid_constant__ AttentionJob job) {
  const Work work(job);
  BlockAttention<Type, kDim, kPrefill, kRules>(work).Run();
}

template <typename Type>
auto KernelFor(Geometry geometry) {
  const auto choose = [&]<int kDim>() {
    if (geometry.rules)
      return geometry.prefill ? AttentionKernel<Type, kDim, true, true>
                              : AttentionKernel<Type, kDim, false, true>;
    return geometry.prefill ? AttentionKernel<Type, kDim, true, false>
                            : AttentionKernel<Type, kDim, false, false>;
  };
  return geometry.dim == 64    ? choose.template operator()<64>()
         : geometry.dim == 128 ? choose.template operator()<128>()
                               : choose.template operator()<256>();
}

template <typename Type>
Status PrepareAttention(Geometry geometry, bool rotate_keys, int* blocks) {
  const auto kernel = KernelFor<Type>(geometry);
  const SharedLayout shared(geometry);
  const Status status =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared.end);
  if (status != cudaSuccess) return status;
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, geometry.warps() * kWarpSize,
                                                       shared.Bytes(rotate_keys));
}

template <typename Type>
Status Attend(const AttentionJob& job, Stream stream) {
  return Launch(KernelFor<Type>(job.geometry), job, dim3(job.num_items * job.layer.num_heads),
                job.geometry.warps() * kWarpSize, SharedLayout(job.geometry).Bytes(job.rotate_keys),
                stream);
}

}  // namespace kvffi::cuda
