// What is fixed when a cache is made.
#pragma once

#include <dlpack/dlpack.h>

#include <optional>
#include <vector>

#include "backend/layer_config.h"
#include "paging/layer_windows.h"
#include "paging/step_plan.h"
#include "support/error.h"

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

  // How many *units* each choose pages of their own: the layer, its KV heads or its query heads.
  int64_t NumUnits(const LayerShape& shape) const {
    if (selection == Selection::kLayer) return 1;
    return selection == Selection::kKvHead ? shape.num_kv_heads : shape.num_qo_heads;
  }
  int64_t AnchorWidth(const LayerShape& shape) const {
    return RoundUp(shape.head_dim, 16) * (anchor == Anchor::kQuest ? 2 : 1);
  }
  // A mean spreads one key's logit over its page, so the votes of such anchors are sharpened.
  float sharpness() const { return anchor == Anchor::kMean ? 4 : 1; }
};

// Layers of one shape that free the same pages, if any. They share a pool, whose pages hold them
// all.
struct LayerGroup {
  LayerShape shape;
  Reach freeing;       // the pages out of this reach are freed
  int64_t num_layers;  // 0 in the group that only counts tokens, if every layer frees
  int64_t num_pages;

  bool frees_pages() const { return freeing.limited(); }
  int64_t BytesPerToken() const {
    return num_layers * shape.num_kv_heads * shape.PairSize(shape.storage) / shape.record_tokens();
  }
  int64_t OpenBufferBytes() const {
    return num_layers * shape.num_kv_heads * shape.PairSize({shape.dtype, shape.dtype});
  }
};

struct LayerPlace {
  int32_t group;
  int32_t index;  // among the group's layers
};

// Set the page counts and `retrieval`, call SetLayers, change the layers that differ, and then call
// Complete.
struct CacheConfig {
  std::vector<LayerConfig> layers;
  bool layers_given = false;  // one by one, so that errors name the layer
  int64_t num_pages = 0;
  int64_t page_size = 16;
  int64_t first_layer = 0;  // in the whole model, for a pipeline stage
  // If it has a mode, it serves the layers that have a window. Files and keys do not name it.
  Rope local_rope;
  int64_t window_pages = kNoLimit;  // in the pool of each window group, if fewer than num_pages
  // If every layer frees its pages, num_pages does not bound the sequences' lengths, but this does.
  int64_t context_pages = 0;
  std::optional<RetrievalConfig> retrieval;
  DLDevice device = {kDLCPU, 0};
  // A GPU takes the scratch for steps of this size at once. Larger ones make it grow.
  int64_t usual_sequences = 8;
  int64_t usual_step_tokens = 512;
  // For tests: every prefix lookup collides, and like layers are spread over this many groups.
  bool constant_prefix_hash = false;
  int64_t test_partitions = 1;

  // Filled in by SetLayers.
  int64_t num_layers = 0;
  Dtype dtype = Dtype::kFloat16;  // of every layer's arguments and results

  // Filled in by Complete.
  std::vector<LayerGroup> groups;
  std::vector<LayerPlace> places;  // by layer
  std::vector<Rope> ropes;         // without repeats
  std::vector<int32_t> rope_of;    // by layer
  int64_t most_qo_heads = 0;       // of any layer
  int64_t largest_window = 0;      // of any layer
  int64_t alignment = 1;           // of the ranges that are saved or sent
  int64_t record_tokens = 0;       // the most of any layer

  int64_t CheckLayer(int64_t layer) const { return CheckRange("layer", layer, 0, num_layers - 1); }
  const LayerShape& shape(int64_t layer) const { return layers[layer].shape; }
  const Rope& RopeOf(int64_t layer) const { return ropes[rope_of[layer]]; }
  bool HasRope(RopeMode mode) const;  // in any layer
  bool HasOneShape() const;
  bool latent() const { return shape(0).latent(); }  // all layers are MLA layers, or none is
  // If not, a tile can have several sequences' tokens. Kernels load whole tiles, so no thread may
  // then work on a sequence without the cache's lock.
  bool HasWholeTilePages() const { return IsWholeTiles(page_size); }
  bool FreesPages() const { return groups.back().frees_pages(); }
  int64_t BytesPerToken() const;                // anchors included
  int64_t UnquantizedBytesPerSequence() const;  // at most, between steps, without spares
  int64_t ImportancePerToken() const { return num_layers * most_qo_heads; }

  bool IsSparseLayer(int64_t layer) const {
    return retrieval && first_layer + layer >= retrieval->dense_layers &&
           !layers[layer].reach.limited();
  }
  // Whether attention over all that the layer holds reads only chosen pages of this sequence.
  bool ReadsSparsely(int64_t layer, const SequencePlan& seq) const {
    return retrieval && IsSparseLayer(layer) && seq.num_tokens == 1 && !seq.tree &&
           !seq.has_window && seq.length() > retrieval->budget;
  }

  // These two raise ValueError for a setting that is out of range or contradicts another.
  // `windows` is empty, or has each layer's window or 0.
  void SetLayers(int64_t count, const LayerShape& shape, std::span<const int64_t> windows);
  void Complete();
  // `windows` must outlive what these two return.
  Policy PolicyOf(const LayerGroup& group, const LayerWindows& windows) const;
  PagingConfig ForPaging(const LayerWindows& windows) const;
};

inline constexpr int64_t kMaxHeadDim = 512;  // but for MLA
inline constexpr int64_t kMaxHeads = 4096;
inline constexpr int64_t kMaxLayers = 4096;

void CheckHeads(const LayerShape& shape);  // that the query heads share the KV heads evenly

// Raises ValueError unless some layer could store its keys and values as these types.
void CheckStorage(TileFormat storage);

// Pages for `max_tokens`, with both numbers checked.
int64_t PagesFor(int64_t max_tokens, int64_t page_size);

}  // namespace kvffi
