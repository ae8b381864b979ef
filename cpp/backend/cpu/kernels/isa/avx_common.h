// The intrinsics, and the primitives that are the same for AVX2 and AVX-512.
#pragma once

#ifdef KVFFI_EMULATED_INTRINSICS
#include KVFFI_EMULATED_INTRINSICS
#else
#include <immintrin.h>
#endif

#include "backend/cpu/kernels/isa/vector_types.h"

namespace kvffi::KVFFI_ISA {

KVFFI_INLINE void Pin([[maybe_unused]] I32& x) {
#ifndef KVFFI_EMULATED_INTRINSICS
  asm("" : "+v"(x));
#endif
}

using Octets = __m256i;
KVFFI_INLINE Octets LoadOctets(const uint16_t* low, const uint16_t* high) {
  return _mm256_inserti128_si256(_mm256_castsi128_si256(LoadAs<__m128i>(low)),
                                 LoadAs<__m128i>(high), 1);
}
KVFFI_INLINE Octets ZipLow(Octets a, Octets b) { return _mm256_unpacklo_epi16(a, b); }
KVFFI_INLINE Octets ZipHigh(Octets a, Octets b) { return _mm256_unpackhi_epi16(a, b); }

}  // namespace kvffi::KVFFI_ISA
