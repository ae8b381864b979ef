// Conversions between types and layouts, and the rotary embedding.
#pragma once

#include "backend/cpu/kernels/integer_products.h"

namespace kvffi::KVFFI_ISA {

inline void WidenRow(Dtype type, const std::byte* source, int64_t count, float* target) {
  ForFloatType(type, [&]<Dtype kType>() {
    constexpr int64_t kBytes = ElementBytes(kType);
    int64_t i = 0;
    for (; i + 16 <= count; i += 16) Store(target + i, Load<kType>(source + i * kBytes));
    if (i == count) return;
    std::byte rest[16 * kBytes] = {};
    __builtin_memcpy(rest, source + i * kBytes, (count - i) * kBytes);
    const Vec wide = Load<kType>(rest);
    __builtin_memcpy(target + i, &wide, (count - i) * sizeof(float));
  });
}

inline void NarrowRow(const float* source, int64_t count, Dtype type, std::byte* target) {
  ForFloatType(type, [&]<Dtype kType>() {
    constexpr int64_t kBytes = ElementBytes(kType);
    int64_t i = 0;
    for (; i + 16 <= count; i += 16) Store<kType>(target + i * kBytes, Load(source + i));
    if (i == count) return;
    Vec wide = {};
    __builtin_memcpy(&wide, source + i, (count - i) * sizeof(float));
    std::byte rest[16 * kBytes];
    Store<kType>(rest, wide);
    __builtin_memcpy(target + i * kBytes, rest, (count - i) * kBytes);
  });
}

KVFFI_INLINE void RotatePair(const float* __restrict cos, const float* __restrict sin,
                             float* __restrict x, int64_t a, int64_t b) {
  const float first = x[a];
  const float second = x[b];
  x[a] = cos[a] * first + sin[a] * second;
  x[b] = cos[b] * second + sin[b] * first;
}

inline void Rotate(RopeShape shape, const float* cos, const float* sin, float* x) {
  const int64_t half = shape.dim / 2;
  if (shape.interleaved) {
    for (int64_t i = 0; i < half; ++i) RotatePair(cos, sin, x, 2 * i, 2 * i + 1);
  } else {
    for (int64_t i = 0; i < half; ++i) RotatePair(cos, sin, x, i, i + half);
  }
}

inline void RotateKeys(RopeShape shape, const float* table, int shift, float* keys) {
  const auto column = [&](int64_t row) {
    const float* at = table + row * 16 + shift;
    if (shift == 0) return Load(at);
    return SelectLanes(0, 16 - shift, Load(at), Load(at + 2 * shape.dim * 16 - 16));
  };
  const int64_t half = shape.dim / 2;
  for (int64_t i = 0; i < half; ++i) {
    const int64_t a = shape.First(i);
    const int64_t b = shape.Second(i);
    const Vec first = Load(keys + a * 16);
    const Vec second = Load(keys + b * 16);
    Store(keys + a * 16, column(a) * first + column(shape.dim + a) * second);
    Store(keys + b * 16, column(b) * second + column(shape.dim + b) * first);
  }
}

inline void Scale(float* x, float factor, int64_t count) {
  for (int64_t i = 0; i < count; i += 16) Store(x + i, Load(x + i) * factor);
}

inline void Blend(float* target, float keep, const float* source, float weight, int64_t count) {
  for (int64_t i = 0; i < count; i += 16) {
    Store(target + i, Load(target + i) * keep + Load(source + i) * weight);
  }
}

template <Dtype kType>
void Dequantize(Side side, int64_t dim, const std::byte* record, float* target) {
  const QuantRecord parts(record, kType, side, dim);
  for (int64_t row = 0; row < dim; ++row) {
    const std::byte* line = parts.codes + LineOffset(kType, row);
    const int shift = CodeShift(kType, row);
    const IntVec codes = ByPart<IntVec>([&](int64_t i) {
      return I32(LoadAs<U32>(line + i * sizeof(U32)) >> shift & ((1U << CodeBits(kType)) - 1));
    });
    const int64_t at = ScaleIndex(side, dim, row);
    const float scale = static_cast<float>(parts.scales[at]) * parts.units->scale;
    const float offset = static_cast<float>(parts.offsets[at]) * parts.units->offset;
    Store(target + row * 16, ToFloat(codes) * scale + Splat(offset));
  }
  if (parts.units->lost_tokens == 0) return;
  MarkLost(parts.units->lost_tokens, target, dim * 16, side == Side::kKey ? 1 : 16);
}

inline void Expand(Dtype type, Side side, int64_t dim, const std::byte* record, float* target) {
  if (type == kQ8) return Dequantize<kQ8>(side, dim, record, target);
  if (type == kQ4) return Dequantize<kQ4>(side, dim, record, target);
  WidenRow(type, record, dim * 16, target);
}

// Zipping each row with the one four below it, three times over, transposes 8 by 8.
KVFFI_INLINE void TransposeOctets(const uint16_t* low, const uint16_t* high, int64_t source_stride,
                                  uint16_t* target, int64_t target_stride) {
  Octets rows[4][8];
  KVFFI_UNROLL
  for (int64_t i = 0; i < 8; ++i) {
    rows[0][i] = LoadOctets(low + i * source_stride, high + i * source_stride);
  }
  KVFFI_UNROLL
  for (int round = 0; round < 3; ++round) {
    KVFFI_UNROLL
    for (int64_t i = 0; i < 4; ++i) {
      rows[round + 1][2 * i] = ZipLow(rows[round][i], rows[round][i + 4]);
      rows[round + 1][2 * i + 1] = ZipHigh(rows[round][i], rows[round][i + 4]);
    }
  }
  KVFFI_UNROLL
  for (int64_t i = 0; i < 8; ++i) StoreAs(target + i * target_stride, rows[3][i]);
}

inline void Transpose(const Transposition& shared) {
  const Transposition job = shared;  // stores could alias the original
  for (int64_t i = 0; i < job.count; ++i) {
    const uint16_t* low = job.low + i * job.source_step;
    const uint16_t* high = job.high + i * job.source_step;
    uint16_t* target = job.target + i * job.target_step;
    TransposeOctets(low, high, job.source_stride, target, job.target_stride);
    if constexpr (sizeof(Octets) == 16) {
      TransposeOctets(high, high, job.source_stride, target + 8, job.target_stride);
    }
  }
}

}  // namespace kvffi::KVFFI_ISA
