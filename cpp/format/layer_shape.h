// The sizes and types of one attention layer, and the bytes that follow from them.
#pragma once

#include <algorithm>
#include <span>

#include "format/rotated.h"

namespace kvffi {

struct LayerShape {
  int64_t num_qo_heads = 0;
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;
  int64_t latent_dim = 0;  // MLA: if positive, a value is this many leading channels of its key
  Dtype dtype = Dtype::kFloat16;  // of arguments and results
  TileFormat storage = {Dtype::kFloat16, Dtype::kFloat16};
  int64_t v_head_dim = 0;  // if positive, stored values have this size, which is not head_dim

  bool operator==(const LayerShape&) const = default;
  bool latent() const { return latent_dim > 0; }
  bool quantized() const { return storage.quantized(); }
  int64_t record_tokens() const { return storage.record_tokens(); }
  int64_t v_dim() const { return latent() ? latent_dim : v_head_dim > 0 ? v_head_dim : head_dim; }
  int64_t dim(Side side) const { return side == Side::kKey ? head_dim : v_dim(); }
  int64_t gqa_ratio() const { return num_qo_heads / num_kv_heads; }

  // An MLA layer stores no values.
  std::span<const Side> stored_sides() const {
    static constexpr Side kSides[] = {Side::kKey, Side::kValue};
    return {kSides, latent() ? 1U : 2U};
  }
  int64_t RecordSize(Side side, Dtype type) const {
    if (side == Side::kValue && latent()) return 0;
    return IsRotated(type) ? rotated::RecordBytes(Describe(type).bits, dim(side))
                           : RecordBytes(type, side, RoundUp(dim(side), 16));
  }
  // Of a head's key record and value record together.
  int64_t PairSize(TileFormat format) const {
    return RecordSize(Side::kKey, format.k) + RecordSize(Side::kValue, format.v);
  }
};

}  // namespace kvffi
