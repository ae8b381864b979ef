#include "backend/cpu/quantize.h"

#include <array>
#include <cstring>

#include "format/quantizer.h"

namespace kvffi {
namespace {

using namespace quantizer;

using Floats = float __attribute__((vector_size(16)));
using Words = int32_t __attribute__((vector_size(16)));

constexpr int kWidth = sizeof(Floats) / sizeof(float);

template <typename T>
T Load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof(T));
  return value;
}

// The least and greatest entries under each scale. Returns whether all entries are finite.
bool FindRanges(const float* source, Side side, int64_t dim, Range* ranges) {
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
uint32_t ReplaceLostTokens(float* source, Side side, int64_t padded) {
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

QuantUnits ChooseGrid(const Range* ranges, int64_t count, float levels, int16_t* scales,
                      int16_t* offsets) {
  QuantUnits units = {};
  for (int64_t i = 0; i < count; ++i) units.offset = Greater(units.offset, OffsetUnit(ranges[i]));
  const auto step = [&](int64_t i) { return Step(ranges[i], offsets[i], units.offset, levels); };
  for (int64_t i = 0; i < count; ++i) {
    offsets[i] = Offset(ranges[i], units.offset);
    units.scale = Greater(units.scale, ScaleUnit(step(i)));
  }
  for (int64_t i = 0; i < count; ++i) scales[i] = Scale(step(i), units.scale);
  return units;
}

// Adds the codes of a row's 16 entries to its line.
void PackRow(const float* entries, Grid grid, int shift, std::byte* line) {
  for (int64_t i = 0; i < kTileTokens; i += kWidth, line += sizeof(Words)) {
    const auto codes = __builtin_convertvector(grid.Level(Load<Floats>(entries + i)), Words);
    const Words packed = Load<Words>(line) | codes << shift;
    std::memcpy(line, &packed, sizeof(packed));
  }
}

}  // namespace

void Quantize(float* source, Side side, int64_t dim, Dtype type, std::byte* record) {
  const int64_t padded = RoundUp(dim, kTileTokens);
  const int64_t count = NumScales(side, padded);
  auto* scales = reinterpret_cast<int16_t*>(record + CodeBytes(type, padded));
  int16_t* offsets = scales + count;
  std::memset(record, 0, RecordBytes(type, side, padded));

  std::array<Range, kMaxDim> ranges;
  uint32_t lost_tokens = 0;
  if (!FindRanges(source, side, dim, ranges.data())) {
    lost_tokens = ReplaceLostTokens(source, side, padded);
    FindRanges(source, side, dim, ranges.data());
  }
  QuantUnits units = ChooseGrid(ranges.data(), count, Levels(type), scales, offsets);
  units.lost_tokens = lost_tokens;
  std::memcpy(offsets + count, &units, sizeof(units));

  for (int64_t row = 0; row < padded; ++row) {
    const int64_t at = ScaleIndex(side, padded, row);
    if (scales[at] == 0) continue;
    PackRow(source + row * kTileTokens, {scales[at], offsets[at], units, Levels(type)},
            CodeShift(type, row), record + LineOffset(type, row));
  }
}

}  // namespace kvffi
