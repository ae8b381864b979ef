#include "cache/token_io.h"

#include <array>

#include "kernels/dispatch.h"
#include "support/threads.h"

namespace kvffi {
namespace {

using WideTile = std::array<float, kMaxDim * kTileTokens>;

// A whole tile goes through the cache's dtype first, so that it is stored exactly as if it had been
// open and then sealed.
void WriteSealed(const Kernels& kernels, Dtype dtype, TokenRows rows, const RecordLanes& record) {
  alignas(64) WideTile open;
  RecordLanes staged = record;
  staged.data = reinterpret_cast<std::byte*>(open.data());
  staged.type = dtype;
  WriteLanes(kernels, rows, staged);
  ConvertRecord(kernels, staged, record.type, record.data);
}

// Rotates `count` rows into `buffer`, as `type`.
TokenRows Rotated(const Kernels& kernels, TokenRows rows, int64_t count, int64_t dim,
                  TokenRope rope, int64_t first_token, Dtype type, WideTile& buffer) {
  const TokenRows rotated = {reinterpret_cast<std::byte*>(buffer.data()), dim * ElementBytes(type),
                             type};
  std::array<float, kMaxDim> row;
  for (int64_t i = 0; i < count; ++i) {
    kernels.widen(rows.type, rows.data + i * rows.stride, dim, row.data());
    rope.Apply(kernels, first_token + i, row.data());
    kernels.narrow(row.data(), dim, type, rotated.data + i * rotated.stride);
  }
  return rotated;
}

// Calls body(part) over parts of a range that share no tile.
template <typename Body>
void InParallel(const Pages& pages, const TokenRange& range, const Body& body) {
  const int64_t width = pages.config().num_kv_heads * pages.config().head_dim;
  const int64_t grain = RoundUp(CeilDiv(int64_t{1} << 15, width), kTileTokens);
  if (range.end - range.begin <= grain) return body(range);
  const int64_t origin = range.begin - range.seq.Offset(range.begin) % kTileTokens;
  ParallelRanges(range.end - origin, grain, [&](int64_t begin, int64_t end) {
    body(TokenRange{range.seq, range.layer, std::max(range.begin, origin + begin), origin + end});
  });
}

}  // namespace

void WriteTokens(const Pages& pages, const TokenRange& range, Side side, HeadRows rows,
                 TokenRope rope) {
  const CacheConfig& config = pages.config();
  const Kernels& kernels = ActiveKernels();
  alignas(64) WideTile buffer;
  ForEachRun(range.seq, config.page_size, range.begin, range.end, [&](const Run& run) {
    const bool sealed = config.quantized() && !pages.store().is_open(run.tile);
    for (int64_t head = 0; head < config.num_kv_heads; ++head) {
      const Records records = pages.store().Find(run.tile, range.layer, head);
      const RecordLanes lanes = records.lanes(side, config.head_dim, run.begin, run.end);
      TokenRows source = rows.tokens(run.index - range.begin, head);
      if (rope.table != nullptr) {
        source = Rotated(kernels, source, run.size(), config.head_dim, rope,
                         run.index - range.begin, sealed ? config.dtype : lanes.type, buffer);
      }
      sealed ? WriteSealed(kernels, config.dtype, source, lanes)
             : WriteLanes(kernels, source, lanes);
    }
  });
}

void ReadTokens(const Pages& pages, const TokenRange& range, Side side, HeadRows rows) {
  const CacheConfig& config = pages.config();
  const Kernels& kernels = ActiveKernels();
  const int64_t dim = side == Side::kValue ? config.v_dim() : config.head_dim;
  if (config.latent()) side = Side::kKey;
  const int64_t whole_end = range.seq.end_offset() / kTileTokens * kTileTokens;
  ForEachRun(range.seq, config.page_size, range.begin, range.end, [&](const Run& run) {
    const bool last = range.seq.Offset(run.index) >= whole_end;
    for (int64_t head = 0; head < config.num_kv_heads; ++head) {
      const Records records = last ? pages.store().FindUnsealed(run.tile, range.layer, head)
                                   : pages.store().Find(run.tile, range.layer, head);
      ReadLanes(kernels, records.lanes(side, config.head_dim, run.begin, run.end),
                rows.tokens(run.index - range.begin, head), dim);
    }
  });
}

void ZeroTokens(const Pages& pages, const TokenRange& range) {
  std::array<std::byte, kMaxDim * sizeof(float)> zeros{};
  const HeadRows rows = {zeros.data(), 0, 0, pages.config().dtype};
  WriteLayer(pages, range, rows, rows);
}

void WriteLayer(const Pages& pages, const TokenRange& range, HeadRows k, HeadRows v,
                TokenRope rope) {
  InParallel(pages, range, [&](const TokenRange& part) {
    const int64_t skipped = part.begin - range.begin;
    WriteTokens(pages, part, Side::kKey, k.from(skipped), rope.from(skipped));
    if (!pages.config().latent()) WriteTokens(pages, part, Side::kValue, v.from(skipped));
  });
}

void ReadLayer(const Pages& pages, const TokenRange& range, HeadRows k, HeadRows v) {
  InParallel(pages, range, [&](const TokenRange& part) {
    const int64_t skipped = part.begin - range.begin;
    ReadTokens(pages, part, Side::kKey, k.from(skipped));
    if (v.data != nullptr) ReadTokens(pages, part, Side::kValue, v.from(skipped));
  });
}

}  // namespace kvffi
