#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

enum class __nv_bfloat16 : uint16_t {};

inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 x) { return static_cast<uint16_t>(x); }

inline __nv_bfloat16 __float2bfloat16_rn(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  return __nv_bfloat16(std::isnan(x) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}
