// Reads a folder of weights in TVM's tensor-cache.json form.
#include <tvm/ffi/dtype.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <vector>

#include "host/model.h"
#include "host/runtime.h"
#include "support/file.h"

namespace kvffi {
namespace {

namespace fs = std::filesystem;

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
  int64_t stored_bytes = 0;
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
  record.stored_bytes = record.from_bfloat16 ? record.bytes / 2 : record.bytes;
  if (entry.Get<int64_t>("nbytes") != record.stored_bytes || record.offset < 0 ||
      record.offset > file_bytes - record.stored_bytes) {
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
  for (const ffi::Any& item : JsonObject::Parse(Quote(path), text).Get<json::Array>("records")) {
    const JsonObject file(Quote(path), item);
    const std::string data = fs::path(folder) / file.Get<std::string>("dataPath");
    const auto bytes = file.Get<int64_t>("nbytes");
    // A worker needs only the files of its own shard, so a missing one is an error when it is read.
    for (const ffi::Any& record : file.Get<json::Array>("records")) {
      const JsonObject entry(Quote(path), record);
      records[entry.Get<std::string>("name")] = ParseRecord(entry, data, bytes);
    }
  }
  return records;
}

// Loads the weights of one worker.
class ParamLoader {
 public:
  ParamLoader(ffi::Module model, const std::string& folder, DLDevice device, int64_t rank)
      : model_(std::move(model)),
        metadata_(Metadata(model_)),
        folder_(folder),
        records_(ReadManifest(folder)),
        device_(device),
        shards_(metadata_.Get<int64_t>("tensor_parallel_shards", 1)),
        shard_(rank % shards_),
        stage_(rank / shards_) {
    // One mapping can use huge pages, and what this worker does not load is never committed.
    int64_t total = 0;
    for (const auto& [name, record] : records_) {
      total += RoundUp(CheckRange(name, record.bytes, 0, kLargest - total), kDataAlignment);
    }
    if (device.device_type == kDLCPU) arena_ = ZerosTensor(ffi::Shape{total}, kUInt8);
  }

  json::Array Load() {
    json::Array params;
    const auto listed = metadata_.Get<json::Array>("params", {});
    for (const ffi::Any& item : listed) params.push_back(Param({"the model's metadata", item}));
    if (!listed.empty()) return params;
    while (records_.contains(Concat("param_", params.size()))) {
      params.push_back(Keep(records_.at(Concat("param_", params.size()))));
    }
    return params;
  }

 private:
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
    const auto steps = param.Get<json::Array>("preprocs", {});
    const bool split = shards_ > 1 && !presharded && !steps.empty();
    ffi::Tensor tensor = split ? Split(found->second, steps) : Keep(found->second);
    CheckAgainst(param, tensor);
    return tensor;
  }

  static void CheckAgainst(const JsonObject& param, const ffi::Tensor& tensor) {
    std::vector<int64_t> shape;
    for (const ffi::Any& size : param.Get<json::Array>("shape")) {
      shape.push_back(size.as<int64_t>().value_or(kAnySize));  // a name stands for a free size
    }
    const auto dtype = param.Get<ffi::String>("dtype");
    if (!ShapeFits(ffi::Shape(shape), tensor.shape()) ||
        tensor.dtype() != ffi::StringToDLDataType(dtype)) {
      Fail(Error::kValue, "the model wants ", Quote(param.Get<std::string>("name")), " as ", dtype,
           ShapeText(ffi::Shape(shape)), ", but the weights have ", tensor.dtype(),
           ShapeText(tensor.shape()));
    }
  }

  // Reads into `host`, and returns the result on the device.
  ffi::Tensor Read(const Record& record, const ffi::Tensor& host) const {
    if (record.from_bfloat16) {
      std::vector<uint16_t> halves(record.stored_bytes / 2);
      ReadFile(record.path, record.offset, record.stored_bytes, halves.data());
      std::ranges::transform(halves, static_cast<uint32_t*>(host.data_ptr()),
                             [](uint32_t half) { return half << 16; });
    } else {
      ReadFile(record.path, record.offset, record.stored_bytes, host.data_ptr());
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
    const ffi::Tensor place = ViewOf(arena_, used_, record.shape, record.dtype);
    used_ += RoundUp(record.bytes, kDataAlignment);
    return Read(record, place);
  }

  // Runs the model's own functions, the last of which stacks the shards, and keeps one shard.
  ffi::Tensor Split(const Record& record, const json::Array& steps) const {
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

}  // namespace

json::Array LoadWeights(const ffi::Module& model, const std::string& folder, DLDevice device,
                        int64_t rank) {
  return ParamLoader(model, folder, device, rank).Load();
}

}  // namespace kvffi
