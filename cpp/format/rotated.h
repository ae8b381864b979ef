// The records of the rotated codec, which r4, r3 and r2 use. docs/formats.md specifies their bytes,
// and backend/cpu/kernels/rotated_quantizer.cc makes them.
//
// A record holds 64 tokens of one head's keys or values. A token reads as
//
//   centre + gain * T(scale * levels)
//
// where each channel has a centre and a gain, the token has a scale, and each of its codes names a
// level. T is symmetric and, but for a factor, orthogonal. So attention applies it to a query and
// to a sum of values, and multiplies the levels as they are.
#pragma once

#include "format/tile.h"

namespace kvffi::rotated {

inline constexpr int64_t kTiles = 4;
inline constexpr int64_t kTokens = kTiles * kTileTokens;
inline constexpr int64_t kMostChannels = 256;  // and a multiple of 16

// A sequence reads its first tile unquantized, since attention leans on those tokens. So it does
// its last full record, the *tail*, until this many tokens follow it.
inline constexpr int64_t kTailTokens = 32;

// Paging and hand-off tell rotated records by their length.
static_assert([] {
  for (uint8_t row = 0; Describe(Dtype{row}).name != nullptr; ++row) {
    if (IsRotated(Dtype{row}) != (Describe(Dtype{row}).record_tokens == kTokens)) return false;
  }
  return true;
}());

// A code's highest bit is its sign, and the others number its magnitude. These are Lloyd and Max's
// levels for a normal distribution, in 7 bits so that two products with bytes add up in 16.
KVFFI_INLINE constexpr int Level(int bits, int code) {
  constexpr int kMagnitudes[3][8] = {{19, 63}, {7, 22, 39, 63}, {3, 9, 15, 22, 29, 37, 48, 63}};
  const int half = 1 << (bits - 1);
  return kMagnitudes[bits - 2][code % half] * (code < half ? 1 : -1);
}

// The variance of that distribution.
KVFFI_INLINE constexpr float LevelVariance(int bits) {
  return bits == 4 ? 531 : bits == 3 ? 858 : 1741;
}

// A gain is 2^shift, negated in these channels. Without the signs, T would turn a token whose
// channels are all equal into one large entry.
KVFFI_INLINE constexpr bool IsNegated(uint32_t channel) {
  return (channel * channel * 0x9E3779B1U & 0x80000000U) != 0;
}

// Codes come in *bundles* of four *lines*, each of 16 words with 8 codes, one to a nibble:
//
//            bundle                   line l, word w, byte b, nibble n
//   keys     channel / 8              token 16 l + w, channel % 8 = 4 n + b
//   values   2 (channel / 16) + h     token 16 b + 8 h + 2 l + n, channel % 16 = w
//
// So a word has the four bytes that a dot product of bytes adds up. Only the first `bits` lines are
// stored, and the others lie in the bits that those leave free. With 3 bits, bit l of a nibble of
// line l belongs to line 3. With 2, the upper half of a nibble of line l belongs to line l + 2.
inline constexpr int64_t kLineBytes = 64;

// A record's parts. `Byte` is std::byte, const or not.
template <typename Byte>
struct Record {
  Record() = default;
  KVFFI_INLINE Record(Byte* record, int bits, int64_t dim)
      : codes(record),
        centres(codes + dim / 8 * bits * kLineBytes),
        exponents(centres + 2 * dim),
        mantissas(exponents + kTokens),
        shifts(mantissas + kTokens / 2) {}

  Byte* codes;
  Byte* centres;  // bfloat16
  // A scale is the first 12 bits of a float32 after its sign. It is NaN for a *lost* token: one
  // that had an entry that is not finite, or too large to transform.
  Byte* exponents;
  // These two have a nibble for each entry. Of 32 entries, the first 16 are the low nibbles.
  Byte* mantissas;
  Byte* shifts;
};

KVFFI_INLINE constexpr int64_t ShiftBytes(int64_t dim) { return RoundUp(dim, 32) / 2; }

KVFFI_INLINE constexpr int64_t RecordBytes(int bits, int64_t dim) {
  return RoundUp(dim * (8 * bits + 2) + 3 * kTokens / 2 + ShiftBytes(dim), kLineBytes);
}

}  // namespace kvffi::rotated
