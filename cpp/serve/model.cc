#include "serve/model.h"

#include <algorithm>
#include <filesystem>
#include <optional>

#include "serve/tvm_runtime.h"
#include "support/file.h"

namespace kvffi {

ffi::Module LoadModel(const ffi::String& library, DLDevice device) {
  constexpr std::string_view kSystem = "system://";
  constexpr int kPooledAllocator = 2;
  RuntimeFunction("vm.builtin.alloc_storage");
  std::string path = library;
  std::optional<ffi::Module> code;
  if (path.starts_with(kSystem)) {
    std::string prefix = path.substr(kSystem.size());
    std::ranges::replace(prefix, '-', '_');
    if (!prefix.empty() && !prefix.ends_with('_')) prefix += '_';
    code = RuntimeFunction("ffi.SystemLib")(prefix).cast<ffi::Module>();
  } else {
    const InputFile readable(path);  // for an error that says what is wrong with the path
    // Given a bare name, the system's loader would search its own folders instead.
    code = ffi::Module::LoadFromFile(std::filesystem::absolute(path).string());
  }
  const auto load = (*code)->GetFunction("vm_load_executable", false);
  if (!load) Fail(Error::kValue, Quote(path), " holds no compiled Relax model");
  auto model = (*load)().cast<ffi::Module>();
  model->GetFunction("vm_initialization", false)
      .value()(static_cast<int>(device.device_type), device.device_id, kPooledAllocator,
               static_cast<int>(kDLCPU), 0, kPooledAllocator);
  return model;
}

ffi::Optional<ffi::Function> FindFunction(const ffi::Module& model, const ffi::String& name) {
  // Kernels first: asked for one that its own code calls, the virtual machine throws.
  for (const ffi::Any& library : model->imports()) {
    if (auto kernel = library.cast<ffi::Module>()->GetFunction(name, true)) return kernel;
  }
  return model->GetFunction(name, false);
}

ffi::String MetadataText(const ffi::Module& model) {
  const auto function = model->GetFunction("_metadata", false);
  if (!function) Fail(Error::kValue, "the model has no function \"_metadata\"");
  return (*function)().cast<ffi::String>();
}

JsonObject Metadata(const ffi::Module& model) {
  return JsonObject::Parse("the model's metadata", std::string(MetadataText(model)));
}

}  // namespace kvffi
