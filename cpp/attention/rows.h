// Views of [token, head, channel] arrays.
#pragma once

#include "kernels/records.h"

namespace kvffi {

// Channels are contiguous; strides are in bytes.
struct HeadRows {
  std::byte* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  Dtype type = Dtype::kFloat32;

  static HeadRows Dense(void* data, int64_t heads, int64_t dim, Dtype type) {
    const int64_t row = dim * ElementBytes(type);
    return {static_cast<std::byte*>(data), heads * row, row, type};
  }

  // From the last three axes of a checked tensor argument.
  template <typename Tensor>
  static HeadRows Of(const Tensor& tensor) {
    return {tensor.data(), tensor.byte_stride(-3), tensor.byte_stride(-2), tensor.FloatType()};
  }

  // From one layer of a [layer, token, head, channel] argument.
  template <typename Tensor>
  static HeadRows OfLayer(const Tensor& tensor, int64_t layer) {
    HeadRows rows = Of(tensor);
    rows.data += layer * tensor.byte_stride(0);
    return rows;
  }

  std::byte* at(int64_t token, int64_t head) const {
    return data + token * token_stride + head * head_stride;
  }
  TokenRows tokens(int64_t token, int64_t head) const {
    return {at(token, head), token_stride, type};
  }
  HeadRows from(int64_t token, int64_t head = 0) const {
    return {at(token, head), token_stride, head_stride, type};
  }
};

// A rotary embedding for each token of a batch: shape.dim cosines, then as many sines.
struct TokenRope {
  RopeShape shape = {};
  const float* table = nullptr;  // null for none

  TokenRope from(int64_t token) const {
    return {shape, table == nullptr ? nullptr : table + token * 2 * shape.dim};
  }

  void Apply(const Kernels& kernels, int64_t token, float* x) const {
    if (table == nullptr) return;
    const float* cos = from(token).table;
    kernels.rotate(shape, cos, cos + shape.dim, x);
  }
};

}  // namespace kvffi
