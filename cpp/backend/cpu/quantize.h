// Makes quantized records as format/quantizer.h says. It is built for no particular instruction
// set.
#pragma once

#include "format/tile.h"

namespace kvffi {

// From a float32 record with `dim` channels before padding, which may be overwritten.
void Quantize(float* source, Side side, int64_t dim, Dtype type, std::byte* record);

}  // namespace kvffi
