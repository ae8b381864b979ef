// The primitives that ../native.h lists, for AVX-512 with AMX.
#pragma once

#define KVFFI_MATRIX_REGISTERS
#include "backend/cpu/kernels/isa/avx512vnni.h"

namespace kvffi::KVFFI_ISA {

KVFFI_INLINE bool AnyAbove(F32 x, float limit) {
  return _mm512_cmp_ps_mask(__m512(x), _mm512_set1_ps(limit), _CMP_GT_OQ) != 0;
}

KVFFI_INLINE F32 Fraction(F32 x) {
  return F32(_mm512_reduce_ps(__m512(x), _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC));
}

// Results that are not normal numbers would be slow.
KVFFI_INLINE F32 TimesPowerOfTwo(F32 x, F32 power) {
  const __mmask16 normal = _mm512_cmp_ps_mask(__m512(power), _mm512_set1_ps(-126), _CMP_NLT_UQ);
  return F32(_mm512_maskz_scalef_ps(normal, __m512(x), __m512(power)));
}

// Not the intrinsics: GCC 12's do not tell the compiler which memory they read.
#ifndef KVFFI_EMULATED_INTRINSICS
KVFFI_INLINE void ShapeMatrices(const uint8_t (&rows)[8]) {
  struct {
    uint8_t palette[16] = {1};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {};
  } shapes;
  __builtin_memcpy(shapes.rows, rows, sizeof(rows));
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}

KVFFI_INLINE void ReleaseMatrices() { asm volatile("tilerelease"); }

template <int kMatrix>
KVFFI_INLINE void ClearMatrix() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kMatrix));
}

template <int kMatrix>
KVFFI_INLINE void LoadMatrix(const void* rows, int64_t stride) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(kMatrix), "r"(rows), "r"(stride) : "memory");
}

template <int kMatrix>
KVFFI_INLINE void StreamMatrix(const void* rows, int64_t stride) {
  asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0"
               :
               : "i"(kMatrix), "r"(rows), "r"(stride)
               : "memory");
}

template <int kMatrix>
KVFFI_INLINE void StoreMatrix(void* rows, int64_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)"
               :
               : "i"(kMatrix), "r"(rows), "r"(stride)
               : "memory");
}

template <int kSum, int kLeft, int kRight>
KVFFI_INLINE void AddMatrixProduct() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kLeft), "i"(kRight));
}
#endif

}  // namespace kvffi::KVFFI_ISA
