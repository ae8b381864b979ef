// Makes the quantized records of tile.h. Device code can include this, and the same tokens give the
// same bytes on every device and processor. A host must compile it with -ffp-contract=off.
#pragma once

#include <cmath>
#include <cstring>

#include "format/tile.h"

namespace kvffi::quantizer {

// The entries that are worked on at once, and a product that is never fused with an addition.
#ifdef __CUDACC__
using Floats = float;
using Words = int32_t;
KVFFI_INLINE float Product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}
KVFFI_INLINE Words Truncate(Floats x) { return static_cast<Words>(x); }
#else
using Floats = float __attribute__((vector_size(16)));
using Words = int32_t __attribute__((vector_size(16)));
KVFFI_INLINE auto Product(auto a, float b) { return a * b; }
KVFFI_INLINE Words Truncate(Floats x) { return __builtin_convertvector(x, Words); }
#endif

inline constexpr int kWidth = sizeof(Floats) / sizeof(float);
inline constexpr float kInt16Max = 32767;
inline constexpr float kTiny = 1e-35F;  // keeps units and their inverses finite and normal

template <typename T>
KVFFI_INLINE T Load(const void* source) {
  T value;
  memcpy(&value, source, sizeof(T));
  return value;
}

KVFFI_INLINE float Lesser(float a, float b) { return b < a ? b : a; }
KVFFI_INLINE float Greater(float a, float b) { return a < b ? b : a; }

struct Range {
  float low;
  float high;
};

// The least and greatest entries under each scale. Returns whether all entries are finite.
KVFFI_INLINE bool FindRanges(const float* source, Side side, int64_t dim, Range* ranges) {
  const int64_t padded = RoundUp(dim, kTileTokens);
  for (int64_t i = 0; i < NumScales(side, padded); ++i) ranges[i] = {INFINITY, -INFINITY};
  Floats poison = {};  // stays 0 unless an entry is infinite or NaN
  for (int64_t row = 0; row < padded; ++row, source += kTileTokens) {
    auto low = Load<Floats>(source);
    Floats high = low;
    for (int64_t i = 0; i < kTileTokens; i += kWidth) {
      const auto x = Load<Floats>(source + i);
      low = x < low ? x : low;
      high = x > high ? x : high;
      poison += x * 0;
    }
    const auto* lows = reinterpret_cast<const float*>(&low);
    const auto* highs = reinterpret_cast<const float*>(&high);
    Range own = {lows[0], highs[0]};
    for (int i = 1; i < kWidth; ++i) own = {Lesser(own.low, lows[i]), Greater(own.high, highs[i])};
    const int64_t channels = dim - row / kTileTokens * kTileTokens;
    if (side == Side::kValue && channels < kTileTokens) {  // padding must not stretch the range
      own = {source[0], source[0]};
      for (int64_t i = 1; i < channels; ++i) {
        own = {Lesser(own.low, source[i]), Greater(own.high, source[i])};
      }
    }
    Range& range = ranges[ScaleIndex(side, padded, row)];
    range = {Lesser(range.low, own.low), Greater(range.high, own.high)};
  }
  for (int64_t i = 0; i < NumScales(side, padded); ++i) {
    if (ranges[i].low > ranges[i].high) ranges[i] = {0, 0};  // a second half with no channels
  }
  float sum = 0;
  for (int i = 0; i < kWidth; ++i) sum += reinterpret_cast<const float*>(&poison)[i];
  return sum == 0;
}

// Overwrites each token that is not finite with one that is. Returns a bit for each such token.
KVFFI_INLINE uint32_t ReplaceLostTokens(float* source, Side side, int64_t padded) {
  const int64_t stride = side == Side::kKey ? 1 : kTileTokens;  // from one token to the next
  uint32_t lost = 0;
  for (int64_t i = 0; i < padded * kTileTokens; ++i) {
    if (source[i] * 0 != 0) lost |= 1U << i / stride % kTileTokens;
  }
  int64_t sound = 0;
  while ((lost >> sound & 1) != 0) ++sound;
  for (int64_t i = 0; i < padded * kTileTokens; ++i) {
    const int64_t token = i / stride % kTileTokens;
    if ((lost >> token & 1) == 0) continue;
    source[i] = sound < kTileTokens ? source[i + (sound - token) * stride] : 0;
  }
  return lost;
}

// Offsets round down and scales round up, so that the grid still spans each range.
KVFFI_INLINE QuantUnits ChooseGrid(const Range* ranges, int64_t count, float levels,
                                   int16_t* scales, int16_t* offsets) {
  QuantUnits units = {kTiny, kTiny, 0};
  for (int64_t i = 0; i < count; ++i) {
    units.offset = Greater(units.offset, fabsf(ranges[i].low) / kInt16Max);
  }
  const auto step = [&](int64_t i) {
    return ranges[i].high / levels - static_cast<float>(offsets[i]) * units.offset / levels;
  };
  for (int64_t i = 0; i < count; ++i) {
    const float steps = floorf(ranges[i].low / units.offset);
    offsets[i] = static_cast<int16_t>(Lesser(Greater(steps, -kInt16Max), kInt16Max));
    units.scale = Greater(units.scale, step(i) / kInt16Max);
  }
  for (int64_t i = 0; i < count; ++i) {
    scales[i] = static_cast<int16_t>(Lesser(Greater(ceilf(step(i) / units.scale), 0), kInt16Max));
  }
  return units;
}

// Adds the codes of a row's 16 entries to its line.
KVFFI_INLINE void PackRow(const float* entries, float scale, float offset, float levels, int shift,
                          std::byte* line) {
  const float inverse = 1 / scale;
  for (int64_t i = 0; i < kTileTokens; i += kWidth, line += sizeof(Words)) {
    Floats code = Product(Load<Floats>(entries + i) - offset, inverse) + 0.5F;
    code = code > 0 ? code : 0;
    code = code < levels ? code : levels;
    const Words packed = Load<Words>(line) | Truncate(code) << shift;
    memcpy(line, &packed, sizeof(packed));
  }
}

// From a float32 record with `dim` channels before padding, which may be overwritten. `ranges` is
// scratch for NumScales entries.
KVFFI_INLINE void Quantize(float* source, Side side, int64_t dim, Dtype type, Range* ranges,
                           std::byte* record) {
  const int64_t padded = RoundUp(dim, kTileTokens);
  const int64_t count = NumScales(side, padded);
  auto* scales = reinterpret_cast<int16_t*>(record + CodeBytes(type, padded));
  int16_t* offsets = scales + count;
  memset(record, 0, RecordBytes(type, side, padded));

  uint32_t lost_tokens = 0;
  if (!FindRanges(source, side, dim, ranges)) {
    lost_tokens = ReplaceLostTokens(source, side, padded);
    FindRanges(source, side, dim, ranges);
  }
  const auto levels = static_cast<float>((1 << CodeBits(type)) - 1);
  QuantUnits units = ChooseGrid(ranges, count, levels, scales, offsets);
  units.lost_tokens = lost_tokens;
  memcpy(offsets + count, &units, sizeof(units));

  for (int64_t row = 0; row < padded; ++row) {
    const int64_t at = ScaleIndex(side, padded, row);
    if (scales[at] == 0) continue;
    PackRow(source + row * kTileTokens, static_cast<float>(scales[at]) * units.scale,
            Product(static_cast<float>(offsets[at]), units.offset), levels, CodeShift(type, row),
            record + LineOffset(type, row));
  }
}

}  // namespace kvffi::quantizer
