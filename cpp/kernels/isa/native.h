// One hardware vector, and the few operations on it that compilers do not derive well from plain
// vector expressions. This is the only file that knows an instruction set.
#pragma once

#include <cstdint>

#include "support/numbers.h"

#if defined(KVFFI_EMULATED_INTRINSICS)
#include KVFFI_EMULATED_INTRINSICS
#elif defined(__x86_64__)
#if defined(KVFFI_ISA_AVX512) && !defined(__clang__)  // GCC 12 warns about its own AVX-512 header
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#elif defined(KVFFI_ISA_NEON)
#include <arm_neon.h>
#endif

namespace kvffi::KVFFI_ISA {

// kFloatRows and kIntRows: how many query rows keep their accumulators in registers at once.
#if defined(KVFFI_ISA_AVX512)
inline constexpr int kLanes = 16, kFloatRows = 8, kIntRows = 8;
#elif defined(KVFFI_ISA_AVX2)
inline constexpr int kLanes = 8, kFloatRows = 6, kIntRows = 4;
#elif defined(KVFFI_ISA_NEON)
inline constexpr int kLanes = 4, kFloatRows = 5, kIntRows = 4;
#else
inline constexpr int kLanes = 4, kFloatRows = 2, kIntRows = 2;
#endif

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using I16 = int16_t __attribute__((vector_size(4 * kLanes)));
using U16 = uint16_t __attribute__((vector_size(4 * kLanes)));
using HalfU16 = uint16_t __attribute__((vector_size(2 * kLanes)));  // one for each 32-bit lane
using HalfI16 = int16_t __attribute__((vector_size(2 * kLanes)));

template <typename T>
KVFFI_INLINE T LoadAs(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof(T));
  return value;
}

template <typename T>
KVFFI_INLINE void StoreAs(void* target, T value) {
  __builtin_memcpy(target, &value, sizeof(T));
}

// Max(a, NaN) is NaN. Narrow keeps values that fit in 16 unsigned bits. MulPairs multiplies 16-bit
// lanes and adds neighbours. MulQ15 is the rounded product of fractions of 2^15.
#if defined(KVFFI_ISA_AVX512)

