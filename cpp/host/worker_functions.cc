// What a function table calls wherever its model runs.

#include <array>

#include "host/model.h"
#include "host/runtime.h"
#include "support/registry.h"

namespace kvffi {
namespace {

// No device means "this Disco worker's".
using Place = ffi::Optional<DLDevice>;

DLDevice DeviceOf(const Place& place) {
  return place ? *place : RuntimeFunction("runtime.disco.device")().cast<DLDevice>();
}

int64_t RankOf(const Place& place) {
  return place ? 0 : RuntimeFunction("runtime.disco.worker_rank")().cast<int64_t>();
}

ffi::Module Load(const ffi::String& library, const Place& place) {
  ffi::Module model = LoadModel(library, DeviceOf(place), RankOf(place));
  if (const auto init = model->GetFunction("cuda_graph_alloc_init", false)) (*init)();
  return model;
}

ffi::Function Entry(const ffi::Module& model, const ffi::String& name) {
  const auto function = FindFunction(model, name);
  if (!function) Fail(Error::kKey, "the model has no function ", Quote(std::string(name)));
  return *function;
}

// This worker's stage's own form of the function, if it has one.
ffi::Function FunctionOf(const ffi::Module& model, const ffi::String& name, int64_t shards,
                         const Place& place) {
  CheckRange("shards", shards, 1, INT32_MAX);
  const auto function = FindFunction(model, Concat(name, "_stage", RankOf(place) / shards));
  return function ? *function : Entry(model, name);
}

json::Array LoadParams(const ffi::Module& model, const std::string& folder, const Place& place) {
  return LoadWeights(model, folder, DeviceOf(place), RankOf(place));
}

ffi::Any Empty(const ffi::Shape& shape, DLDataType dtype, bool worker0_only, const Place& place) {
  if (worker0_only && RankOf(place) != 0) return nullptr;
  return EmptyOnDevice(shape, dtype, DeviceOf(place));
}

// target[offset : offset + n] = source, for a source of shape [n, hidden] on any device.
ffi::Tensor CopyEmbeddingToOffset(const ffi::Tensor& source, ffi::Tensor target, int64_t offset) {
  TensorArg("target", target).Shape({kAnySize, kAnySize}).Contiguous();
  TensorArg("source", source).Shape({kAnySize, target.size(1)}).Type(target.dtype()).Contiguous();
  if (offset < 0 || offset > target.size(0) - source.size(0)) {
    Fail(Error::kValue, source.size(0), " rows at offset ", offset, " do not fit a target of ",
         target.size(0));
  }
  DLTensor rows = *target.GetDLTensorPtr();
  std::array shape = {source.size(0), source.size(1)};
  rows.shape = shape.data();
  rows.byte_offset += TensorBytes(ffi::Shape{offset, shape[1]}, target.dtype());
  CopyTensor(source, &rows);
  return target;
}

// Brings a result from the first worker of the last stage to worker 0, which allocates it.
ffi::Any SendLastStageToWorker0(int64_t sender, ffi::AnyView value, ffi::Shape shape,
                                DLDataType dtype) {
  if (sender == 0) return value;
  const auto rank = RuntimeFunction("runtime.disco.worker_rank")().cast<int64_t>();
  if (rank == sender) RuntimeFunction("runtime.disco.send_to_worker")(value, 0);
  if (rank != 0) return nullptr;
  TensorBytes(shape, dtype);  // checks the shape
  ffi::Any result = RuntimeFunction("runtime.disco.empty")(shape, dtype, nullptr, false, false);
  RuntimeFunction("runtime.disco.recv_from_worker")(result, sender);
  return result;
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  GlobalDef()
      .def("kvffi._worker.load_model", Load)
      .def("kvffi._worker.entry", Entry)
      .def("kvffi._worker.function", FunctionOf)
      .def("kvffi._worker.load_params", LoadParams)
      .def("kvffi._worker.empty", Empty)
      .def("kvffi.copy_embedding_to_offset", CopyEmbeddingToOffset)
      .def("kvffi._worker.send_last_stage", SendLastStageToWorker0);
}

}  // namespace kvffi
