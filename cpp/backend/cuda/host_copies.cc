#include "backend/cuda/host_copies.h"

#include <cstring>

#include "backend/cpu/dispatch.h"
#include "backend/cpu/records.h"

namespace kvffi::cuda {
namespace {

constexpr int64_t kChannelBytes = int64_t{1} << 20;

// One side's rows as they lie in a channel.
struct DenseRows {
  DenseRows(const LayerShape& own_shape, Side side) : shape(own_shape), dim(shape.dim(side)) {}

  HeadRows At(std::byte* data) const {
    return HeadRows::Dense(data, shape.num_kv_heads, dim, shape.dtype);
  }
  int64_t TileBytes() const { return kTileTokens * At(nullptr).token_stride; }

  // A file may hold another float type than the cache.
  void Copy(HeadRows target, HeadRows source, const TokenRange& subrange) const {
    for (int64_t token = 0; token < subrange.end - subrange.begin; ++token) {
      for (int64_t head = 0; head < shape.num_kv_heads; ++head) {
        ConvertRow(ActiveKernels(), source.type, source.at(token, head), dim, target.type,
                   target.at(token, head));
      }
    }
  }

  const LayerShape& shape;
  const int64_t dim;
};

int64_t PackedTileBytes(const LayerShape& shape, Side side) {
  return shape.num_kv_heads * shape.RecordSize(side, shape.storage.of(side));
}

}  // namespace

// The use of a channel for one subrange, which takes `bytes` there and starts at row `row` of its
// range.
class HostCopies::Turn {
 public:
  Turn(HostCopies& copies, int64_t own_row, int64_t own_bytes)
      : gpu(copies.device_),
        row(own_row),
        bytes(own_bytes),
        copies_(copies),
        channel_(copies.Acquire()) {
    gpu.UseStream(channel_.stream.get());
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

  ~Turn() {
    const std::lock_guard lock(copies_.mutex_);
    channel_.busy = false;
    copies_.freed_.notify_one();
  }

  std::byte* pinned() const { return channel_.pinned.data(); }
  std::byte* device() const { return channel_.device.data(); }

  void Download() const {
    gpu.Queue(&Api::copy, pinned(), device(), bytes);
    gpu.Queue(&Api::wait);
  }
  void StartUpload() const { gpu.Queue(&Api::copy, device(), pinned(), bytes); }

  Scope gpu;
  const int64_t row;
  const int64_t bytes;

 private:
  HostCopies& copies_;
  Channel& channel_;
};

HostCopies::HostCopies(const CacheConfig& config, const StreamOrder& order)
    : device_(config.device), order_(order) {
  int64_t bytes = kChannelBytes;
  for (const LayerGroup& group : config.groups) {  // one tile must fit
    bytes = std::max(bytes,
                     group.shape.num_kv_heads * RecordBytes(config.dtype, Side::kKey, kMaxHeadDim));
  }
  for (Channel& channel : channels_)
    channel = {PinnedBuffer(bytes), DeviceBuffer(bytes), NewStream()};
}

HostCopies::Channel& HostCopies::Acquire() {
  for (std::unique_lock lock(mutex_);; freed_.wait(lock)) {
    for (Channel& channel : channels_) {
      if (!std::exchange(channel.busy, true)) return channel;
    }
  }
}

// Calls body(subrange, turn) on all threads.
template <typename Body>
void HostCopies::ForEachSubrange(const TokenRange& range, int64_t tile_bytes, const Body& body) {
  if (range.begin == range.end) return;
  range.ForEachSubrange(
      channels_[0].pinned.size() / tile_bytes * kTileTokens,
      [&](const TokenRange& subrange, int64_t row) {
        const Turn turn(*this, row, (subrange.end - subrange.begin) * tile_bytes / kTileTokens);
        order_.Follow(turn.gpu, range.layer);
        body(subrange, turn);
      });
}

void HostCopies::Read(const DeviceLayer& layer, const TokenRange& range, Side side, HeadRows rows) {
  const DenseRows dense(layer.shape(), side);
  ForEachSubrange(range, dense.TileBytes(), [&](const TokenRange& subrange, const Turn& turn) {
    layer.CopyRows(turn.gpu, subrange, side, dense.At(turn.device()), /*to_tiles=*/false);
    turn.Download();
    dense.Copy(rows.from(turn.row), dense.At(turn.pinned()), subrange);
  });
}

void HostCopies::Write(const DeviceLayer& layer, const TokenRange& range, Side side,
                       HeadRows rows) {
  const DenseRows dense(layer.shape(), side);
  ForEachSubrange(range, dense.TileBytes(), [&](const TokenRange& subrange, const Turn& turn) {
    dense.Copy(dense.At(turn.pinned()), rows.from(turn.row), subrange);
    turn.StartUpload();
    layer.CopyRows(turn.gpu, subrange, side, dense.At(turn.device()), /*to_tiles=*/true);
    turn.gpu.Queue(&Api::wait);
  });
}

void HostCopies::Export(const DeviceLayer& layer, const TokenRange& range, Side side,
                        std::byte* records) {
  const int64_t tile_bytes = PackedTileBytes(layer.shape(), side);
  ForEachSubrange(range, tile_bytes, [&](const TokenRange& subrange, const Turn& turn) {
    layer.CopyRecords(turn.gpu, subrange, side, turn.device(), /*to_tiles=*/false);
    turn.Download();
    std::memcpy(records + turn.row / kTileTokens * tile_bytes, turn.pinned(), turn.bytes);
  });
}

void HostCopies::Import(const DeviceLayer& layer, const TokenRange& range, Side side,
                        const std::byte* records) {
  const int64_t tile_bytes = PackedTileBytes(layer.shape(), side);
  ForEachSubrange(range, tile_bytes, [&](const TokenRange& subrange, const Turn& turn) {
    std::memcpy(turn.pinned(), records + turn.row / kTileTokens * tile_bytes, turn.bytes);
    turn.StartUpload();
    layer.CopyRecords(turn.gpu, subrange, side, turn.device(), /*to_tiles=*/true);
    turn.gpu.Queue(&Api::wait);
  });
}

// Calls body(offset, turn) on all threads.
template <typename Body>
void HostCopies::ForEachPiece(int64_t bytes, const Body& body) {
  ParallelRanges(bytes, channels_[0].pinned.size(), [&](int64_t begin, int64_t end) {
    const Turn turn(*this, 0, end - begin);
    order_.Follow(turn.gpu, StreamOrder::kAllLayers);
    body(begin, turn);
  });
}

void HostCopies::Download(std::byte* target, const std::byte* source, int64_t bytes) {
  ForEachPiece(bytes, [&](int64_t offset, const Turn& turn) {
    turn.gpu.Queue(&Api::copy, turn.pinned(), source + offset, turn.bytes);
    turn.gpu.Queue(&Api::wait);
    std::memcpy(target + offset, turn.pinned(), turn.bytes);
  });
}

void HostCopies::Upload(std::byte* target, const std::byte* source, int64_t bytes) {
  ForEachPiece(bytes, [&](int64_t offset, const Turn& turn) {
    std::memcpy(turn.pinned(), source + offset, turn.bytes);
    turn.gpu.Queue(&Api::copy, target + offset, turn.pinned(), turn.bytes);
    turn.gpu.Queue(&Api::wait);
  });
}

}  // namespace kvffi::cuda
