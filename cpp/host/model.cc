#include "host/model.h"

#include <algorithm>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>

#include "host/runtime.h"
#include "support/file.h"
#include "tvm/libraries.h"

namespace kvffi {

namespace {

constexpr const char* kDispatch = "mlc.multi_gpu.DispatchFunctionByGroup";

// Takes the virtual machine and, for each stage, a list of its closure and its arguments.
ffi::Function Dispatcher(const std::shared_ptr<const int64_t>& stage) {
  return ffi::Function::FromTyped(
      [stage, invoke = RuntimeFunction("vm.builtin.invoke_closure")](
          ffi::AnyView vm, const ffi::Array<ffi::Array<ffi::Any>>& calls) {
        if (*stage >= std::ssize(calls) || calls[*stage].empty()) {
          Fail(Error::kValue, "the model's entry has no function for stage ", *stage);
        }
        const ffi::Array<ffi::Any> call = calls[*stage];
        const std::vector<ffi::Any> owned(call.begin(), call.end());
        std::vector<ffi::AnyView> args = {vm};
        args.insert(args.end(), owned.begin(), owned.end());
        ffi::Any result;
        invoke.CallPacked(args.data(), static_cast<int32_t>(args.size()), &result);
        return result;
      });
}

// Supplies MLC-LLM's dispatcher while a virtual machine binds its globals, and no longer: MLC-LLM's
// library, if it is loaded later, aborts when it finds the name taken.
class LentDispatcher {
 public:
  explicit LentDispatcher(const std::shared_ptr<const int64_t>& stage)
      : lock_(mutex), lent_(!ffi::Function::GetGlobal(kDispatch)) {
    if (lent_) ffi::Function::SetGlobal(kDispatch, Dispatcher(stage));
  }
  LentDispatcher(const LentDispatcher&) = delete;
  LentDispatcher& operator=(const LentDispatcher&) = delete;
  ~LentDispatcher() {  // NOLINT(bugprone-exception-escape): removing a global cannot fail
    if (lent_) ffi::Function::RemoveGlobal(kDispatch);
  }

 private:
  static inline std::mutex mutex;  // workers may be threads of one process
  const std::lock_guard<std::mutex> lock_;
  const bool lent_;
};

// An executable's summary names all the functions that it calls.
bool CallsDispatcher(const ffi::Module& executable) {
  const auto summary = executable->GetFunction("stats", false);
  return summary && (*summary)().cast<std::string>().find(kDispatch) != std::string::npos;
}

ffi::Module LoadExecutable(const ffi::String& library) {
  constexpr std::string_view kSystem = "system://";
  RuntimeFunction("vm.builtin.alloc_storage");  // raises unless TVM is loaded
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
  if (!(*code)->GetFunction("vm_load_executable", false)) {
    Fail(Error::kValue, Quote(path), " holds no compiled Relax model");
  }
  return *code;
}

}  // namespace

bool DispatchesStages(const ffi::String& library) {
  return CallsDispatcher(LoadExecutable(library));
}

ffi::Module LoadModel(const ffi::String& library, DLDevice device, int64_t rank) {
  const ffi::Module executable = LoadExecutable(library);
  auto model = executable->GetFunction("vm_load_executable", false).value()().cast<ffi::Module>();
  const auto stage = std::make_shared<int64_t>(0);
  std::optional<LentDispatcher> dispatcher;
  if (CallsDispatcher(executable)) dispatcher.emplace(stage);
  model->GetFunction("vm_initialization", false)
      .value()(static_cast<int>(device.device_type), device.device_id, kPooledAllocator,
               static_cast<int>(kDLCPU), 0, kPooledAllocator);
  if (dispatcher) {  // only a machine that runs can tell its metadata
    constexpr const char* kShards = "tensor_parallel_shards";
    *stage = rank / CheckRange(kShards, Metadata(model).Get<int64_t>(kShards, 1), 1, INT32_MAX);
  }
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
