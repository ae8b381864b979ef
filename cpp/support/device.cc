#include "support/device.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <list>
#include <mutex>

#include "support/cuda_resources.h"
#include "support/registry.h"

namespace kvffi {
namespace {

using cuda::Api;

using SharedBuffer = std::shared_ptr<cuda::DeviceBuffer>;

// The buffers of recent results. One that no tensor has any more serves again on the same stream,
// where the work that still reads it comes first.
class ResultBuffers {
 public:
  SharedBuffer Take(int device, cuda::Stream stream, int64_t bytes) {
    const auto size =
        static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(bytes, 1 << 16)));
    const std::lock_guard lock(mutex_);
    for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
      if (entry->buffer.use_count() > 1 || entry->buffer->size() != size) continue;
      if (entry->device != device || entry->stream != stream) continue;
      entries_.splice(entries_.end(), entries_, entry);
      return entry->buffer;
    }
    entries_.push_back({device, stream, std::make_shared<cuda::DeviceBuffer>(size)});
    for (total_bytes_ += size; entries_.size() > 4 && total_bytes_ > kKeptBytes;
         entries_.pop_front()) {
      total_bytes_ -= entries_.front().buffer->size();
    }
    return entries_.back().buffer;
  }

  // For a buffer that another stream may still read when its tensor has gone. It is then freed,
  // which waits for the GPU.
  void Forget(const void* data) {
    std::list<Entry> forgotten;
    const std::lock_guard lock(mutex_);
    const auto entry = std::ranges::find(
        entries_, data, [](const Entry& own) -> const void* { return own.buffer->data(); });
    if (entry == entries_.end()) return;
    total_bytes_ -= entry->buffer->size();
    forgotten.splice(forgotten.end(), entries_, entry);
  }

 private:
  static constexpr int64_t kKeptBytes = int64_t{64} << 20;

  struct Entry {
    int device;
    cuda::Stream stream;
    SharedBuffer buffer;
  };

  std::mutex mutex_;
  std::list<Entry> entries_;  // the least recently taken first
  int64_t total_bytes_ = 0;
};

// Never destroyed, since CUDA may shut down first.
ResultBuffers& result_buffers = *new ResultBuffers;

// Returns a function that has a stream, given as a number, wait for all that the caller's stream
// has been given so far. Returns none while that is being captured, as nothing has been given then.
ffi::Optional<ffi::Function> MarkReady(ffi::TensorView tensor) {
  if (!IsGpu(tensor.device())) return std::nullopt;
  const cuda::Scope gpu(tensor.device());
  if (gpu.IsCapturing()) return std::nullopt;
  const auto ready = std::make_shared<cuda::Resource>(cuda::NewEvent());
  gpu.Queue(&Api::record, ready->get());
  return ffi::Function::FromTyped([ready, device = tensor.device(), data = tensor.data_ptr(),
                                   producer = gpu.stream()](uint64_t number) {
    cuda::Scope consumer(device);
    consumer.UseStream(std::bit_cast<cuda::Stream>(number));
    if (consumer.stream() == producer) return;
    result_buffers.Forget(data);
    if (consumer.IsCapturing()) {  // a graph cannot wait for what lies outside it
      consumer.Check(consumer.api().wait_event(ready->get()));
    } else {
      consumer.Queue(&Api::follow, ready->get());
    }
  });
}

}  // namespace

bool IsGpu(DLDevice device) {
  if (IsHost(device)) return false;
  if (device.device_type == kDLCUDA) return true;
  Fail(Error::kValue, "the device must be cpu or cuda, but is ", DeviceName(device));
}

DLDevice ParseDevice(std::string_view argument, std::string_view text) {
  const std::string name = PlainWord(text);
  if (name == "cpu" || name == "cpu:0") return kCpu;
  for (int index = 0; index < 1024; ++index) {
    if (name == Concat("cuda:", index) || name == "cuda") return {kDLCUDA, index};
  }
  Fail(Error::kValue, argument, " must be cpu, cuda or cuda:N, but is ", Quote(text));
}

DLDevice CheckDevice(DLDevice device) { return IsGpu(device) ? device : kCpu; }

ffi::Tensor EmptyTensorOn(ffi::ShapeView shape, DLDataType dtype, DLDevice device) {
  if (!IsGpu(device)) return EmptyTensor(shape, dtype);
  const cuda::Scope gpu(device);
  gpu.RefuseCapture("the allocation of a tensor");
  const auto buffer = std::make_shared<cuda::DeviceBuffer>(TensorBytes(shape, dtype));
  return ffi::Tensor::FromNDAlloc(Borrowed<SharedBuffer>{buffer, buffer->data()}, shape, dtype,
                                  device);
}

ffi::Tensor ResultTensorOn(ffi::ShapeView shape, DLDataType dtype, DLDevice device) {
  if (!IsGpu(device)) return EmptyTensor(shape, dtype);
  const cuda::Scope gpu(device);
  gpu.RefuseCapture("a call of a PagedKVCache that returns a new tensor");
  const int64_t bytes = CheckRange("a result's size", TensorBytes(shape, dtype), 0, INT64_MAX / 2);
  const SharedBuffer buffer = result_buffers.Take(device.device_id, gpu.stream(), bytes);
  return ffi::Tensor::FromNDAlloc(Borrowed<SharedBuffer>{buffer, buffer->data()}, shape, dtype,
                                  device);
}

ffi::Tensor CopyTo(ffi::TensorView source, DLDevice device) {
  const TensorArg from = TensorArg("source", source).Contiguous();
  ffi::Tensor copy = EmptyTensorOn(source.shape(), source.dtype(), device);
  CopyBytes(copy.data_ptr(), device, from.data(), source.device(),
            TensorBytes(source.shape(), source.dtype()));
  return copy;
}

void ZeroBytes(void* data, DLDevice device, int64_t bytes) {
  if (IsGpu(device)) return cuda::Scope(device).Queue(&Api::zero, data, bytes);
  std::memset(data, 0, bytes);
}

void WaitFor(DLDevice device) {
  if (!IsGpu(device)) return;
  const cuda::Scope gpu(device);
  gpu.RefuseCapture("a wait for the GPU");
  gpu.Queue(&Api::wait);
}

ffi::Tensor ZerosTensorOn(ffi::ShapeView shape, DLDataType dtype, DLDevice device) {
  if (!IsGpu(device)) return ZerosTensor(shape, dtype);
  ffi::Tensor tensor = EmptyTensorOn(shape, dtype, device);
  ZeroBytes(tensor.data_ptr(), device, TensorBytes(shape, dtype));
  WaitFor(device);  // its first user may be on another stream
  return tensor;
}

void CopyBytes(void* target, DLDevice target_device, const void* source, DLDevice source_device,
               int64_t bytes) {
  const bool to_gpu = IsGpu(target_device);
  const bool from_gpu = IsGpu(source_device);
  if (bytes == 0) return;
  if (!to_gpu && !from_gpu) {
    std::memmove(target, source, bytes);
    return;
  }
  const bool within_one = to_gpu && from_gpu && target_device.device_id == source_device.device_id;
  if (to_gpu && from_gpu && !within_one) WaitFor(target_device);
  const cuda::Scope gpu(from_gpu ? source_device : target_device);
  if (!within_one) gpu.RefuseCapture("a copy to another device");
  gpu.Queue(&Api::copy, target, source, bytes);
  if (!within_one) gpu.Queue(&Api::wait);
}

TVM_FFI_STATIC_INIT_BLOCK() {
  GlobalDef().def("kvffi._copy_to", CopyTo).def("kvffi._mark_ready", MarkReady);
}

}  // namespace kvffi
