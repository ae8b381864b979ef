// Views of [token, head, channel] arrays, and how their channels pair up under RoPE.
#pragma once

#include <cstddef>

#include "support/numbers.h"

namespace kvffi {

// Rows of floats: one for each token, `stride` bytes apart.
struct TokenRows {
  std::byte* data;
  int64_t stride;
  Dtype type;
};

// Channels are contiguous; strides are in bytes.
struct HeadRows {
  std::byte* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  Dtype type = Dtype::kFloat32;
  bool on_gpu = false;

  static HeadRows Dense(void* data, int64_t heads, int64_t dim, Dtype type) {
    const int64_t row = dim * ElementBytes(type);
    return {static_cast<std::byte*>(data), heads * row, row, type};
  }

  // From the last three axes of a checked tensor argument.
  template <typename Tensor>
  static HeadRows Of(const Tensor& tensor) {
    return {tensor.data(), tensor.byte_stride(-3), tensor.byte_stride(-2), tensor.FloatType(),
            tensor.on_gpu()};
  }

  // From one layer of a [layer, token, head, channel] argument.
  template <typename Tensor>
  static HeadRows OfLayer(const Tensor& tensor, int64_t layer) {
    HeadRows rows = Of(tensor);
    rows.data += layer * tensor.byte_stride(0);
    return rows;
  }

  KVFFI_INLINE std::byte* at(int64_t token, int64_t head) const {
    return data + token * token_stride + head * head_stride;
  }
  TokenRows tokens(int64_t token, int64_t head) const {
    return {at(token, head), token_stride, type};
  }
  HeadRows from(int64_t token, int64_t head = 0) const {
    return {at(token, head), token_stride, head_stride, type, on_gpu};
  }
};

// Makes (out, lse) the attention over the keys of both results. Log-sums are [token, head].
struct MergeArgs {
  HeadRows out;
  float* lse;
  HeadRows other;
  const float* other_lse;
  int64_t tokens;
  int64_t heads;
  int64_t dim;
};

// Rotary embedding: x[d] becomes cos[d] * x[d] + sin[d] * x[partner of d]. Signs are part of `sin`.
struct RopeShape {
  int64_t dim;       // channels that rotate
  bool interleaved;  // partners are neighbours, and not dim / 2 apart

  // The channels of one of the dim / 2 pairs.
  KVFFI_INLINE int64_t First(int64_t pair) const { return interleaved ? 2 * pair : pair; }
  KVFFI_INLINE int64_t Second(int64_t pair) const {
    return interleaved ? 2 * pair + 1 : pair + dim / 2;
  }
};

}  // namespace kvffi
