// The arithmetic that makes the quantized records of tile.h. Each backend loops over a record in
// its own way, and the same tokens give the same bytes on all. A host must compile this with
// -ffp-contract=off.
//
// 1. A token with an entry that is not finite is *lost*, and takes the entries of the first token
//    that is not, or zeros.
// 2. Each scale gets the Range of its entries. Padding counts for keys, but not for values.
// 3. A record's units are the greatest of its ranges' OffsetUnit, and then of their ScaleUnit.
// 4. Each entry, padding included, becomes a Level, rounded down. Under a scale of 0 all are 0.
#pragma once

#include <cmath>

#include "format/tile.h"

namespace kvffi::quantizer {

inline constexpr float kInt16Max = 32767;
inline constexpr float kTiny = 1e-35F;  // keeps units and their inverses finite and normal

// A product that is never fused with an addition.
template <typename Floats>
KVFFI_INLINE Floats Product(Floats a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

KVFFI_INLINE float Lesser(float a, float b) { return b < a ? b : a; }
KVFFI_INLINE float Greater(float a, float b) { return a < b ? b : a; }

struct Range {
  float low;
  float high;
};

KVFFI_INLINE float Levels(Dtype type) { return static_cast<float>((1 << CodeBits(type)) - 1); }

// Offsets round down and scales round up, so that the grid still spans each range.
KVFFI_INLINE float OffsetUnit(Range range) { return Greater(kTiny, fabsf(range.low) / kInt16Max); }

KVFFI_INLINE int16_t Offset(Range range, float unit) {
  return static_cast<int16_t>(Lesser(Greater(floorf(range.low / unit), -kInt16Max), kInt16Max));
}

// The distance between levels, before it is rounded to a scale.
KVFFI_INLINE float Step(Range range, int16_t offset, float offset_unit, float levels) {
  return range.high / levels - static_cast<float>(offset) * offset_unit / levels;
}

KVFFI_INLINE float ScaleUnit(float step) { return Greater(kTiny, step / kInt16Max); }

KVFFI_INLINE int16_t Scale(float step, float unit) {
  return static_cast<int16_t>(Lesser(Greater(ceilf(step / unit), 0), kInt16Max));
}

// The levels under one scale, which is not 0.
struct Grid {
  KVFFI_INLINE Grid(int16_t scale, int16_t offset, const QuantUnits& units, float own_levels)
      : inverse(1 / (static_cast<float>(scale) * units.scale)),
        low(Product(static_cast<float>(offset), units.offset)),
        levels(own_levels) {}

  // Of one float, or of a vector.
  template <typename Floats>
  KVFFI_INLINE Floats Level(Floats entries) const {
    Floats level = Product(entries - low, inverse) + 0.5F;
    level = level > 0 ? level : 0;
    return level < levels ? level : levels;
  }

  float inverse;
  float low;
  float levels;
};

}  // namespace kvffi::quantizer
