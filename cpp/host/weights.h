// Reads a folder of weights in TVM's tensor-cache.json form.
#pragma once

#include "host/model.h"

namespace kvffi {

// The share of worker `rank`, in the order of the model's metadata.
json::Array LoadWeights(const ffi::Module& model, const std::string& folder, DLDevice device,
                        int64_t rank);

}  // namespace kvffi
