// What is fixed when a cache is made.
#pragma once

#include <dlpack/dlpack.h>

#include <optional>
#include <vector>

#include "backend/rope.h"
#include "format/layer_shape.h"
#include "paging/step_plan.h"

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

// Layers of one shape, which share a pool. A page holds all of them.
struct LayerGroup {
  LayerShape shape;
  int64_t num_layers;
  int64_t num_pages;
};

struct LayerPlace {
  int32_t group;
  int32_t index;  // among the group's layers
};

// The inherited shape is the cache's own, which every group has so far.
struct CacheConfig : LayerShape {
  int64_t num_layers = 0;
  int64_t num_pages = 0;
  int64_t page_size = 16;
  int64_t first_layer = 0;             // in the whole model, for a pipeline stage
  std::vector<int64_t> layer_windows;  // empty, or for each layer its window or 0
  Rope rope;
  Rope local_rope;  // if it has a mode, it serves the layers that have a window
  std::optional<RetrievalConfig> retrieval;
  DLDevice device = {kDLCPU, 0};
  // A GPU takes the scratch for steps of this size at once. Larger ones make it grow.
  int64_t usual_sequences = 8;
  int64_t usual_step_tokens = 512;
  // For tests: every prefix lookup collides, and the layers are dealt to this many groups.
  bool constant_prefix_hash = false;
  int64_t num_groups = 1;

  // Filled in by FormGroups.
  std::vector<LayerGroup> groups;
  std::vector<LayerPlace> places;  // by layer

  const LayerShape& shape(int64_t layer) const { return groups[places[layer].group].shape; }
  int64_t window(int64_t layer) const { return layer_windows.empty() ? 0 : layer_windows[layer]; }
  bool HasLocalRope(int64_t layer) const {
    return window(layer) > 0 && local_rope.mode != RopeMode::kNone;
  }
  const Rope& RopeOf(int64_t layer) const { return HasLocalRope(layer) ? local_rope : rope; }
  int64_t BytesPerToken() const;  // anchors included

  bool IsSparseLayer(int64_t layer) const {
    return retrieval && first_layer + layer >= retrieval->dense_layers && window(layer) == 0;
  }
  // Whether attention over all that the layer holds reads only chosen pages of this sequence.
  bool ReadsSparsely(int64_t layer, const SequencePlan& seq) const {
    return retrieval && IsSparseLayer(layer) && seq.num_tokens == 1 && !seq.tree &&
           !seq.has_window && seq.length() > retrieval->budget;
  }

  // Raises ValueError for a setting that is out of range or contradicts another.
  void Check() const;
  void FormGroups();
  PagingConfig ForPaging() const;
};

inline constexpr int64_t kMaxHeadDim = 512;  // but for MLA

// Pages for `max_tokens`, with both numbers checked.
int64_t PagesFor(int64_t max_tokens, int64_t page_size);

}  // namespace kvffi
