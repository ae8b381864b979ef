// The primitives that ../native.h lists, for AVX-512 with BF16 and VNNI.
#pragma once

#define KVFFI_BFLOAT_DOT_PRODUCTS
#include "backend/cpu/kernels/isa/avx512vnni.h"

namespace kvffi::KVFFI_ISA {

KVFFI_INLINE F32 AddBFloatPairs(F32 sum, U32 a, U32 b) {
  return F32(_mm512_dpbf16_ps(__m512(sum), __m512bh(a), __m512bh(b)));
}

}  // namespace kvffi::KVFFI_ISA
