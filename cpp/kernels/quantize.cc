#include "kernels/quantize.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/kernels.h"

namespace kvffi {
namespace {

using Lanes = float __attribute__((vector_size(16)));
using IntLanes = int32_t __attribute__((vector_size(16)));

constexpr float kInt16Max = 32767;
constexpr float kTiny = 1e-35F;  // keeps units and their inverses finite and normal

Lanes LoadLanes(const float* source) {
  Lanes lanes;
  std::memcpy(&lanes, source, sizeof(lanes));
  return lanes;
}

struct Range {
  float low;
  float high;
};

// The least and greatest entries under each scale. Returns whether all entries are finite.
bool FindRanges(const float* source, Side side, int64_t dim, Range* ranges) {
  const int64_t padded = RoundUp(dim, kTileTokens);
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  std::fill_n(ranges, NumScales(side, padded), Range{kInfinity, -kInfinity});
  Lanes poison = {};
  for (int64_t row = 0; row < padded; ++row, source += kTileTokens) {
    Lanes low = LoadLanes(source);
    Lanes high = low;
    for (int64_t i = 0; i < kTileTokens; i += 4) {
      const Lanes x = LoadLanes(source + i);
      low = x < low ? x : low;
      high = x > high ? x : high;
      poison += x * 0;
    }
    Range own = {std::min({low[0], low[1], low[2], low[3]}),
                 std::max({high[0], high[1], high[2], high[3]})};
    const int64_t channels = dim - row / kTileTokens * kTileTokens;
    if (side == Side::kValue && channels < kTileTokens) {  // padding must not stretch the range
      const auto [least, greatest] = std::minmax_element(source, source + channels);
      own = {*least, *greatest};
    }
    Range& range = ranges[ScaleIndex(side, padded, row)];
    range = {std::min(range.low, own.low), std::max(range.high, own.high)};
  }
  for (int64_t i = 0; i < NumScales(side, padded); ++i) {
    if (ranges[i].low > ranges[i].high) ranges[i] = {0, 0};  // a second half with no channels
  }
  return poison[0] + poison[1] + poison[2] + poison[3] == 0;
}

// Copies a record, with a finite token in the place of each that is not. Returns a bit for those.
uint32_t ReplaceLostTokens(const float* source, Side side, int64_t padded, float* target) {
  const int64_t stride = side == Side::kKey ? 1 : kTileTokens;  // from one token to the next
  uint32_t lost = 0;
  for (int64_t i = 0; i < padded * kTileTokens; ++i) {
    if (!std::isfinite(source[i])) lost |= 1U << i / stride % kTileTokens;
  }
  const int64_t sound = std::countr_one(lost);
  for (int64_t i = 0; i < padded * kTileTokens; ++i) {
    const int64_t token = i / stride % kTileTokens;
    const int64_t from = (lost >> token & 1) != 0 ? i + (sound - token) * stride : i;
    target[i] = sound < kTileTokens ? source[from] : 0;
  }
  return lost;
}

// Offsets round down and scales round up, so that the grid still spans each range.
QuantUnits ChooseGrid(const Range* ranges, int64_t count, float levels, int16_t* scales,
                      int16_t* offsets) {
  QuantUnits units = {kTiny, kTiny, 0};
  for (int64_t i = 0; i < count; ++i) {
    units.offset = std::max(units.offset, std::abs(ranges[i].low) / kInt16Max);
  }
  const auto step = [&](int64_t i) {
    return ranges[i].high / levels - static_cast<float>(offsets[i]) * units.offset / levels;
  };
  for (int64_t i = 0; i < count; ++i) {
    const float steps = std::floor(ranges[i].low / units.offset);
    offsets[i] = static_cast<int16_t>(std::clamp(steps, -kInt16Max, kInt16Max));
    units.scale = std::max(units.scale, step(i) / kInt16Max);
  }
  for (int64_t i = 0; i < count; ++i) {
    scales[i] = static_cast<int16_t>(std::clamp(std::ceil(step(i) / units.scale), 0.0F, kInt16Max));
  }
  return units;
}

}  // namespace

void Quantize(const float* source, Side side, int64_t dim, Dtype type, std::byte* record) {
  const int64_t padded = RoundUp(dim, kTileTokens);
  const int64_t count = NumScales(side, padded);
  auto* scales = reinterpret_cast<int16_t*>(record + CodeBytes(type, padded));
  int16_t* offsets = scales + count;
  auto& units = *reinterpret_cast<QuantUnits*>(offsets + count);
  std::memset(record, 0, RecordBytes(type, side, padded));

  std::array<Range, kMaxDim> ranges;
  std::array<float, kMaxDim * kTileTokens> finite;
  uint32_t lost_tokens = 0;
  if (!FindRanges(source, side, dim, ranges.data())) {
    lost_tokens = ReplaceLostTokens(source, side, padded, finite.data());
    source = finite.data();
    FindRanges(source, side, dim, ranges.data());
  }
  const int bits = CodeBits(type);
  const auto levels = static_cast<float>((1 << bits) - 1);
  units = ChooseGrid(ranges.data(), count, levels, scales, offsets);
  units.lost_tokens = lost_tokens;

  const int64_t line_rows = 32 / bits;
  for (int64_t row = 0; row < padded; ++row) {
    const int64_t at = ScaleIndex(side, padded, row);
    if (scales[at] == 0) continue;
    const float offset = static_cast<float>(offsets[at]) * units.offset;
    const float inverse = 1 / (static_cast<float>(scales[at]) * units.scale);
    const auto shift = static_cast<int>(row % 2 * 16 + row % line_rows / 2 * bits);
    std::byte* words = record + row / line_rows * 64;
    for (int64_t i = 0; i < kTileTokens; i += 4, words += sizeof(IntLanes)) {
      Lanes code = (LoadLanes(source + row * kTileTokens + i) - offset) * inverse + 0.5F;
      code = code > 0 ? code : 0;
      code = code < levels ? code : levels;
      IntLanes packed;
      std::memcpy(&packed, words, sizeof(packed));
      packed |= __builtin_convertvector(code, IntLanes) << shift;
      std::memcpy(words, &packed, sizeof(packed));
    }
  }
}

}  // namespace kvffi
