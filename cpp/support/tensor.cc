#include "support/tensor.h"

#include <tvm/ffi/dtype.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <utility>

#include "support/memory.h"
#include "support/registry.h"

namespace kvffi {
namespace {

std::string TypeText(DLDataType type) { return ffi::DLDataTypeToString(type); }

ffi::TensorView ViewUnlessNone(const char* name, const ffi::Tensor& tensor) {
  if (!tensor.defined()) Fail(Error::kType, name, " must be a tensor, but is None");
  return tensor;
}

// The addresses from a tensor's lowest byte to just past its highest.
std::pair<intptr_t, intptr_t> Extent(const TensorArg& tensor) {
  auto low = reinterpret_cast<intptr_t>(tensor.data());
  intptr_t high = low + tensor.element_bytes();
  for (int axis = 0; axis < tensor.view().ndim(); ++axis) {
    const int64_t reach = (tensor.size(axis) - 1) * tensor.byte_stride(axis);
    (reach < 0 ? low : high) += reach;
  }
  return {low, high};
}

struct HeapAllocator {
  int64_t bytes;

  void AllocData(DLTensor* tensor) const {
    tensor->data =
        std::aligned_alloc(kDataAlignment, (bytes / kDataAlignment + 1) * uint64_t{kDataAlignment});
    if (tensor->data == nullptr) {
      Fail(Error::kMemory, "cannot allocate a tensor of ", bytes, " bytes; ask for less");
    }
  }
  static void FreeData(DLTensor* tensor) { std::free(tensor->data); }
};

// NumPy cannot export bfloat16, so Python passes uint16 and relabels it here.
ffi::Tensor Reinterpret(ffi::Tensor tensor, DLDataType dtype) {
  const TensorArg arg = TensorArg("tensor", tensor).OnCpu();
  if (dtype.bits != tensor.dtype().bits || dtype.lanes != tensor.dtype().lanes) {
    Fail(Error::kType, "cannot view ", TypeText(tensor.dtype()), " as ", TypeText(dtype));
  }
  return ffi::Tensor::FromNDAllocStrided(Borrowed<ffi::Tensor>{tensor, arg.data()}, tensor.shape(),
                                         tensor.strides(), dtype, kCpu);
}

}  // namespace

DLDataType ToDLDataType(Dtype type) {
  if (type == Dtype::kBFloat16) return {kDLBfloat, 16, 1};
  return {kDLFloat, static_cast<uint8_t>(ElementBytes(type) * 8), 1};
}

std::string DeviceName(DLDevice device) {
  if (IsHost(device)) return "cpu";
  if (device.device_type == kDLCUDA) return Concat("cuda:", device.device_id);
  return Concat("device type ", static_cast<int>(device.device_type));
}

std::string ShapeText(ffi::ShapeView shape) {
  std::string text;
  for (const int64_t size : shape) {
    text += Concat(text.empty() ? "" : ", ", size == kAnySize ? "any" : std::to_string(size));
  }
  return "[" + text + "]";
}

bool ShapeFits(ffi::ShapeView expected, ffi::ShapeView shape) {
  const auto fits = [](int64_t want, int64_t size) { return want == kAnySize || want == size; };
  return std::equal(expected.begin(), expected.end(), shape.begin(), shape.end(), fits);
}

TensorArg::TensorArg(const char* name, ffi::TensorView view) : name_(name), view_(view) {
  if (view.data_ptr() == nullptr && view.numel() > 0) {
    Fail(Error::kValue, name, " has no memory behind it; pass a tensor that holds its data");
  }
}

TensorArg::TensorArg(const char* name, const ffi::Tensor& tensor)
    : TensorArg(name, ViewUnlessNone(name, tensor)) {}

const TensorArg& TensorArg::On(DLDevice device) const {
  const DLDevice own = view_.device();

  const bool same = own.device_type == device.device_type && own.device_id == device.device_id;
  if (IsHost(device) ? !IsHost(own) : !same) {
    Fail(Error::kValue, name_, " must be on ", DeviceName(device), ", but is on ", DeviceName(own));
  }
  return *this;
}

const TensorArg& TensorArg::ShapeIs(ffi::ShapeView expected) const {
  if (!ShapeFits(expected, view_.shape())) {
    Fail(Error::kValue, name_, " must have shape ", ShapeText(expected), ", but has ",
         ShapeText(view_.shape()));
  }
  return *this;
}

const TensorArg& TensorArg::Type(DLDataType expected) const {
  if (view_.dtype() != expected) {
    Fail(Error::kType, name_, " must be ", TypeText(expected), ", but is ",
         TypeText(view_.dtype()));
  }
  if (element_bytes() > 1 && reinterpret_cast<uintptr_t>(data()) % element_bytes() != 0) {
    Fail(Error::kValue, name_, " is not aligned to its ", element_bytes(),
         "-byte elements; pass a copy");
  }
  return *this;
}

const TensorArg& TensorArg::IndexType() const {
  if (view_.dtype() == kInt32 || view_.dtype() == kInt64) return Type(view_.dtype());
  Fail(Error::kType, name_, " must be int32 or int64, but is ", TypeText(view_.dtype()));
}

Dtype TensorArg::FloatType() const {
  for (const Dtype type : {Dtype::kFloat16, Dtype::kBFloat16, Dtype::kFloat32}) {
    if (view_.dtype() != ToDLDataType(type)) continue;
    Type(type);
    return type;
  }
  Fail(Error::kType, name_, " must be float16, bfloat16 or float32, but is ",
       TypeText(view_.dtype()));
}

const TensorArg& TensorArg::Contiguous() const {
  if (view_.numel() > 0 && !view_.IsContiguous()) {
    Fail(Error::kValue, name_, " must be contiguous, but is a strided view; pass a copy");
  }
  return *this;
}

const TensorArg& TensorArg::ContiguousRows() const {
  if (view_.ndim() > 0 && view_.numel() > 0 && size(-1) > 1 && stride(-1) != 1) {
    Fail(Error::kValue, name_, " must be contiguous in its last axis, but has stride ", stride(-1),
         "; pass a copy");
  }
  return *this;
}

const TensorArg& TensorArg::Writable() const {
  if (view_.numel() == 0 || view_.IsContiguous()) return *this;
  for (int axis = 0; axis < view_.ndim(); ++axis) {
    // Each axis must step over all that the axes of smaller stride reach.
    const int64_t step = std::abs(stride(axis));
    int64_t reach = 0;
    for (int other = 0; other < view_.ndim(); ++other) {
      const int64_t other_step = std::abs(stride(other));
      if (other != axis && other_step <= step) reach += (size(other) - 1) * other_step;
    }
    if (size(axis) > 1 && step <= reach) {
      Fail(Error::kValue, name_, " is written to, so its elements must not overlap");
    }
  }
  return *this;
}

const TensorArg& TensorArg::Apart(const TensorArg& other) const {
  if (view_.numel() == 0 || other.view_.numel() == 0) return *this;
  const auto [low, high] = Extent(*this);
  const auto [other_low, other_high] = Extent(other);
  if (low < other_high && other_low < high) {
    Fail(Error::kValue, name_, " must not share memory with ", other.name_);
  }
  return *this;
}

const TensorArg& TensorArg::ApartOrSame(const TensorArg& other) const {
  bool same = data() == other.data() && view_.ndim() == other.view_.ndim();
  for (int axis = 0; same && axis < view_.ndim(); ++axis)
    same = size(axis) <= 1 || stride(axis) == other.stride(axis);
  return same ? *this : Apart(other);
}

// Compiled code may pass a contiguous tensor with no strides at all.
int64_t TensorArg::stride(int axis) const {
  if (!view_.IsContiguous()) return view_.stride(axis);
  int64_t stride = 1;
  for (int later = axis < 0 ? axis + view_.ndim() + 1 : axis + 1; later < view_.ndim(); ++later)
    stride *= size(later);
  return stride;
}

ffi::Tensor ViewOf(const ffi::Tensor& owner, int64_t offset, ffi::ShapeView shape,
                   DLDataType dtype) {
  Borrowed<ffi::Tensor> part = {owner, owner.data_ptr(), owner.byte_offset() + offset};
  // Many consumers ignore byte_offset, so it is used only where `data` is no address.
  if (IsHost(owner.device()) || owner.device().device_type == kDLCUDA) {
    part.data = static_cast<std::byte*>(part.data) + std::exchange(part.byte_offset, 0);
  }
  return ffi::Tensor::FromNDAlloc(part, shape, dtype, owner.device());
}

std::span<const std::byte> ByteArg(const TensorArg& bytes) {
  bytes.OnCpu().Type(kUInt8).Shape({kAnySize}).Contiguous();
  return {bytes.data(), static_cast<size_t>(bytes.size(0))};
}

int64_t TensorBytes(ffi::ShapeView shape, DLDataType dtype) {
  int64_t bytes = CeilDiv(int64_t{dtype.bits} * dtype.lanes, 8);
  for (const int64_t size : shape) {
    bytes = CheckedProduct({bytes, CheckRange("a tensor's size", size, 0, INT64_MAX)});
  }
  return bytes;
}

ffi::Tensor EmptyTensor(ffi::ShapeView shape, DLDataType dtype) {
  return ffi::Tensor::FromNDAlloc(HeapAllocator{TensorBytes(shape, dtype)}, shape, dtype, kCpu);
}

ffi::Tensor ZerosTensor(ffi::ShapeView shape, DLDataType dtype) {
  constexpr int64_t kWorthMapping = int64_t{64} << 10;
  const int64_t bytes = TensorBytes(shape, dtype);
  if (bytes < kWorthMapping) {
    ffi::Tensor tensor = EmptyTensor(shape, dtype);
    std::memset(tensor.data_ptr(), 0, bytes);
    return tensor;
  }
  const auto buffer = std::make_shared<LazyBuffer>(bytes);
  return ffi::Tensor::FromNDAlloc(Borrowed<std::shared_ptr<LazyBuffer>>{buffer, buffer->data()},
                                  shape, dtype, kCpu);
}

TVM_FFI_STATIC_INIT_BLOCK() { GlobalDef().def("kvffi._reinterpret", Reinterpret); }

}  // namespace kvffi
