#include "snapshot/tensors.h"

#include "support/threads.h"

namespace kvffi {
namespace {

// Small enough to stay in the L2 cache between the system call, the checksum and the pages.
constexpr int64_t kChunkBytes = int64_t{192} << 10;

const TensorEntry& TensorOf(const Manifest& manifest, Side side, bool groups) {
  return *manifest.FindTensor(Concat(side == Side::kKey ? "k" : "v", groups ? "_groups" : ""));
}

// Part of one layer of a [layer, item, ...] tensor.
struct Chunk {
  int64_t layer;  // of the tensor
  int64_t begin;  // items
  int64_t end;
  int64_t offset;
  std::span<std::byte> buffer;
};

// Chunks meet where (skew + item) is a multiple of `multiple`.
template <typename Body>
void ForEachChunk(const TensorEntry& tensor, int64_t multiple, int64_t skew, const Body& body) {
  if (tensor.bytes == 0) return;
  const int64_t items = tensor.shape[1];
  const int64_t item_bytes = tensor.bytes / tensor.shape[0] / items;
  const int64_t step = RoundUp(CeilDiv(kChunkBytes, item_bytes), multiple);
  const int64_t per_layer = CeilDiv(skew + items, step);
  ParallelFor(tensor.shape[0] * per_layer, [&](int64_t i) {
    thread_local Scratch scratch;
    const int64_t layer = i / per_layer;
    const int64_t begin = std::max<int64_t>(0, i % per_layer * step - skew);
    const int64_t end = std::min(items, (i % per_layer + 1) * step - skew);
    const int64_t bytes = (end - begin) * item_bytes;
    body(Chunk{layer,
               begin,
               end,
               (layer * items + begin) * item_bytes,
               {scratch.Get<std::byte>(bytes), static_cast<size_t>(bytes)}});
  });
}

HeadRows RowsIn(std::byte* data, const SnapshotHeader& header, const CacheConfig& config,
                Side side) {
  return HeadRows::Dense(data, config.num_kv_heads, config.head_dim, header.RowType(config, side));
}

// Calls visit(entry in the chunk, index in `importance`).
template <typename Visit>
void ForEachImportance(const Chunk& chunk, const SnapshotHeader& header, const CacheConfig& config,
                       const Visit& visit) {
  auto* entry = reinterpret_cast<float*>(chunk.buffer.data());
  for (int64_t token = chunk.begin; token < chunk.end; ++token) {
    const int64_t row = token * config.num_layers + header.layer_begin + chunk.layer;
    for (int64_t head = 0; head < config.num_qo_heads; ++head)
      visit(*entry++, row * config.num_qo_heads + head);
  }
}

}  // namespace

void WriteTensors(const Lease& lease, const SnapshotHeader& header, SnapshotWriter& writer,
                  Sink& sink) {
  const CacheConfig& config = lease.config();
  const Sequence& seq = lease.sequence();
  const auto write = [&](const TensorEntry& tensor, int64_t multiple, const auto& fill) {
    ForEachChunk(tensor, multiple, 0, [&](const Chunk& chunk) {
      fill(chunk, header.layer_begin + chunk.layer);
      writer.Write(sink, tensor, chunk.offset, chunk.buffer);
    });
  };
  if (const TensorEntry* tensor = writer.manifest().FindTensor("importance")) {
    const std::vector<float>& importance = seq.retrieval.importance;
    write(*tensor, 1, [&](const Chunk& chunk, int64_t /*layer*/) {
      ForEachImportance(chunk, header, config, [&](float& entry, int64_t index) {
        entry = index < std::ssize(importance) ? importance[index] : 0;
      });
    });
  }
  // Quantized tokens go with the dropped ones that share their tiles, since those shape the scales.
  // Only whole tiles of the gap are skipped.
  const int64_t skipped = header.window.size > 0 ? seq.window.gap - header.window.gap : 0;
  const int64_t after_sinks = RoundUp(header.window.sinks, kTileTokens);
  const auto slots = [&](int64_t layer, int64_t begin, int64_t end) {
    const int64_t shift = begin < after_sinks ? 0 : skipped;
    return lease.TokensByOffset(layer, begin + shift, end + shift);
  };
  const bool quantized = header.storage.quantized();
  const int64_t first_row = header.begin + header.num_tiles() * kTileTokens;
  for (const Side side : config.stored_sides()) {
    write(TensorOf(writer.manifest(), side, false), kTileTokens,
          [&](const Chunk& chunk, int64_t layer) {
            const int64_t begin = first_row + chunk.begin;
            const int64_t end = first_row + chunk.end;
            lease.backend().Read(
                quantized ? slots(layer, begin, end) : lease.Tokens(layer, begin, end), side,
                RowsIn(chunk.buffer.data(), header, config, side));
          });
  }
  for (const Side side : quantized ? config.stored_sides() : std::span<const Side>()) {
    const TensorEntry& tensor = TensorOf(writer.manifest(), side, true);
    write(tensor, 1, [&](const Chunk& chunk, int64_t layer) {
      const int64_t begin = header.begin + chunk.begin * kTileTokens;
      const int64_t end = header.begin + chunk.end * kTileTokens;
      const int64_t middle = std::clamp(after_sinks, begin, end);
      const int64_t tile_bytes = config.num_kv_heads * tensor.shape[3];
      lease.backend().Export(slots(layer, begin, middle), side, chunk.buffer.data());
      lease.backend().Export(slots(layer, middle, end), side,
                             chunk.buffer.data() + (middle - begin) / kTileTokens * tile_bytes);
    });
  }
}

std::vector<float> ReadTensors(const Lease& lease, const SnapshotHeader& header,
                               SnapshotReader& reader) {
  const CacheConfig& config = lease.config();
  const auto read = [&](const TensorEntry& tensor, int64_t multiple, int64_t skew,
                        const auto& use) {
    ForEachChunk(tensor, multiple, skew, [&](const Chunk& chunk) {
      reader.Read(tensor, chunk.offset, chunk.buffer);
      use(chunk, header.layer_begin + chunk.layer);
    });
  };
  std::vector<float> importance;
  if (const TensorEntry* tensor = reader.manifest().FindTensor("importance")) {
    importance.assign((header.end - header.begin) * config.num_layers * config.num_qo_heads, 0);
    read(*tensor, 1, 0, [&](const Chunk& chunk, int64_t /*layer*/) {
      ForEachImportance(chunk, header, config,
                        [&](float entry, int64_t index) { importance[index] = entry; });
    });
  }
  const int64_t first_row = header.begin + header.num_tiles() * kTileTokens;
  for (const Side side : config.stored_sides()) {
    read(TensorOf(reader.manifest(), side, false), kTileTokens, first_row % kTileTokens,
         [&](const Chunk& chunk, int64_t layer) {
           lease.backend().Write(
               lease.Tokens(layer, first_row + chunk.begin, first_row + chunk.end), side,
               RowsIn(chunk.buffer.data(), header, config, side));
         });
    if (!header.storage.quantized()) continue;
    read(TensorOf(reader.manifest(), side, true), 1, 0, [&](const Chunk& chunk, int64_t layer) {
      lease.backend().Import(lease.Tokens(layer, header.begin + chunk.begin * kTileTokens,
                                          header.begin + chunk.end * kTileTokens),
                             side, chunk.buffer.data());
    });
  }
  reader.Verify();
  return importance;
}

}  // namespace kvffi
