// The types that keys and values can be stored as. Device code can include this.
#pragma once

#include "support/numbers.h"

namespace kvffi {

// How a record holds its entries. Code that depends on this names each codec, and ends in an error.
enum class Codec : uint8_t { kFloat, kAffine, kRotated };  // see tile.h and rotated.h

struct StorageType {
  const char* name;
  const char* synonyms;  // separated by spaces
  Codec codec;
  int bits;                // of an entry
  int record_tokens = 16;  // whole tiles, which are quantized together
  int format_version = 1;  // the first whose files can hold it
  bool on_cuda = true;
};

// A Dtype is a row of this table. It is a switch because device code cannot index a host's array.
KVFFI_INLINE constexpr StorageType Describe(Dtype type) {
  switch (static_cast<int>(type)) {
    case 0:
      return {"float16", "fp16 f16 half", Codec::kFloat, 16};
    case 1:
      return {"bfloat16", "bf16 bfloat b16", Codec::kFloat, 16};
    case 2:
      return {"float32", "fp32 f32 single", Codec::kFloat, 32};
    case 3:
      return {"q8", "q8_0 int8 i8", Codec::kAffine, 8};
    case 4:
      return {"q4", "q4_0 int4 i4", Codec::kAffine, 4};
    case 5:
      return {"r4", "", Codec::kRotated, 4, 64, 3, false};
    case 6:
      return {"r3", "", Codec::kRotated, 3, 64, 3, false};
    case 7:
      return {"r2", "", Codec::kRotated, 2, 64, 3, false};
    default:
      return {};
  }
}

inline constexpr Dtype kQ8{3};
inline constexpr Dtype kQ4{4};
inline constexpr Dtype kR4{5};
inline constexpr Dtype kR3{6};
inline constexpr Dtype kR2{7};

// These repeat the table as comparisons. nvcc turns the switch into an array in global memory,
// which a kernel would then read for each tile.
KVFFI_INLINE constexpr bool IsQuantized(Dtype type) { return type >= kQ8; }
KVFFI_INLINE constexpr bool IsRotated(Dtype type) { return type >= kR4; }
KVFFI_INLINE constexpr int CodeBits(Dtype type) { return type == kQ8 ? 8 : 4; }  // if affine

static_assert([] {
  for (uint8_t row = 0; Describe(Dtype{row}).name != nullptr; ++row) {
    const StorageType type = Describe(Dtype{row});
    if ((type.codec != Codec::kFloat) != IsQuantized(Dtype{row})) return false;
    if ((type.codec == Codec::kRotated) != IsRotated(Dtype{row})) return false;
    if (type.codec == Codec::kAffine && type.bits != CodeBits(Dtype{row})) return false;
  }
  return true;
}());

}  // namespace kvffi
