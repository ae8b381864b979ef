// One layer group's tiles on a GPU, and the calls that move tokens in them outside attention.
#pragma once

#include "backend/backend.h"
#include "backend/cuda/jobs.h"
#include "backend/staging.h"
#include "backend/tile_arrays.h"
#include "support/cuda_resources.h"

namespace kvffi::cuda {

// The calls in this file only queue kernels.
class DeviceStore : public TileArrays<DeviceBuffer> {
 public:
  using TileArrays::TileArrays;

  std::byte* Address(TileId tile) const { return Find(tile, 0).k; }
  bool IsSealed(TileId tile) const { return shape_.quantized() && tile >= 0; }
  RowRun RunAt(TileId tile, const Run& run, int64_t row, int64_t staged) const {
    return {Address(tile),
            static_cast<int32_t>(row),
            static_cast<int32_t>(staged),
            static_cast<uint8_t>(run.begin),
            static_cast<uint8_t>(run.end),
            IsSealed(tile)};
  }

  void Apply(const Scope& gpu, std::span<const PageEdit> edits) const;  // of this group
};

// One layer of a DeviceStore.
struct DeviceLayer {
  const DeviceStore& store;
  int64_t index;  // among the group's layers
  const StagedTiles* staged = nullptr;

  const LayerShape& shape() const { return store.shape(); }
  LayerRecords records() const;

  // As Backend's Read and Export, or its Write and Import if `to_tiles`, for memory on the GPU.
  void CopyRows(const Scope& gpu, const TokenRange& range, Side side, HeadRows rows,
                bool to_tiles) const;
  void CopyRecords(const Scope& gpu, const TokenRange& range, Side side, std::byte* packed,
                   bool to_tiles) const;
  // Stages the step's whole tiles again, from the pool.
  void Restage(const Scope& gpu, const StepPlan& plan, int32_t group) const;
};

}  // namespace kvffi::cuda
