// Element types and integer rounding.
#pragma once

#include <cstdint>

// Kernels are compiled once per instruction set. A function that they share with other code must
// always be inlined, or the linker could keep the AVX copy for everyone.
#define KVFFI_INLINE [[gnu::always_inline]] inline

namespace kvffi {

// How numbers are held. The first three are also the types of arguments and results.
enum class Dtype : uint8_t { kFloat16, kBFloat16, kFloat32, kQ8, kQ4 };

KVFFI_INLINE constexpr bool IsQuantized(Dtype type) { return type >= Dtype::kQ8; }

// Of a float type.
KVFFI_INLINE constexpr int64_t ElementBytes(Dtype type) { return type == Dtype::kFloat32 ? 4 : 2; }

KVFFI_INLINE constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
KVFFI_INLINE constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

}  // namespace kvffi
