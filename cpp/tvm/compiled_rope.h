// The rotary embedding that was compiled into a model.
#pragma once

#include <tvm/ffi/function.h>

#include "backend/config.h"
#include "backend/rope.h"
#include "support/tensor.h"

namespace kvffi {

// TVM passes a cache the model's `split_rotary` kernel, but not the frequency scaling, pairing or
// rotary size inside it. This finds them by probing the kernel, which is scalar and slow, so that
// it runs on each step's positions and not on each layer's data. A kernel that takes `factors`
// (longrope), or that is no plain rotation, is called for every layer instead.
std::unique_ptr<Rotation> CompiledRotation(const CacheConfig& config, RopeMode mode,
                                           ffi::Function split_rotary,
                                           std::optional<ffi::Tensor> factors);

}  // namespace kvffi
