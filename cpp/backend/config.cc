#include "backend/config.h"

#include "format/type_names.h"
#include "paging/policies/window.h"
#include "support/error.h"

namespace kvffi {
namespace {

constexpr int64_t kMaxPageSize = int64_t{1} << 20;
constexpr int64_t kDefaultContextTokens = int64_t{1} << 22;

// Positions are counted in one way for the whole step.
void CheckRopes(const CacheConfig& config) {
  const RopeMode first = config.HasRope(RopeMode::kNormal) ? RopeMode::kNormal : RopeMode::kInline;
  for (int64_t layer = 0; layer < config.num_layers; ++layer) {
    const RopeMode mode = config.RopeOf(layer).mode;
    if (mode == RopeMode::kNone) continue;
    if (config.latent()) {
      Fail(Error::kValue, "an MLA cache takes no rope; rotate the positional channels beforehand");
    }
    if (mode != first) {
      Fail(Error::kValue, "in layer ", layer, ", rope is inline, but another layer's is not");
    }
    if (mode == RopeMode::kInline && config.retrieval) {
      Fail(Error::kValue, "retrieval summarizes keys as they are stored, so it cannot work with ",
           "inline RoPE, which a compiled model's sliding window brings too");
    }
  }
}

void CheckRotated(const LayerShape& shape) {
  const char* name = DtypeName(shape.storage.k);
  if (shape.latent()) {
    Fail(Error::kValue, "an MLA cache cannot be stored as ", name, "; use q8 or q4 for kv_dtype");
  }
  for (const Side side : shape.stored_sides()) {
    if (shape.dim(side) % 16 == 0 && shape.dim(side) <= rotated::kMostChannels) continue;
    Fail(Error::kValue, "kv_dtype ", DtypeName(shape.storage.of(side)), " needs a ",
         side == Side::kKey ? "head_dim" : "v_head_dim", " that is a multiple of 16, up to ",
         rotated::kMostChannels, ", but it is ", shape.dim(side), "; use q8 or q4");
  }
}

void ListRopes(CacheConfig& config) {
  for (const LayerConfig& layer : config.layers) {
    const bool is_local = layer.reach.limited() && config.local_rope.mode != RopeMode::kNone;
    const Rope& rope = is_local ? config.local_rope : layer.rope;
    const auto known = std::ranges::find(config.ropes, rope.rotation, &Rope::rotation);
    config.rope_of.push_back(static_cast<int32_t>(known - config.ropes.begin()));
    if (known == config.ropes.end()) config.ropes.push_back(rope);
  }
}

// Groups that free nothing come first.
void FormGroups(CacheConfig& config) {
  CheckRange("_num_groups", config.test_partitions, 1, config.num_layers);
  std::vector<LayerGroup>& groups = config.groups;
  std::vector<int64_t> partitions;  // by group
  config.places.resize(config.num_layers);
  for (const bool frees : {false, true}) {
    if (frees && groups.empty()) {
      const int64_t pages =
          config.context_pages > 0
              ? config.context_pages
              : std::max(config.num_pages, kDefaultContextTokens / config.page_size);
      LayerShape shape = config.shape(0);
      shape.storage = {shape.dtype, shape.dtype};
      groups.push_back({shape, {}, 0, pages});
      partitions.push_back(-1);
    }
    for (int64_t i = 0; i < config.num_layers; ++i) {
      const LayerConfig& layer = config.layers[i];
      if (layer.frees != frees) continue;
      const LayerGroup candidate = {
          layer.shape, frees ? layer.reach : Reach(), 0,
          frees ? std::min(config.num_pages, config.window_pages) : config.num_pages};
      size_t at = 0;
      while (at < groups.size() &&
             (groups[at].shape != candidate.shape || groups[at].freeing != candidate.freeing ||
              partitions[at] != i % config.test_partitions))
        ++at;
      if (at == groups.size()) {
        groups.push_back(candidate);
        partitions.push_back(i % config.test_partitions);
      }
      config.places[i] = {static_cast<int32_t>(at), static_cast<int32_t>(groups[at].num_layers++)};
    }
  }
}

}  // namespace

void RetrievalConfig::Check(int64_t page_size) const {
  CheckRange("budget", budget, 1, kMaxTokens);
  CheckRange("first", first, 1, kMaxTokens);
  CheckRange("latest", latest, 1, kMaxTokens);
  CheckRange("dense_layers", dense_layers, 0, kMaxTokens);
  CheckRange("anchor_tokens", anchor_tokens, 1, kMaxPageSize);
  CheckRange("token_step", token_step, 1, kMaxTokens);
  CheckRange("layer_step", layer_step, 1, kMaxTokens);
  const int64_t always = (FirstPages(page_size) + LatestPages(page_size)) * page_size;
  if (budget < always) {
    Fail(Error::kValue, "budget is ", budget, " tokens, but the first and latest pages, ",
         "which are always read, hold ", always, "; raise it, or lower first or latest");
  }
}

int64_t PagesFor(int64_t max_tokens, int64_t page_size) {
  return CeilDiv(CheckRange("max_tokens", max_tokens, 1, kMaxTokens),
                 CheckRange("page_size", page_size, 1, kMaxPageSize));
}

void CheckStorage(TileFormat storage) {
  if (IsRotated(storage.k) == IsRotated(storage.v)) return;
  Fail(Error::kValue, "in kv_dtype, r4, r3 and r2 pair only with each other, but it is (",
       DtypeName(storage.k), ", ", DtypeName(storage.v), ")");
}

void CheckHeads(const LayerShape& shape) {
  if (shape.num_qo_heads % shape.num_kv_heads == 0) return;
  Fail(Error::kValue, "num_qo_heads (", shape.num_qo_heads,
       ") must be a multiple of num_kv_heads (", shape.num_kv_heads, ")");
}

bool CacheConfig::HasRope(RopeMode mode) const {
  return std::ranges::find(ropes, mode, &Rope::mode) != ropes.end();
}

bool CacheConfig::HasOneShape() const {
  return std::ranges::all_of(layers,
                             [&](const LayerConfig& layer) { return layer.shape == shape(0); });
}

int64_t CacheConfig::BytesPerToken() const {
  int64_t anchors = 0;  // entries for each page
  for (int64_t layer = 0; retrieval && layer < num_layers; ++layer) {
    anchors +=
        IsSparseLayer(layer) ? shape(layer).num_kv_heads * retrieval->AnchorWidth(shape(layer)) : 0;
  }
  int64_t bytes = CeilDiv(anchors * ElementBytes(dtype), page_size);
  for (const LayerGroup& group : groups) bytes += group.BytesPerToken();
  return bytes;
}

int64_t CacheConfig::UnquantizedBytesPerSequence() const {
  int64_t bytes = 0;
  for (const auto& group : groups) {
    // With rotated records: the first tile, the tail, and the tiles that follow it.
    const int64_t tiles = 1 + (rotated::kTokens + rotated::kTailTokens) / kTileTokens;
    if (group.shape.quantized())
      bytes += group.OpenBufferBytes() * (group.shape.storage.rotated() ? tiles : 1);
  }
  return bytes;
}

void CacheConfig::Complete() {
  for (const LayerConfig& layer : layers) {
    if (layer.shape.storage.rotated()) CheckRotated(layer.shape);
    most_qo_heads = std::max(most_qo_heads, layer.shape.num_qo_heads);
    largest_window = std::max<int64_t>(largest_window, layer.reach.window);
    record_tokens = std::max(record_tokens, layer.shape.record_tokens());
    if (layer.shape.quantized()) alignment = record_tokens;
  }
  ListRopes(*this);
  CheckRopes(*this);
  FormGroups(*this);
}

Policy CacheConfig::PolicyOf(const LayerGroup& group, const LayerWindows& windows) const {
  if (!group.frees_pages()) return std::make_shared<FullPolicy>(record_tokens);
  return std::make_shared<WindowPolicy>(group.freeing, record_tokens, &windows);
}

PagingConfig CacheConfig::ForPaging(const LayerWindows& windows) const {
  PagingConfig paging = {page_size, {}, ImportancePerToken(), constant_prefix_hash};
  for (const LayerGroup& group : groups) {
    paging.groups.push_back({group.num_pages, group.shape.quantized(), PolicyOf(group, windows)});
  }
  return paging;
}

void CacheConfig::SetLayers(int64_t count, const LayerShape& shape,
                            std::span<const int64_t> windows) {
  num_layers = CheckRange("num_layers", count, 1, kMaxLayers);
  CheckRange("num_qo_heads", shape.num_qo_heads, 1, kMaxHeads);
  CheckRange("num_kv_heads", shape.num_kv_heads, 1, kMaxHeads);
  CheckRange("head_dim", shape.head_dim, 1, shape.latent() ? kMaxDim : kMaxHeadDim);
  CheckRange("latent_dim", shape.latent_dim, 0, shape.head_dim);
  CheckRange("page_size", page_size, 1, kMaxPageSize);
  CheckRange("the number of pages", num_pages, 1, INT32_MAX);
  CheckHeads(shape);
  CheckStorage(shape.storage);
  if (shape.latent() && shape.storage.k != shape.storage.v) {
    Fail(Error::kValue, "an MLA cache stores keys only, so kv_dtype must be a single type");
  }
  if (const int64_t tokens = shape.quantized() ? shape.record_tokens() : 1;
      page_size % tokens != 0) {
    Fail(Error::kValue, "quantized storage has records of ", tokens, " tokens, so page_size must ",
         "be a multiple of ", tokens, ", but is ", page_size);
  }
  if (!windows.empty() && std::ssize(windows) != count) {
    Fail(Error::kValue, "layer_windows must have an entry for each of the ", count,
         " layers, but has ", windows.size());
  }
  dtype = shape.dtype;
  layers.assign(count, {shape});
  for (size_t i = 0; i < windows.size(); ++i) {
    layers[i].reach.window =
        static_cast<int32_t>(CheckRange("a layer's window", windows[i], 0, kMaxTokens));
  }
  if (retrieval) retrieval->Check(page_size);
}

}  // namespace kvffi
