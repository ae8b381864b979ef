// Checked tensor arguments, and tensors that kvffi allocates.
#pragma once

#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tensor.h>

#include <cstddef>
#include <initializer_list>
#include <span>
#include <string>

#include "support/error.h"
#include "support/numbers.h"

namespace kvffi {

namespace ffi = tvm::ffi;

inline constexpr DLDevice kCpu = {kDLCPU, 0};
inline constexpr DLDataType kUInt8 = {kDLUInt, 8, 1};
inline constexpr DLDataType kInt32 = {kDLInt, 32, 1};
inline constexpr DLDataType kInt64 = {kDLInt, 64, 1};
inline constexpr DLDataType kFloat32 = {kDLFloat, 32, 1};

inline constexpr int64_t kDataAlignment = 64;  // in bytes, as TVM wants it
// In an expected shape: a size that the caller is free to choose.
inline constexpr int64_t kAnySize = -1;

// Whether the device is the CPU's memory, pinned or not.
inline bool IsHost(DLDevice device) {
  const DLDeviceType type = device.device_type;
  return type == kDLCPU || type == kDLCUDAHost || type == kDLROCMHost;
}

DLDataType ToDLDataType(Dtype type);
std::string DeviceName(DLDevice device);
std::string ShapeText(ffi::ShapeView shape);
bool ShapeFits(ffi::ShapeView expected, ffi::ShapeView shape);  // `expected` may have kAnySize

// A tensor argument under its name. Each check raises an error that names it, or returns *this:
//
//   const auto q = TensorArg("q", view).OnCpu().Shape({n, heads, kAnySize}).Contiguous();
class TensorArg {
 public:
  // Refuses a tensor that has elements but no address.
  TensorArg(const char* name, ffi::TensorView view);
  // Also refuses None, which the FFI passes as a null tensor.
  TensorArg(const char* name, const ffi::Tensor& tensor);

  const TensorArg& OnCpu() const { return On(kCpu); }
  const TensorArg& On(DLDevice device) const;
  const TensorArg& Shape(std::initializer_list<int64_t> expected) const {
    return ShapeIs({expected.begin(), expected.size()});
  }
  const TensorArg& ShapeIs(ffi::ShapeView expected) const;
  // Type, FloatType and IndexType also check that the data is aligned for its elements.
  const TensorArg& Type(DLDataType expected) const;
  const TensorArg& Type(Dtype expected) const { return Type(ToDLDataType(expected)); }
  const TensorArg& IndexType() const;  // int32 or int64
  const TensorArg& Contiguous() const;
  // The last axis is contiguous; the others may have any stride.
  const TensorArg& ContiguousRows() const;
  // For outputs: no two elements share memory, as they do in a broadcast view.
  const TensorArg& Writable() const;
  const TensorArg& Apart(const TensorArg& other) const;

  // As Apart, but the very same elements will do: for a result that replaces its input row by row.
  const TensorArg& ApartOrSame(const TensorArg& other) const;

  Dtype FloatType() const;

  const char* name() const { return name_; }
  const ffi::TensorView& view() const { return view_; }
  bool on_gpu() const { return view_.device().device_type == kDLCUDA; }
  int64_t size(int axis) const { return view_.size(axis); }
  int64_t element_bytes() const { return view_.dtype().bits / 8; }
  int64_t stride(int axis) const;  // in elements
  int64_t byte_stride(int axis) const { return stride(axis) * element_bytes(); }

  // With the byte offset applied.
  template <typename T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(view_.data_ptr()) + view_.byte_offset());
  }

  // The index that lies `offset` elements after the first, in a CPU tensor that passed IndexType.
  int64_t index(int64_t offset) const {
    return view_.dtype().bits == 32 ? data<int32_t>()[offset] : data<int64_t>()[offset];
  }

 private:
  const char* name_;
  ffi::TensorView view_;
};

// An allocator for ffi::Tensor::FromNDAlloc that lends memory which `owner` keeps alive.
template <typename Owner>
struct Borrowed {
  Owner owner;
  void* data;
  uint64_t byte_offset = 0;
  void AllocData(DLTensor* tensor) const {
    tensor->data = data;
    tensor->byte_offset = byte_offset;
  }
  static void FreeData(DLTensor* /*tensor*/) {}
};

// Contiguous CPU tensors, aligned to kDataAlignment. Zeros are committed lazily.
ffi::Tensor EmptyTensor(ffi::ShapeView shape, DLDataType dtype);
ffi::Tensor ZerosTensor(ffi::ShapeView shape, DLDataType dtype);

// A contiguous tensor that starts `offset` bytes into `owner`, and keeps it alive.
ffi::Tensor ViewOf(const ffi::Tensor& owner, int64_t offset, ffi::ShapeView shape,
                   DLDataType dtype);

// An argument that must be a flat uint8 tensor on the CPU.
std::span<const std::byte> ByteArg(const TensorArg& bytes);

// Checks that no size is negative and that the product fits.
int64_t TensorBytes(ffi::ShapeView shape, DLDataType dtype);
inline int64_t DataBytes(const ffi::Tensor& tensor) {
  return static_cast<int64_t>(ffi::GetDataSize(tensor.numel(), tensor.dtype()));
}

}  // namespace kvffi
