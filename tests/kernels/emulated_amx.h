// AMX in portable code, after Intel's manual, and the AVX-512 instructions that only its build
// uses. What would fault on the processor ends the program.
#pragma once

#include <cmath>
#include <cstdlib>
#include <cstring>

#include "avx512_by_simde.h"

namespace emulated {

struct Matrix {
  int count = 0;
  Words rows[16];
};

inline Matrix& At(int number, bool shaped = true) {
  static Matrix matrices[8];
  if (shaped && matrices[number].count == 0) std::abort();
  return matrices[number];
}

inline Floats Fraction(Floats x) {
  for (int i = 0; i < 16; ++i) x[i] = std::isinf(x[i]) ? 0 : x[i] - std::floor(x[i]);
  return x;
}

inline Floats TimesPowerOfTwo(unsigned mask, Floats x, Floats power) {
  for (int i = 0; i < 16; ++i) x[i] = mask >> i & 1 ? x[i] * std::exp2(std::floor(power[i])) : 0;
  return x;
}

inline uint16_t Compare(Floats a, Floats b, int predicate) {
  uint16_t mask = 0;
  for (int i = 0; i < 16; ++i)
    mask |= (predicate == _CMP_GT_OQ ? a[i] > b[i] : !(a[i] < b[i])) << i;
  return mask;
}

}  // namespace emulated

#undef _mm512_cmp_ps_mask
#undef _mm512_maskz_scalef_ps
#define __mmask16 uint16_t
#define _mm512_cmp_ps_mask emulated::Compare
#define _mm512_maskz_scalef_ps emulated::TimesPowerOfTwo
#define _mm512_reduce_ps(x, downwards) emulated::Fraction(x)

namespace kvffi::amx {

inline void ShapeMatrices(const uint8_t (&rows)[8]) {
  for (int i = 0; i < 8; ++i) {
    if (rows[i] > 16) std::abort();
    emulated::At(i, false) = {rows[i], {}};
  }
}

inline void ReleaseMatrices() { ShapeMatrices({}); }

template <int kMatrix>
void ClearMatrix() {
  emulated::At(kMatrix) = {emulated::At(kMatrix).count, {}};
}

template <int kMatrix>
void LoadMatrix(const void* rows, int64_t stride) {
  emulated::Matrix& matrix = emulated::At(kMatrix);
  for (int r = 0; r < matrix.count; ++r)
    std::memcpy(&matrix.rows[r], static_cast<const char*>(rows) + r * stride, 64);
}

template <int kMatrix>
void StreamMatrix(const void* rows, int64_t stride) {
  LoadMatrix<kMatrix>(rows, stride);
}

template <int kMatrix>
void StoreMatrix(void* rows, int64_t stride) {
  const emulated::Matrix& matrix = emulated::At(kMatrix);
  for (int r = 0; r < matrix.count; ++r)
    std::memcpy(static_cast<char*>(rows) + r * stride, &matrix.rows[r], 64);
}

template <int kSum, int kLeft, int kRight>
void AddMatrixProduct() {
  using namespace emulated;
  Matrix& sum = At(kSum);
  if (At(kLeft).count != sum.count || At(kRight).count != 16) std::abort();
  for (int r = 0; r < sum.count; ++r) {
    for (int i = 0; i < 16; ++i) {
      const Words own = At(kLeft).rows[r][i] + Words{};
      sum.rows[r] = Words(AddBFloatPairs(Floats(sum.rows[r]), own, At(kRight).rows[i]));
    }
  }
}

}  // namespace kvffi::amx
