#include "cache/snapshot_data.h"

#include <cstring>

#include "kernels/dispatch.h"
#include "support/threads.h"

namespace kvffi {
namespace {

// Small enough to stay in the L2 cache between the system call, the checksum and the pages.
constexpr int64_t kPieceBytes = int64_t{192} << 10;

std::span<const Side> SidesOf(const CacheConfig& config) {
  static constexpr Side kSides[] = {Side::kKey, Side::kValue};
  return {kSides, config.latent() ? 1U : 2U};
}

const TensorEntry& TensorOf(const Manifest& manifest, Side side, bool groups) {
  return *manifest.FindTensor(Concat(side == Side::kKey ? "k" : "v", groups ? "_groups" : ""));
}

// Part of one layer of a [layer, item, ...] tensor.
struct Piece {
  int64_t layer;  // of the tensor
  int64_t begin;  // items
  int64_t end;
  int64_t offset;
  std::span<std::byte> buffer;
};

// Pieces meet where (skew + item) is a multiple of `multiple`.
template <typename Body>
void ForEachPiece(const TensorEntry& tensor, int64_t multiple, int64_t skew, const Body& body) {
  if (tensor.bytes == 0) return;
  const int64_t items = tensor.shape[1];
  const int64_t item_bytes = tensor.bytes / tensor.shape[0] / items;
  const int64_t step = RoundUp(CeilDiv(kPieceBytes, item_bytes), multiple);
  const int64_t per_layer = CeilDiv(skew + items, step);
  ParallelFor(tensor.shape[0] * per_layer, [&](int64_t i) {
    thread_local Scratch scratch;
    const int64_t layer = i / per_layer;
    const int64_t begin = std::max<int64_t>(0, i % per_layer * step - skew);
    const int64_t end = std::min(items, (i % per_layer + 1) * step - skew);
    const int64_t bytes = (end - begin) * item_bytes;
    body(Piece{layer,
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

// Calls visit(entry in the piece, index in `importance`).
template <typename Visit>
void ForEachImportance(const Piece& piece, const SnapshotHeader& header, const CacheConfig& config,
                       const Visit& visit) {
  auto* entry = reinterpret_cast<float*>(piece.buffer.data());
  for (int64_t token = piece.begin; token < piece.end; ++token) {
    const int64_t row = token * config.num_layers + header.layer_begin + piece.layer;
    for (int64_t head = 0; head < config.num_qo_heads; ++head)
      visit(*entry++, row * config.num_qo_heads + head);
  }
}

}  // namespace

SequenceEncoder::SequenceEncoder(const Pages& pages, const Sequence& seq, SnapshotHeader header,
                                 bool with_state)
    : pages_(pages), seq_(seq), header_(std::move(header)) {
  const CacheConfig& config = pages.config();
  header_.storage = config.storage;
  header_.exact_length = seq.exact_length;
  const Window& window = seq.window;
  if (!with_state && window.dropped > 0 && header_.end > window.sinks) {
    Fail(Error::kValue, "the window has dropped tokens from this range; save the whole sequence");
  }
  if (header_.grouped() && header_.begin % kTileTokens != 0) {
    Fail(Error::kValue, "a range of quantized tokens must start at a multiple of 16, not at ",
         header_.begin);
  }
  if (with_state) {
    header_.has_importance = !seq.importance.empty();
    header_.window = window;
    const int64_t empty_groups =
        (window.sinks + window.gap) / kTileTokens - CeilDiv(window.sinks, kTileTokens);
    header_.window.gap =
        header_.grouped() ? window.gap - std::max<int64_t>(0, empty_groups) * kTileTokens : 0;
  }
  if (!header_.grouped() || header_.num_rows() == 0) return;
  // The last group's rows, dropped ones included, since they will shape its scales. They are copied
  // now because other sequences' steps may take away the buffer that they come from.
  const int64_t end = header_.end + (with_state ? window.gap : 0);
  Sequence last;
  last.pages = {seq.pages[(end - 1) / config.page_size]};
  last.length = end % config.page_size;
  for (const Side side : SidesOf(config)) {
    const int64_t layer_bytes =
        header_.num_rows() * RowsIn(nullptr, header_, config, side).token_stride;
    std::vector<std::byte>& rows = unfinished_[static_cast<int>(side)];
    rows.resize((header_.layer_end - header_.layer_begin) * layer_bytes);
    for (int64_t layer = header_.layer_begin; layer < header_.layer_end; ++layer) {
      ReadTokens(
          pages, {last, layer, last.length - header_.num_rows(), last.length}, side,
          RowsIn(rows.data() + (layer - header_.layer_begin) * layer_bytes, header_, config, side));
    }
  }
}

void SequenceEncoder::WriteGroups(SnapshotWriter& writer, Sink& sink, Side side) const {
  const CacheConfig& config = pages_.config();
  const TensorEntry& tensor = TensorOf(writer.manifest(), side, true);
  const int64_t skipped = header_.window.size > 0 ? seq_.window.gap - header_.window.gap : 0;
  ForEachPiece(tensor, 1, 0, [&](const Piece& piece) {
    std::byte* target = piece.buffer.data();
    for (int64_t group = piece.begin; group < piece.end; ++group) {
      const int64_t start = header_.begin + group * kTileTokens;
      const int64_t offset = start + (start < header_.window.sinks ? 0 : skipped);
      const int64_t tile = seq_.Slot(offset, config.page_size) / kTileTokens;
      for (int64_t head = 0; head < config.num_kv_heads; ++head, target += tensor.shape[3]) {
        // A tile that is still open in a step is written as it will be sealed.
        const Records records = pages_.store().Find(tile, header_.layer_begin + piece.layer, head);
        ConvertRecord(ActiveKernels(), records.lanes(side, config.head_dim),
                      side == Side::kKey ? config.storage.k : config.storage.v, target);
      }
    }
    writer.Write(sink, tensor, piece.offset, piece.buffer);
  });
}

void SequenceEncoder::WriteRows(SnapshotWriter& writer, Sink& sink, Side side) const {
  const TensorEntry& tensor = TensorOf(writer.manifest(), side, false);
  if (header_.grouped()) return writer.Write(sink, tensor, 0, unfinished_[static_cast<int>(side)]);
  ForEachPiece(tensor, kTileTokens, 0, [&](const Piece& piece) {
    const TokenRange range = {seq_, header_.layer_begin + piece.layer, header_.begin + piece.begin,
                              header_.begin + piece.end};
    ReadTokens(pages_, range, side, RowsIn(piece.buffer.data(), header_, pages_.config(), side));
    writer.Write(sink, tensor, piece.offset, piece.buffer);
  });
}

void SequenceEncoder::Write(SnapshotWriter& writer, Sink& sink) const {
  if (const TensorEntry* tensor = writer.manifest().FindTensor("importance")) {
    ForEachPiece(*tensor, 1, 0, [&](const Piece& piece) {
      ForEachImportance(piece, header_, pages_.config(), [&](float& entry, int64_t index) {
        entry = index < std::ssize(seq_.importance) ? seq_.importance[index] : 0;
      });
      writer.Write(sink, *tensor, piece.offset, piece.buffer);
    });
  }
  for (const Side side : SidesOf(pages_.config())) WriteRows(writer, sink, side);
  for (const Side side : SidesOf(pages_.config())) {
    if (header_.grouped()) WriteGroups(writer, sink, side);
  }
  writer.WriteHeader(sink);
}

void DecodeTokens(SnapshotReader& reader, const SnapshotHeader& header, const Pages& pages,
                  const Sequence& seq, std::vector<float>& importance) {
  const CacheConfig& config = pages.config();
  const auto read = [&](const TensorEntry& tensor, int64_t multiple, int64_t skew,
                        const auto& use) {
    ForEachPiece(tensor, multiple, skew, [&](const Piece& piece) {
      reader.Read(tensor, piece.offset, piece.buffer);
      use(piece, header.layer_begin + piece.layer);
    });
  };
  if (const TensorEntry* tensor = reader.manifest().FindTensor("importance")) {
    importance.assign((header.end - header.begin) * config.num_layers * config.num_qo_heads, 0);
    read(*tensor, 1, 0, [&](const Piece& piece, int64_t /*layer*/) {
      ForEachImportance(piece, header, config,
                        [&](float entry, int64_t index) { importance[index] = entry; });
    });
  }
  const int64_t first_row = header.begin + header.num_groups() * kTileTokens;
  for (const Side side : SidesOf(config)) {
    read(TensorOf(reader.manifest(), side, false), kTileTokens, first_row % kTileTokens,
         [&](const Piece& piece, int64_t layer) {
           WriteTokens(pages, {seq, layer, first_row + piece.begin, first_row + piece.end}, side,
                       RowsIn(piece.buffer.data(), header, config, side));
         });
    if (!header.grouped()) continue;
    const TensorEntry& groups = TensorOf(reader.manifest(), side, true);
    read(groups, 1, 0, [&](const Piece& piece, int64_t layer) {
      const std::byte* source = piece.buffer.data();
      for (int64_t group = piece.begin; group < piece.end; ++group) {
        const int64_t tile =
            seq.Slot(header.begin + group * kTileTokens, config.page_size) / kTileTokens;
        for (int64_t head = 0; head < config.num_kv_heads; ++head, source += groups.shape[3]) {
          std::memcpy(pages.store().Find(tile, layer, head).data(side), source, groups.shape[3]);
        }
      }
    });
  }
  reader.Verify();
}

}  // namespace kvffi
