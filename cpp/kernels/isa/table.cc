// Compiled once for each instruction set, with KVFFI_ISA as its name and namespace.
#include "kernels/isa/anchors.h"
#include "kernels/isa/attend.h"
#include "kernels/isa/convert.h"

#define KVFFI_QUOTE(name) #name
#define KVFFI_NAME(name) KVFFI_QUOTE(name)

namespace kvffi::KVFFI_ISA {

extern const Kernels kKernels = {
    .name = KVFFI_NAME(KVFFI_ISA),
    .round_queries = RoundQueries,
    .attend = Attend,
    .weigh = Weigh,
    .score_anchors = ScoreAnchors,
    .widen = WidenRow,
    .narrow = NarrowRow,
    .rotate = Rotate,
    .scale = Scale,
    .exponentiate = Exponentiate,
    .blend = Blend,
    .expand = Expand,
    .rotate_keys = RotateKeys,
    .transpose = Transpose,
};

}  // namespace kvffi::KVFFI_ISA
