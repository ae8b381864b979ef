#include "serve/function_table_load.h"

#include <tvm/ffi/dtype.h>
#include <tvm/ffi/reflection/registry.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include "serve/function_table_workers.h"
#include "support/cuda_api.h"
#include "support/device.h"
#include "support/file.h"

namespace kvffi {
namespace {

namespace fs = std::filesystem;
using JsonArray = ffi::json::Array;

void ReadFile(const std::string& path, int64_t offset, int64_t bytes, void* target) {
  if (!InputFile(path).Read(offset,
                            {static_cast<std::byte*>(target), static_cast<size_t>(bytes)})) {
    Fail(Error::kValue, Quote(path), " is cut short; fetch or convert the weights again");
  }
}

// Where one tensor lies in a folder of weights.
struct Record {
  std::string path;
  int64_t offset = 0;
  int64_t bytes = 0;  // in memory
  ffi::Shape shape;
  DLDataType dtype{};
  bool from_bfloat16 = false;  // float32 that was stored as its upper halves
};

Record ParseRecord(const JsonObject& entry, const std::string& path, int64_t file_bytes) {
  Record record{.path = path,
                .offset = entry.Get<int64_t>("byteOffset"),
                .shape = entry.Get<ffi::Shape>("shape"),
                .dtype = ffi::StringToDLDataType(entry.Get<ffi::String>("dtype"))};
  record.bytes = TensorBytes(record.shape, record.dtype);
  record.from_bfloat16 =
      record.dtype == kFloat32 && entry.Get<std::string>("format") == "f32-to-bf16";
  const int64_t stored = record.from_bfloat16 ? record.bytes / 2 : record.bytes;
  if (entry.Get<int64_t>("nbytes") != stored || record.offset < 0 ||
      record.offset > file_bytes - stored) {
    Fail(Error::kValue, "the weight ", Quote(entry.Get<std::string>("name")), " does not fit ",
         Quote(path), "; convert the weights again");
  }
  return record;
}

std::map<std::string, Record> ReadManifest(const std::string& folder) {
  const std::string path = fs::path(folder) / "tensor-cache.json";
  std::string text(InputFile(path).size(), '\0');
  ReadFile(path, 0, std::ssize(text), text.data());
  std::map<std::string, Record> records;
  for (const ffi::Any& item : JsonObject::Parse(Quote(path), text).Get<JsonArray>("records")) {
    const JsonObject file(Quote(path), item);
    const std::string data = fs::path(folder) / file.Get<std::string>("dataPath");
    const auto bytes = file.Get<int64_t>("nbytes");
    // A worker needs only the files of its own shard, so a missing one is an error when it is read.
    for (const ffi::Any& record : file.Get<JsonArray>("records")) {
      const JsonObject entry(Quote(path), record);
      records[entry.Get<std::string>("name")] = ParseRecord(entry, data, bytes);
    }
  }
  return records;
}

// Part of a larger tensor, which it keeps alive.
struct Slice {
  ffi::Tensor owner;
  int64_t offset;

  void AllocData(DLTensor* tensor) const {
    tensor->data = static_cast<std::byte*>(owner.data_ptr()) + offset;
  }
  static void FreeData(DLTensor* /*tensor*/) {}
};

// Loads the weights of one worker.
class ParamLoader {
 public:
  ParamLoader(ffi::Module model, const std::string& folder, DLDevice device, int64_t rank)
      : model_(std::move(model)),
        metadata_(JsonObject::Parse("the model's metadata", MetadataText(model_))),
        folder_(folder),
        records_(ReadManifest(folder)),
        device_(device),
        shards_(metadata_.Get<int64_t>("tensor_parallel_shards", 1)),
        shard_(rank % shards_),
        stage_(rank / shards_) {
    // One mapping can use huge pages, and what this worker does not load is never committed.
    int64_t total = 0;
    for (const auto& [name, record] : records_) {
      total += RoundUp(CheckRange(name, record.bytes, 0, kLargest - total), kAlignment);
    }
    if (device.device_type == kDLCPU) arena_ = ZerosTensor(ffi::Shape{total}, kUInt8);
  }

  JsonArray Load() {
    JsonArray params;
    const auto listed = metadata_.Get<JsonArray>("params", {});
    for (const ffi::Any& item : listed) params.push_back(Param({"the model's metadata", item}));
    if (!listed.empty()) return params;
    while (records_.contains(Concat("param_", params.size()))) {
      params.push_back(Keep(records_.at(Concat("param_", params.size()))));
    }
    return params;
  }

