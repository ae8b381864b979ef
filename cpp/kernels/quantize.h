// Makes quantized records. Built once, for no particular instruction set, so that every machine
// stores the same bytes.
#pragma once

#include "kernels/tile.h"

namespace kvffi {

// From a float32 record with `dim` channels before padding.
void Quantize(const float* source, Side side, int64_t dim, Dtype type, std::byte* record);

}  // namespace kvffi
