// Element types, integer rounding, and the constants that all backends share.
#pragma once

#include <cstdint>

// For what kernels share with other code. CPU kernels are compiled once per instruction set, so
// such a function must always be inlined, or the linker could keep the AVX copy for everyone.
#ifdef __CUDACC__
#define KVFFI_INLINE __host__ __device__ __forceinline__
#else
#define KVFFI_INLINE [[gnu::always_inline]] inline
#endif

namespace kvffi {

// The types of arguments and results. format/storage_types.h adds those that only a cache stores.
enum class Dtype : uint8_t { kFloat16, kBFloat16, kFloat32 };

// Of a float type.
KVFFI_INLINE constexpr int64_t ElementBytes(Dtype type) { return type == Dtype::kFloat32 ? 4 : 2; }

KVFFI_INLINE constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
KVFFI_INLINE constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }
KVFFI_INLINE constexpr int64_t RoundDown(int64_t a, int64_t b) { return a / b * b; }

inline constexpr int64_t kNoLimit = INT64_MAX;
inline constexpr float kLargestFloat16 = 65504;
inline constexpr float kLog2E = 1.44269504F;
// Finite, so that a masked score less this is still minus infinity.
inline constexpr float kNoScore = -3e38F;

}  // namespace kvffi
