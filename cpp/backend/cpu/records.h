// Moves tokens between rows, as callers hold them, and records.
#pragma once

#include <array>

#include "backend/cpu/kernels.h"

namespace kvffi {

using WideTile = std::array<float, kMaxDim * kTileTokens>;  // room for any tile's keys or values

// Some lanes of a record with `dim` channels before padding.
struct RecordLanes {
  std::byte* data;
  Dtype type;
  Side side;
  int64_t dim;
  int64_t begin;
  int64_t end;
  int64_t part = 0;  // as in Records
};

// Fills lanes of a float record, their padding included. The first row goes to lane `begin`.
void WriteLanes(const Kernels& kernels, TokenRows rows, const RecordLanes& record);

// Reads the first `channels` of some lanes of a record of any type.
void ReadLanes(const Kernels& kernels, const RecordLanes& record, TokenRows rows, int64_t channels);

// A tile as another type, which is not rotated. Only lanes that have been written are meaningful.
void ConvertRecord(const Kernels& kernels, const RecordLanes& source, Dtype type,
                   std::byte* target);

// A whole record from its float tiles, as any quantized type.
void SealRecord(const Kernels& kernels, const RecordTiles& source, Dtype type, std::byte* target);

// Copies `count` floats, at most kMaxDim, from one type to another.
void ConvertRow(const Kernels& kernels, Dtype source_type, const std::byte* source, int64_t count,
                Dtype target_type, std::byte* target);

// The first `v_dim` (padded) channels of a float32 key record, as a value record.
void KeysAsValues(const float* keys, int64_t v_dim, float* values);

}  // namespace kvffi