KVFFI_INLINE F32 Max(F32 a, F32 b) { return F32(_mm512_max_ps(__m512(a), __m512(b))); }
KVFFI_INLINE F32 FromHalf(HalfU16 x) { return F32(_mm512_cvtph_ps(__m256i(x))); }
KVFFI_INLINE HalfU16 ToHalf(F32 x) { return HalfU16(_mm512_cvtps_ph(__m512(x), 0)); }
KVFFI_INLINE U32 Widen(HalfU16 x) { return U32(_mm512_cvtepu16_epi32(__m256i(x))); }
KVFFI_INLINE I32 Widen(HalfI16 x) { return I32(_mm512_cvtepi16_epi32(__m256i(x))); }
KVFFI_INLINE HalfU16 Narrow(U32 x) { return __builtin_convertvector(x, HalfU16); }
KVFFI_INLINE I32 MulPairs(I16 a, I16 b) { return I32(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
KVFFI_INLINE I16 MulQ15(I16 a, I16 b) { return I16(_mm512_mulhrs_epi16(__m512i(a), __m512i(b))); }

#elif defined(KVFFI_ISA_AVX2)

KVFFI_INLINE F32 Max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
KVFFI_INLINE F32 FromHalf(HalfU16 x) { return _mm256_cvtph_ps(__m128i(x)); }
KVFFI_INLINE HalfU16 ToHalf(F32 x) { return HalfU16(_mm256_cvtps_ph(x, 0)); }
KVFFI_INLINE U32 Widen(HalfU16 x) { return U32(_mm256_cvtepu16_epi32(__m128i(x))); }
KVFFI_INLINE I32 Widen(HalfI16 x) { return I32(_mm256_cvtepi16_epi32(__m128i(x))); }
KVFFI_INLINE HalfU16 Narrow(U32 x) {
  return HalfU16(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)),
                                  _mm256_extracti128_si256(__m256i(x), 1)));
}
KVFFI_INLINE I32 MulPairs(I16 a, I16 b) { return I32(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
KVFFI_INLINE I16 MulQ15(I16 a, I16 b) { return I16(_mm256_mulhrs_epi16(__m256i(a), __m256i(b))); }

#elif defined(KVFFI_ISA_NEON)

KVFFI_INLINE F32 Max(F32 a, F32 b) { return vmaxq_f32(a, b); }
KVFFI_INLINE F32 FromHalf(HalfU16 x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
KVFFI_INLINE HalfU16 ToHalf(F32 x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }
KVFFI_INLINE U32 Widen(HalfU16 x) { return vmovl_u16(x); }
KVFFI_INLINE I32 Widen(HalfI16 x) { return vmovl_s16(x); }
KVFFI_INLINE HalfU16 Narrow(U32 x) { return vmovn_u32(x); }
KVFFI_INLINE I32 MulPairs(I16 a, I16 b) {
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
KVFFI_INLINE I16 MulQ15(I16 a, I16 b) { return vqrdmulhq_s16(a, b); }

#else

KVFFI_INLINE F32 Max(F32 a, F32 b) { return a > b ? a : b; }
KVFFI_INLINE U32 Widen(HalfU16 x) { return __builtin_convertvector(x, U32); }
KVFFI_INLINE I32 Widen(HalfI16 x) { return __builtin_convertvector(x, I32); }
KVFFI_INLINE HalfU16 Narrow(U32 x) { return __builtin_convertvector(x, HalfU16); }

KVFFI_INLINE F32 FromHalf(HalfU16 half) {
  const U32 x = Widen(half);
  const U32 shifted = (x & 0x7FFF) << 13;
  // Multiplying moves the exponent to its new bias, and normalizes subnormals on the way.
  const U32 finite = U32(F32(shifted) * 0x1p112F);
  const U32 special = U32(I32(shifted) >= (0x7C00 << 13)) & 0x7F800000;
  return F32(finite | special | (x & 0x8000) << 16);
}

KVFFI_INLINE HalfU16 ToHalf(F32 value) {
  const U32 x = U32(value) & 0x7FFFFFFF;
  const U32 normal = (x - (112U << 23) + 0xFFF + (x >> 13 & 1)) >> 13;
  // Next to 0.5, float32 has the spacing of float16's subnormals, so adding does the rounding.
  const U32 subnormal = U32(F32(x) + 0.5F) - 0x3F000000;
  const U32 special = 0x7C00 | (U32(x > 0x7F800000) & 0x200);
  const U32 magnitude = x >= (143U << 23) ? special : x < (113U << 23) ? subnormal : normal;
  return Narrow(magnitude | (U32(value) >> 16 & 0x8000));
}

KVFFI_INLINE I32 LowWords(I16 x) { return I32(U32(x) << 16) >> 16; }
KVFFI_INLINE I32 HighWords(I16 x) { return I32(x) >> 16; }

KVFFI_INLINE I32 MulPairs(I16 a, I16 b) {
#if defined(__x86_64__)  // SSE2 is part of x86-64, and has no 32-bit multiply
  return I32(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  return LowWords(a) * LowWords(b) + HighWords(a) * HighWords(b);
#endif
}

KVFFI_INLINE I16 MulQ15(I16 a, I16 b) {
  const I32 low = (LowWords(a) * LowWords(b) + 0x4000) >> 15;
  const I32 high = (HighWords(a) * HighWords(b) + 0x4000) >> 15;
  return I16((U32(low) & 0xFFFF) | U32(high) << 16);
}

#endif

// Stops the compiler from regrouping integer sums into trees that no longer fit in registers.
KVFFI_INLINE void Pin([[maybe_unused]] I32& x) {
#if defined(__x86_64__) && !defined(KVFFI_EMULATED_INTRINSICS)
  asm("" : "+v"(x));
#elif defined(__aarch64__)
  asm("" : "+w"(x));
#endif
}

KVFFI_INLINE F32 Broadcast(float x) { return x - F32{}; }

// Adding this leaves the nearest integer in the low bits of a float.
inline constexpr float kRounder = 0x1.8p23F;

// The nearest 16-bit integers of two vectors, one after the other.
KVFFI_INLINE I16 RoundBoth(F32 a, F32 b) {
#if defined(KVFFI_ISA_AVX2)
  const __m256i packed = _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
  return I16(_mm256_permute4x64_epi64(packed, 0xD8));
#else
  const HalfU16 halves[2] = {Narrow(U32(a + kRounder) & 0xFFFF),
                             Narrow(U32(b + kRounder) & 0xFFFF)};
  return LoadAs<I16>(halves);
#endif
}

// The sums of neighbouring lanes: those of `a`, then those of `b`.
KVFFI_INLINE F32 AddNeighbours(F32 a, F32 b) {
#if defined(KVFFI_ISA_AVX512)
  return __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30) +
         __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
#elif defined(KVFFI_ISA_AVX2)
  const F32 sums = _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xDD);
  return F32(_mm256_permute4x64_pd(__m256d(sums), 0xD8));
#else
  return __builtin_shufflevector(a, b, 0, 2, 4, 6) + __builtin_shufflevector(a, b, 1, 3, 5, 7);
#endif
}

// Fills a vector with the first kCount (4 or 8) floats at `x`, over and over.
template <int kCount>
KVFFI_INLINE F32 Repeat(const float* x) {
  if constexpr (kCount >= kLanes) return LoadAs<F32>(x);
#if defined(KVFFI_ISA_AVX512)
  if constexpr (kCount == 8) return F32(_mm512_broadcast_f64x4(LoadAs<__m256d>(x)));
  return F32(_mm512_broadcast_f32x4(LoadAs<__m128>(x)));
#elif defined(KVFFI_ISA_AVX2)
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(x));
#endif
}

// Folds the lanes with `combine`, in the order of a tree.
template <typename Combine>
KVFFI_INLINE float Fold(F32 x, Combine combine) {
#if defined(KVFFI_ISA_AVX512)
  x = combine(x,
              __builtin_shufflevector(x, x, 8, 9, 10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 4, 5, 6, 7));
  x = combine(x, __builtin_shufflevector(x, x, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3));
  x = combine(x,
              __builtin_shufflevector(x, x, 2, 3, 0, 1, 6, 7, 4, 5, 10, 11, 8, 9, 14, 15, 12, 13));
  x = combine(x,
              __builtin_shufflevector(x, x, 1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14));
#elif defined(KVFFI_ISA_AVX2)
  x = combine(x, __builtin_shufflevector(x, x, 4, 5, 6, 7, 0, 1, 2, 3));
  x = combine(x, __builtin_shufflevector(x, x, 2, 3, 0, 1, 6, 7, 4, 5));
  x = combine(x, __builtin_shufflevector(x, x, 1, 0, 3, 2, 5, 4, 7, 6));
#else
  x = combine(x, __builtin_shufflevector(x, x, 2, 3, 0, 1));
  x = combine(x, __builtin_shufflevector(x, x, 1, 0, 3, 2));
#endif
  return x[0];
}

// For transposing: rows of eight 16-bit entries, two side by side where registers are wide enough.
// ZipLow and ZipHigh interleave the first and the last halves of two rows.
#if defined(KVFFI_ISA_AVX512) || defined(KVFFI_ISA_AVX2)

using Octets = __m256i;
KVFFI_INLINE Octets LoadOctets(const uint16_t* low, const uint16_t* high) {
  return _mm256_inserti128_si256(_mm256_castsi128_si256(LoadAs<__m128i>(low)),
                                 LoadAs<__m128i>(high), 1);
}
KVFFI_INLINE Octets ZipLow(Octets a, Octets b) { return _mm256_unpacklo_epi16(a, b); }
KVFFI_INLINE Octets ZipHigh(Octets a, Octets b) { return _mm256_unpackhi_epi16(a, b); }

#else

using Octets = U16;
KVFFI_INLINE Octets LoadOctets(const uint16_t* low, const uint16_t* /*high*/) {
  return LoadAs<Octets>(low);
}
KVFFI_INLINE Octets ZipLow(Octets a, Octets b) {
  return __builtin_shufflevector(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
}
KVFFI_INLINE Octets ZipHigh(Octets a, Octets b) {
  return __builtin_shufflevector(a, b, 4, 12, 5, 13, 6, 14, 7, 15);
}

#endif

}  // namespace kvffi::KVFFI_ISA
