// What is fixed when a cache is made.
#pragma once

#include <optional>
#include <vector>

#include "kernels/tile.h"

namespace kvffi {

enum class Anchor : uint8_t { kMean, kMax, kQuest, kStride, kImportant };
enum class Selection : uint8_t { kLayer, kKvHead, kQueryHead };

struct RetrievalConfig {
  int64_t budget = 2048;  // tokens, as are the next two
  int64_t first = 16;
  int64_t latest = 128;
  int64_t dense_layers = 2;
  Anchor anchor = Anchor::kMean;
  int64_t anchor_tokens = 4;  // for kStride and kImportant
  bool accumulate = true;     // for kImportant: whether attention adds to the importance
  Selection selection = Selection::kKvHead;
  int64_t token_step = 1;
  int64_t layer_step = 1;
  bool measure = false;

  void Check(int64_t page_size) const;
  int64_t FirstPages(int64_t page_size) const { return CeilDiv(first, page_size); }
  // The last page may hold a single token.
  int64_t LatestPages(int64_t page_size) const { return CeilDiv(latest - 1, page_size) + 1; }

  // A mean spreads one key's logit over its page, so the votes of such anchors are sharpened.
  float sharpness() const { return anchor == Anchor::kMean ? 4 : 1; }
};

struct CacheConfig {
  int64_t num_layers = 0;
  int64_t num_qo_heads = 0;
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;
  int64_t latent_dim = 0;  // MLA: if positive, a value is this many leading channels of its key
  int64_t num_pages = 0;
  int64_t hidden_pages = 0;  // of those: kept out of the counts that TVM's protocol reports
  int64_t page_size = 16;
  Dtype dtype = Dtype::kFloat16;
  TileFormat storage = {Dtype::kFloat16, Dtype::kFloat16};
  int64_t first_layer = 0;             // in the whole model, for a pipeline stage
  std::vector<int64_t> layer_windows;  // empty, or for each layer its window or 0
  std::optional<RetrievalConfig> retrieval;
  bool constant_prefix_hash = false;  // for tests: every prefix lookup collides

  bool latent() const { return latent_dim > 0; }
  bool quantized() const { return IsQuantized(storage.k) || IsQuantized(storage.v); }
  int64_t v_dim() const { return latent() ? latent_dim : head_dim; }
  int64_t group() const { return num_qo_heads / num_kv_heads; }
  int64_t window(int64_t layer) const { return layer_windows.empty() ? 0 : layer_windows[layer]; }

  // One record of a tile. An MLA cache stores no values.
  int64_t RecordSize(Side side, Dtype type) const {
    return side == Side::kValue && latent() ? 0 : RecordBytes(type, side, RoundUp(head_dim, 16));
  }
  int64_t PairSize(TileFormat format) const {
    return RecordSize(Side::kKey, format.k) + RecordSize(Side::kValue, format.v);
  }
  int64_t BytesPerToken() const;  // anchors included

  bool IsSparseLayer(int64_t layer) const {
    return retrieval && first_layer + layer >= retrieval->dense_layers && window(layer) == 0;
  }
  int64_t AnchorWidth() const {
    return RoundUp(head_dim, 16) * (retrieval && retrieval->anchor == Anchor::kQuest ? 2 : 1);
  }

  // Raises ValueError for a setting that is out of range or contradicts another.
  void Check() const;
};

// Token counts and positions fit in 32 bits, as TVM's do.
inline constexpr int64_t kMaxTokens = INT32_MAX - 1024;

inline constexpr int64_t kMaxHeadDim = 512;  // but for MLA

// Pages for `max_tokens`, with both numbers checked.
int64_t PagesFor(int64_t max_tokens, int64_t page_size);

}  // namespace kvffi
