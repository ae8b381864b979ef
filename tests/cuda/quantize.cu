// The quantizer's arithmetic as device code, so that its instructions can be inspected.
#include "format/quantizer.h"

using namespace kvffi::quantizer;

__global__ void QuantizeEntry(Range range, float levels, float* entry) {
  kvffi::QuantUnits units = {0, OffsetUnit(range), 0};
  const int16_t offset = Offset(range, units.offset);
  const float step = Step(range, offset, units.offset, levels);
  units.scale = ScaleUnit(step);
  *entry = Grid(Scale(step, units.scale), offset, units, levels).Level(*entry);
}