 private:
  static constexpr int64_t kAlignment = 64;
  static constexpr int64_t kLargest = int64_t{1} << 56;

  ffi::Any Param(const JsonObject& param) {
    const auto stages = param.Get<ffi::Shape>("pipeline_stages", {stage_});
    if (std::find(stages.begin(), stages.end(), stage_) == stages.end()) return nullptr;
    const auto name = param.Get<std::string>("name");
    auto found = records_.find(Concat(name, "_shard-", shard_));
    const bool presharded = found != records_.end();
    if (!presharded) found = records_.find(name);
    if (found == records_.end()) {
      Fail(Error::kValue, Quote(folder_), " has no weight ", Quote(name),
           "; it was made for another model or split");
    }
    const auto steps = param.Get<JsonArray>("preprocs", {});
    const bool split = shards_ > 1 && !presharded && !steps.empty();
    ffi::Tensor tensor = split ? Split(found->second, steps) : Keep(found->second);
    CheckAgainst(param, tensor);
    return tensor;
  }

  static void CheckAgainst(const JsonObject& param, const ffi::Tensor& tensor) {
    std::vector<int64_t> shape;
    for (const ffi::Any& size : param.Get<JsonArray>("shape")) {
      shape.push_back(size.as<int64_t>().value_or(kAnySize));  // a name stands for a free size
    }
    const auto fits = [](int64_t want, int64_t size) { return want == kAnySize || want == size; };
    const auto dtype = param.Get<ffi::String>("dtype");
    if (!std::ranges::equal(shape, tensor.shape(), fits) ||
        tensor.dtype() != ffi::StringToDLDataType(dtype)) {
      Fail(Error::kValue, "the model wants ", Quote(param.Get<std::string>("name")), " as ", dtype,
           ShapeText(ffi::Shape(shape)), ", but the weights have ", tensor.dtype(),
           ShapeText(tensor.shape()));
    }
  }

  // Reads into `host`, and returns the result on the device.
  ffi::Tensor Read(const Record& record, const ffi::Tensor& host) const {
    const int64_t stored = record.from_bfloat16 ? record.bytes / 2 : record.bytes;
    if (record.from_bfloat16) {
      std::vector<uint16_t> halves(stored / 2);
      ReadFile(record.path, record.offset, stored, halves.data());
      std::ranges::transform(halves, static_cast<uint32_t*>(host.data_ptr()),
                             [](uint32_t half) { return half << 16; });
    } else {
      ReadFile(record.path, record.offset, stored, host.data_ptr());
    }
    if (device_.device_type == kDLCPU) return host;
    ffi::Tensor result = EmptyOnDevice(record.shape, record.dtype, device_);
    CopyTensor(host, result);
    return result;
  }

  ffi::Tensor Keep(const Record& record) {
    if (!arena_.defined() || used_ + record.bytes > arena_.numel()) {
      return Read(record, EmptyTensor(record.shape, record.dtype));
    }
    const Slice slice{arena_, used_};
    used_ += RoundUp(record.bytes, kAlignment);
    return Read(record, ffi::Tensor::FromNDAlloc(slice, record.shape, record.dtype, kCpu));
  }

  // Runs the model's own functions, the last of which stacks the shards, and keeps one shard.
  ffi::Tensor Split(const Record& record, const JsonArray& steps) const {
    ffi::Tensor tensor = Read(record, EmptyTensor(record.shape, record.dtype));
    for (const ffi::Any& item : steps) {
      const JsonObject step("the model's preprocs", item);
      const auto name = step.Get<ffi::String>("func_name");
      const auto function = FindFunction(model_, name);
      if (!function) Fail(Error::kValue, "the model lacks its own ", Quote(std::string(name)));
      ffi::Tensor out =
          EmptyOnDevice(step.Get<ffi::Shape>("out_shape"),
                        ffi::StringToDLDataType(step.Get<ffi::String>("out_dtype")), device_);
      (*function)(tensor, out);
      tensor = out;
    }
    if (tensor.ndim() == 0 || tensor.size(0) != shards_) {
      Fail(Error::kValue, "the model's preprocs give ", ShapeText(tensor.shape()), ", not ",
           shards_, " shards");
    }
    const ffi::Shape shape(tensor.shape().begin() + 1, tensor.shape().end());
    ffi::Tensor shard = EmptyOnDevice(shape, tensor.dtype(), device_);
    const ffi::Any view = RuntimeFunction("runtime.TVMTensorCreateView")(
        tensor, shape, tensor.dtype(), shard_ * TensorBytes(shape, tensor.dtype()));
    CopyTensor(view.cast<ffi::TensorView>(), shard);
    return shard;
  }

