// The primitives that ../native.h lists, for AVX-512 with VNNI.
#pragma once

#define KVFFI_INTEGER_DOT_PRODUCTS
#include "backend/cpu/kernels/isa/avx512.h"

namespace kvffi::KVFFI_ISA {

KVFFI_INLINE I32 AddPairs(I32 sum, I16 a, I16 b) {
  return I32(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

}  // namespace kvffi::KVFFI_ISA
