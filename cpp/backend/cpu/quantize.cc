#include "backend/cpu/quantize.h"

#include <array>

#include "format/quantizer.h"

namespace kvffi {

void Quantize(float* source, Side side, int64_t dim, Dtype type, std::byte* record) {
  std::array<quantizer::Range, kMaxDim> ranges;
  quantizer::Quantize(source, side, dim, type, ranges.data(), record);
}

}  // namespace kvffi