  ffi::Module model_;
  JsonObject metadata_;
  std::string folder_;
  std::map<std::string, Record> records_;
  DLDevice device_;
  int64_t shards_, shard_, stage_;
  ffi::Tensor arena_;
  int64_t used_ = 0;
};

// The functions below run wherever the model does. No device means "this Disco worker's".
using Place = ffi::Optional<DLDevice>;

DLDevice DeviceOf(const Place& place) {
  return place ? *place : RuntimeFunction("runtime.disco.device")().cast<DLDevice>();
}

int64_t RankOf(const Place& place) {
  return place ? 0 : RuntimeFunction("runtime.disco.worker_rank")().cast<int64_t>();
}

ffi::Module Load(const ffi::String& library, const Place& place) {
  ffi::Module model = LoadModel(library, DeviceOf(place));
  if (const auto init = model->GetFunction("cuda_graph_alloc_init", false)) (*init)();
  return model;
}

ffi::Function FunctionOf(const ffi::Module& model, const ffi::String& name, int64_t shards,
                         const Place& place) {
  auto function = FindFunction(model, Concat(name, "_stage", RankOf(place) / shards));
  if (!function) function = FindFunction(model, name);
  if (!function) Fail(Error::kKey, "the model has no function ", Quote(std::string(name)));
  return *function;
}

JsonArray LoadParams(const ffi::Module& model, const std::string& folder, const Place& place) {
  return ParamLoader(model, folder, DeviceOf(place), RankOf(place)).Load();
}

ffi::Any Empty(const ffi::Shape& shape, DLDataType dtype, bool worker0_only, const Place& place) {
  if (worker0_only && RankOf(place) != 0) return nullptr;
  return EmptyOnDevice(shape, dtype, DeviceOf(place));
}

// If neither kvffi nor TVM has CUDA, kvffi's error is the one that says what to do.
bool IsOurs(DLDevice device) {
  if (device.device_type != kDLCUDA) return device.device_type == kDLCPU;
  return KvffiCudaApi() != nullptr || !ffi::Function::GetGlobal("device_api.cuda");
}

}  // namespace

JsonObject::JsonObject(std::string source, const ffi::Any& value) : source_(std::move(source)) {
  const auto fields = value.as<ffi::json::Object>();
  if (!fields) Fail(Error::kValue, source_, " has something else where a JSON object belongs");
  fields_ = *fields;
}

JsonObject JsonObject::Parse(std::string source, const ffi::String& text) {
  ffi::String problem;
  const ffi::Any value = ffi::json::Parse(text, &problem);
  if (!problem.empty()) Fail(Error::kValue, source, " is not valid JSON: ", problem);
  return {std::move(source), value};
}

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
    code = ffi::Module::LoadFromFile(fs::absolute(path).string());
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

ffi::Tensor EmptyOnDevice(const ffi::Shape& shape, DLDataType dtype, DLDevice device) {
  if (device.device_type == kDLCPU) return ZerosTensor(shape, dtype);
  if (IsOurs(device)) return EmptyTensorOn(shape, dtype, device);
  TensorBytes(shape, dtype);
  return RuntimeFunction("runtime.TVMTensorAllocWithScope")(shape, dtype, device, nullptr)
      .cast<ffi::Tensor>();
}

void CopyTensor(ffi::TensorView source, ffi::TensorView target) {
  if (!IsOurs(source.device()) || !IsOurs(target.device())) {
    RuntimeFunction("runtime.TVMTensorCopyFromTo")(source, target);
    return;
  }
  CopyBytes(TensorArg("target", target).data(), target.device(), TensorArg("source", source).data(),
            source.device(), TensorBytes(source.shape(), source.dtype()));
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef()
      .def("kvffi._worker.load_model", Load)
      .def("kvffi._worker.function", FunctionOf)
      .def("kvffi._worker.load_params", LoadParams)
      .def("kvffi._worker.empty", Empty);
}

}  // namespace kvffi
