#include "backend/cpu/records.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "backend/cpu/quantize.h"

namespace kvffi {
namespace {

// Copies between one token's row and its lane, from channel `first` on.
template <typename Element, bool kToRecord>
void CopyLane(const RecordLanes& record, int64_t lane, std::byte* row, int64_t first) {
  const auto copy = [&](int64_t entry, int64_t channel, int64_t count) {
    std::byte* stored = record.data + entry * sizeof(Element);
    std::byte* plain = row + channel * sizeof(Element);
    std::memcpy(kToRecord ? stored : plain, kToRecord ? plain : stored, count * sizeof(Element));
  };
  const int64_t dim = record.dim;
  const bool keys = record.side == Side::kKey;
  const auto entry = [&](int64_t d) {
    return EntryIndex(record.side, static_cast<int>(lane), static_cast<int>(d));
  };
  int64_t d = first;
  if (keys) {
    for (; d < dim; ++d) copy(d * 16 + lane, d, 1);
  } else {
    for (; d + 16 <= dim; d += 16) copy((d + lane) * 16, d, 16);
    if (d < dim) copy(entry(d), d, dim - d);
  }
  if (!kToRecord) return;
  for (d = dim; d % 16 != 0; ++d) {
    std::memset(record.data + entry(d) * sizeof(Element), 0, sizeof(Element));
  }
}

template <bool kToRecord>
void CopyLanes(const Kernels& kernels, const RecordLanes& record, TokenRows rows, int64_t first) {
  const auto copy = record.type == Dtype::kFloat32 ? CopyLane<uint32_t, kToRecord>
                                                   : CopyLane<uint16_t, kToRecord>;
  if (first == RoundUp(record.dim, kTileTokens)) return;
  std::array<std::byte, kMaxDim * sizeof(float)> converted;
  for (int64_t lane = record.begin; lane < record.end; ++lane) {
    std::byte* row = rows.data + (lane - record.begin) * rows.stride;
    if (rows.type == record.type) {
      copy(record, lane, row, first);
    } else if (kToRecord) {
      ConvertRow(kernels, rows.type, row, record.dim, record.type, converted.data());
      copy(record, lane, converted.data(), 0);
    } else {
      copy(record, lane, converted.data(), 0);
      ConvertRow(kernels, record.type, converted.data(), record.dim, rows.type, row);
    }
  }
}

// How many leading channels can go through the vectorized transposition.
int64_t TransposableChannels(const RecordLanes& record, TokenRows rows) {
  const bool whole_keys = record.side == Side::kKey && record.end - record.begin == kTileTokens;
  const bool halves = rows.type == record.type && ElementBytes(rows.type) == 2;
  return whole_keys && halves ? record.dim / 16 * 16 : 0;
}

}  // namespace

void ConvertRow(const Kernels& kernels, Dtype source_type, const std::byte* source, int64_t count,
                Dtype target_type, std::byte* target) {
  if (source_type == target_type) {
    std::memcpy(target, source, count * ElementBytes(source_type));
    return;
  }
  std::array<float, kMaxDim> wide;
  kernels.widen(source_type, source, count, wide.data());
  kernels.narrow(wide.data(), count, target_type, target);
}

void WriteLanes(const Kernels& kernels, TokenRows rows, const RecordLanes& record) {
  const int64_t channels = TransposableChannels(record, rows);
  if (channels > 0) {
    const auto* source = reinterpret_cast<const uint16_t*>(rows.data);
    const int64_t stride = rows.stride / 2;
    kernels.transpose({source, source + 8 * stride, stride, 8,
                       reinterpret_cast<uint16_t*>(record.data), 16, 128, channels / 8});
  }
  CopyLanes<true>(kernels, record, rows, channels);
}

void ReadLanes(const Kernels& kernels, const RecordLanes& record, TokenRows rows,
               int64_t channels) {
  RecordLanes plain = record;
  plain.dim = channels;
  alignas(64) WideTile converted;
  if (record.type != rows.type) {
    plain.data = reinterpret_cast<std::byte*>(converted.data());
    plain.type = rows.type;
    ConvertRecord(kernels, record, rows.type, plain.data);
  }
  const int64_t transposed = TransposableChannels(plain, rows);
  for (int64_t lane = 0; transposed > 0 && lane < kTileTokens; lane += 8) {
    const auto* source = reinterpret_cast<const uint16_t*>(plain.data) + lane;
    kernels.transpose({source, source + 128, 16, 256,
                       reinterpret_cast<uint16_t*>(rows.data + lane * rows.stride), rows.stride / 2,
                       16, transposed / 16});
  }
  CopyLanes<false>(kernels, plain, rows, transposed);
}

void ConvertRecord(const Kernels& kernels, const RecordLanes& source, Dtype type,
                   std::byte* target) {
  const int64_t padded = RoundUp(source.dim, kTileTokens);
  if (source.type == type) {
    std::memcpy(target, source.data, RecordBytes(type, source.side, padded));
    return;
  }
  alignas(64) WideTile wide;
  if (IsRotated(source.type)) {
    kernels.expand_rotated(source.type, source.side, padded, source.data, source.part, wide.data());
  } else {
    kernels.expand(source.type, source.side, padded, source.data, wide.data());
  }
  if (type == Dtype::kFloat16 && IsQuantized(source.type)) {
    // Rounding to the grid may have stepped just past the largest float16.
    for (int64_t i = 0; i < padded * kTileTokens; ++i) {
      wide[i] = std::clamp(wide[i], -kLargestFloat16, kLargestFloat16);
    }
  }
  switch (Describe(type).codec) {  // the compiler refuses a codec that is left out
    case Codec::kFloat:
      return kernels.narrow(wide.data(), padded * kTileTokens, type, target);
    case Codec::kAffine:
      return Quantize(wide.data(), source.side, source.dim, type, target);
    case Codec::kRotated:
      __builtin_trap();  // one tile makes no such record
  }
}

void SealRecord(const Kernels& kernels, const RecordTiles& source, Dtype type, std::byte* target) {
  if (IsRotated(type)) return kernels.quantize_rotated(source, type, target);
  auto* tile = const_cast<std::byte*>(source.tiles[0]);
  ConvertRecord(kernels, {tile, source.type, source.side, source.dim, 0, kTileTokens}, type,
                target);
}

void KeysAsValues(const float* keys, int64_t v_dim, float* values) {
  using Quad = float __attribute__((vector_size(16), aligned(4)));
  for (int64_t d = 0; d < v_dim; d += 4) {
    for (int64_t token = 0; token < kTileTokens; token += 4) {
      const auto in = [&](int64_t i) {
        return *reinterpret_cast<const Quad*>(keys + (d + i) * 16 + token);
      };
      const auto out = [&](int64_t i) -> Quad& {
        return *reinterpret_cast<Quad*>(values + (d / 16 * 16 + token + i) * 16 + d % 16);
      };
      const Quad a = __builtin_shufflevector(in(0), in(2), 0, 4, 1, 5);
      const Quad b = __builtin_shufflevector(in(0), in(2), 2, 6, 3, 7);
      const Quad c = __builtin_shufflevector(in(1), in(3), 0, 4, 1, 5);
      const Quad e = __builtin_shufflevector(in(1), in(3), 2, 6, 3, 7);
      out(0) = __builtin_shufflevector(a, c, 0, 4, 1, 5);
      out(1) = __builtin_shufflevector(a, c, 2, 6, 3, 7);
      out(2) = __builtin_shufflevector(b, e, 0, 4, 1, 5);
      out(3) = __builtin_shufflevector(b, e, 2, 6, 3, 7);
    }
  }
}

}  // namespace kvffi
