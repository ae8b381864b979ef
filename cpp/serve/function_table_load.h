// Reading a compiled model: its library, its metadata and its weights.
#pragma once

#include <tvm/ffi/extra/json.h>
#include <tvm/ffi/extra/module.h>

#include <string>

#include "support/tensor.h"

namespace kvffi {

// A JSON object whose errors say where it came from.
class JsonObject {
 public:
  JsonObject(std::string source, const ffi::Any& value);
  static JsonObject Parse(std::string source, const ffi::String& text);

  template <typename T>
  T Get(const char* key) const {
    const auto value = fields_.Get(ffi::String(key));
    const auto result = value ? value->try_cast<T>() : std::nullopt;
    if (!result) Fail(Error::kValue, source_, " lacks a valid \"", key, "\"");
    return *result;
  }

  template <typename T>
  T Get(const char* key, T fallback) const {
    const auto value = fields_.Get(ffi::String(key));
    return !value || *value == nullptr ? fallback : Get<T>(key);
  }

 private:
  std::string source_;
  ffi::json::Object fields_;
};

// The virtual machine for a library's path or "system://prefix".
ffi::Module LoadModel(const ffi::String& library, DLDevice device);

// One of its Relax functions or kernels.
ffi::Optional<ffi::Function> FindFunction(const ffi::Module& model, const ffi::String& name);

ffi::String MetadataText(const ffi::Module& model);

// Both use kvffi's own CUDA runtime if it is built, and leave other devices to TVM. The copy is of
// contiguous tensors of one size.
ffi::Tensor EmptyOnDevice(const ffi::Shape& shape, DLDataType dtype, DLDevice device);
void CopyTensor(ffi::TensorView source, ffi::TensorView target);

}  // namespace kvffi
