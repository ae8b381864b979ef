// The parts of a transfer that are no sequence: text fields and plain tensors, in the checked
// container of snapshots.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/tuple.h>

#include <algorithm>

#include "snapshot/container.h"
#include "support/device.h"
#include "support/registry.h"

namespace kvffi {
namespace {

using ffi::Tensor;
using Fields = ffi::Map<ffi::String, ffi::String>;
using Named = ffi::Map<ffi::String, Tensor>;

std::span<std::byte> MemoryOf(const Tensor& tensor) {
  return {TensorArg("each array", tensor).Contiguous().data(),
          static_cast<size_t>(TensorBytes(tensor.shape(), tensor.dtype()))};
}

// The bytes [begin, end) of each tensor, one after another, on `device`.
using ByteRange = ffi::Tuple<Tensor, int64_t, ffi::Optional<int64_t>>;
Tensor Join(const ffi::Array<ByteRange>& ranges, DLDevice device) {
  std::vector<std::pair<std::span<std::byte>, DLDevice>> sources;
  int64_t size = 0;
  for (const auto& [tensor, begin, end] : ranges) {
    const std::span<std::byte> all = MemoryOf(tensor);
    const int64_t stop = CheckRange("end", end.value_or(std::ssize(all)), 0, std::ssize(all));
    sources.emplace_back(all.first(stop).subspan(CheckRange("start", begin, 0, stop)),
                         tensor.device());
    size += stop - begin;
  }
  Tensor joined = EmptyTensorOn({size}, kUInt8, device);
  auto* target = static_cast<std::byte*>(joined.data_ptr());
  for (const auto& [bytes, from] : sources) {
    CopyBytes(target, device, bytes.data(), from, std::ssize(bytes));
    target += bytes.size();
  }
  WaitFor(device);  // any stream may read it next
  return joined;
}

Tensor Pack(const Fields& fields, const Named& tensors) {
  Manifest manifest;
  for (const auto& [field, value] : fields) manifest.metadata[field] = value;
  for (const auto& [name, tensor] : tensors) {
    MemoryOf(tensor);
    manifest.AddTensor(name, tensor.dtype(), {tensor.shape().begin(), tensor.shape().end()});
  }
  SnapshotWriter writer(std::move(manifest));
  Tensor packed = EmptyTensor({writer.total_bytes()}, kUInt8);
  MemorySink sink(static_cast<std::byte*>(packed.data_ptr()));
  for (const TensorEntry& entry : writer.manifest().tensors) {
    const Tensor tensor = ToHost(tensors[entry.name]);
    if (entry.bytes > 0) writer.Write(sink, entry, 0, MemoryOf(tensor));
  }
  writer.WriteHeader(sink);
  return packed;
}

ffi::Tuple<Fields, Named> Unpack(ffi::TensorView data, const std::string& name) {
  const MemorySource source(ByteArg({"data", data}));
  SnapshotReader reader(source, name);
  Fields fields;
  for (const auto& [field, value] : reader.manifest().metadata) fields.Set(field, value);
  Named tensors;
  for (const TensorEntry& entry : reader.manifest().tensors) {
    const auto* type = std::ranges::find(kTensorTypes, entry.dtype, &TensorType::name);
    if (type == std::end(kTensorTypes)) reader.Refuse("holds a tensor of type ", entry.dtype);
    const Tensor tensor = EmptyTensor({entry.shape.data(), entry.shape.size()}, type->type);
    if (entry.bytes > 0) reader.Read(entry, 0, MemoryOf(tensor));
    tensors.Set(entry.name, tensor);
  }
  reader.Verify();
  return ffi::Tuple<Fields, Named>(fields, tensors);
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  GlobalDef()
      .def("kvffi._record.join", Join)
      .def("kvffi._record.pack", Pack)
      .def("kvffi._record.unpack", Unpack);
}

}  // namespace kvffi
