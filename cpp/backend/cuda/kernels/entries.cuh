// Single entries of rows and records, for the paths that are not bound by them.
#pragma once

#include "backend/cuda/common.cuh"
#include "backend/cuda/jobs.h"

namespace kvffi::cuda {

KVFFI_DEVICE int Padded(int dim) { return (dim + 15) / 16 * 16; }

KVFFI_DEVICE uint16_t* RowOf(const HeadRows& rows, int64_t token, int64_t head) {
  return reinterpret_cast<uint16_t*>(rows.at(token, head));
}

// An entry of a quantized record with `padded` channels, as the CPU computes it.
KVFFI_DEVICE float Dequantize(const std::byte* record, Dtype type, Side side, int padded,
                              int index) {
  const QuantRecord parts(record, type, side, padded);
  const int row = index / 16;
  const int token = (side == Side::kKey ? index : row) % 16;
  if ((parts.units->lost_tokens >> token & 1) != 0) return NAN;
  const uint32_t word =
      reinterpret_cast<const uint32_t*>(record + LineOffset(type, row))[index % 16];
  const uint32_t code = word >> CodeShift(type, row) & ((1U << CodeBits(type)) - 1);
  const int64_t at = ScaleIndex(side, padded, row);
  return fmaf(static_cast<float>(code), static_cast<float>(parts.scales[at]) * parts.units->scale,
              static_cast<float>(parts.offsets[at]) * parts.units->offset);
}

// The angle is reduced in integers, so it is as exact at any position as at the first.
KVFFI_DEVICE float Turn(Frequency frequency, int32_t position, float own, float partner) {
  const auto fraction = static_cast<int32_t>(frequency.turns * position >> 32);
  const float angle = static_cast<float>(fraction) * (6.28318531F / 4294967296.0F);
  return (__cosf(angle) * own + __sinf(angle) * partner) * frequency.gain;
}

// Two channels that RoPE mixes. Those that it leaves alone are paired with their neighbours.
struct ChannelPair {
  KVFFI_DEVICE ChannelPair(const DeviceRope& rope, int pair)
      : turns(2 * pair < rope.shape.dim),
        first(turns ? rope.shape.First(pair) : 2 * pair),
        second(turns ? rope.shape.Second(pair) : 2 * pair + 1) {}

  KVFFI_DEVICE float2 Rotate(const DeviceRope& rope, int32_t position, float a, float b) const {
    if (!turns) return {a, b};
    return {Turn(rope.channels[first], position, a, b),
            Turn(rope.channels[second], position, b, a)};
  }

  // From a row of `dim` channels, with zeros after them. What does not turn keeps its bits.
  KVFFI_DEVICE ushort2 Load(const DeviceRope& rope, int32_t position, const uint16_t* row, int dim,
                            Dtype type) const {
    const uint16_t a = first < dim ? row[first] : 0;
    const uint16_t b = second < dim ? row[second] : 0;
    if (!turns) return {a, b};
    const float2 turned = Rotate(rope, position, Widen(type, a), Widen(type, b));
    return {Narrow(type, turned.x), Narrow(type, turned.y)};
  }

  bool turns;
  int first;
  int second;
};

}  // namespace kvffi::cuda
