// Device code that uses the format's headers, to show that it can.
#include "format/layer_shape.h"
#include "format/quantizer.h"

__global__ void QuantizeRecords(float* source, kvffi::Side side, int64_t dim, kvffi::Dtype type,
                                kvffi::quantizer::Range* ranges, std::byte* records) {
  const int64_t i = threadIdx.x;
  kvffi::quantizer::Quantize(source + i * dim * kvffi::kTileTokens, side, dim, type,
                             ranges + i * kvffi::NumScales(side, dim),
                             records + i * kvffi::RecordBytes(type, side, dim));
}
