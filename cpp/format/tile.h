// The layout that every kernel reads: a tile holds 16 tokens of one KV head.
//
// Keys and values are each one record. A record is a matrix whose rows have 16 entries, so that
// both products of attention are "add a multiple of each row", with no horizontal sums:
//
//   keys     row = channel                      entry = token
//   values   row = 16 * (channel / 16) + token  entry = channel % 16
//
// Channels are padded with zeros to a multiple of 16. Device code can include this.
#pragma once

#include <cstddef>
#include <cstdint>

#include "format/storage_types.h"

namespace kvffi {

inline constexpr int64_t kTileTokens = 16;
inline constexpr int64_t kMaxDim = 1024;  // channels; the latent vectors of MLA are the widest

enum class Side : uint8_t { kKey, kValue };

// Where a token's channel is among a record's entries, counted row by row.
KVFFI_INLINE constexpr int EntryIndex(Side side, int token, int channel) {
  return side == Side::kKey ? channel * 16 + token
                            : (channel / 16 * 16 + token) * 16 + channel % 16;
}

// An affine record is: codes, int16 scales, int16 offsets, float32 units, padding. An entry is
//
//   code * scale * units.scale + offset * units.offset
//
// Keys have a scale and an offset for each channel, which absorbs channels with huge offsets.
// Values have them for each token and each half of the channels.
//
// Codes are unsigned fields of 16-bit words. A line of 32 words holds 16 / bits pairs of rows:
// entry e of rows 2j and 2j + 1 is in words 2e and 2e + 1, in the field of pair j. One shift and
// one mask thus give the operand of a multiply-add of 16-bit pairs. Snapshots hold these records as
// they are, so a change here needs a conversion there.
struct QuantUnits {
  float scale;
  float offset;
  // A bit for each token that had an entry that is not finite. It reads as NaN, and takes no part
  // in the scales, so the others outlive it if it is popped.
  uint32_t lost_tokens;
};

inline constexpr int64_t kQuantUnitBytes = 32;  // keeps the next record aligned

// `dim` is padded here and below.
KVFFI_INLINE constexpr int64_t CodeBytes(Dtype type, int64_t dim) {
  return dim * kTileTokens * CodeBits(type) / 8;
}

KVFFI_INLINE constexpr int64_t NumScales(Side side, int64_t dim) {
  return side == Side::kKey ? dim : 2 * kTileTokens;
}

// The first channel of a value's second half.
KVFFI_INLINE constexpr int64_t SecondHalf(int64_t dim) { return RoundUp(dim / 2, kTileTokens); }

// Which scale and offset a row uses.
KVFFI_INLINE constexpr int64_t ScaleIndex(Side side, int64_t dim, int64_t row) {
  if (side == Side::kKey) return row;
  return row % kTileTokens + (row >= SecondHalf(dim) ? kTileTokens : 0);
}

// Where a row's codes are: the first byte of its line, and its shift within each 32-bit word there.
KVFFI_INLINE constexpr int64_t LineOffset(Dtype type, int64_t row) {
  return row * CodeBits(type) / 32 * 64;
}
KVFFI_INLINE constexpr int CodeShift(Dtype type, int64_t row) {
  return static_cast<int>(row % 2 * 16 + row / 2 * CodeBits(type) % 16);
}

// Of a float or an affine record.
KVFFI_INLINE constexpr int64_t RecordBytes(Dtype type, Side side, int64_t dim) {
  if (!IsQuantized(type)) return dim * kTileTokens * ElementBytes(type);
  return CodeBytes(type, dim) + 4 * NumScales(side, dim) + kQuantUnitBytes;
}

// The parts of an affine record.
struct QuantRecord {
  KVFFI_INLINE QuantRecord(const std::byte* record, Dtype type, Side side, int64_t dim)
      : codes(record),
        scales(reinterpret_cast<const int16_t*>(record + CodeBytes(type, dim))),
        offsets(scales + NumScales(side, dim)),
        units(reinterpret_cast<const QuantUnits*>(offsets + NumScales(side, dim))) {}

  const std::byte* codes;
  const int16_t* scales;
  const int16_t* offsets;
  const QuantUnits* units;
};

// A tile as one sequence sees it. Lanes outside [begin, end) may hold anything, NaN included.
// Attention also takes a whole rotated record as one, with a lane for each of its tokens.
struct Tile {
  const std::byte* k;
  const std::byte* v;
  int64_t index;  // of lane 0 among the sequence's keys
  int begin;
  int end;
};

// Whether pages of this size share no tile.
constexpr bool IsWholeTiles(int64_t page_size) { return page_size % kTileTokens == 0; }

struct TileFormat {
  Dtype k;
  Dtype v;

  bool operator==(const TileFormat&) const = default;
  KVFFI_INLINE Dtype of(Side side) const { return side == Side::kKey ? k : v; }
  KVFFI_INLINE bool quantized() const { return IsQuantized(k) || IsQuantized(v); }
  KVFFI_INLINE bool rotated() const { return IsRotated(k); }           // both are, or neither
  int64_t record_tokens() const { return Describe(k).record_tokens; }  // and so the values' too
};

}  // namespace kvffi
