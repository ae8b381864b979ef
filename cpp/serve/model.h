// A compiled model's library and metadata.
#pragma once

#include <tvm/ffi/extra/module.h>

#include "support/json.h"
#include "support/tensor.h"

namespace kvffi {

// The virtual machine for a library's path or "system://prefix".
ffi::Module LoadModel(const ffi::String& library, DLDevice device);

// One of its Relax functions or kernels.
ffi::Optional<ffi::Function> FindFunction(const ffi::Module& model, const ffi::String& name);

ffi::String MetadataText(const ffi::Module& model);
JsonObject Metadata(const ffi::Module& model);

}  // namespace kvffi
