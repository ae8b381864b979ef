#include "backend/config.h"

#include "support/error.h"

namespace kvffi {
namespace {

constexpr int64_t kMaxPageSize = int64_t{1} << 20;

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

int64_t CacheConfig::BytesPerToken() const {
  int64_t anchors = 0;  // entries for each page
  for (int64_t layer = 0; retrieval && layer < num_layers; ++layer) {
    anchors += IsSparseLayer(layer) ? num_kv_heads * retrieval->AnchorWidth(*this) : 0;
  }
  return num_layers * num_kv_heads * PairSize(storage) / kTileTokens +
         CeilDiv(anchors * ElementBytes(dtype), page_size);
}

void CacheConfig::FormGroups() {
  groups.assign(CheckRange("_num_groups", num_groups, 1, num_layers), {*this, 0, num_pages});
  places.clear();
  for (int64_t layer = 0; layer < num_layers; ++layer) {
    const auto group = static_cast<int32_t>(layer % num_groups);
    places.push_back({group, static_cast<int32_t>(groups[group].num_layers++)});
  }
}

PagingConfig CacheConfig::ForPaging() const {
  PagingConfig paging = {page_size, {}, num_layers * num_qo_heads, constant_prefix_hash};
  for (const LayerGroup& group : groups) {
    paging.groups.push_back({group.num_pages, group.shape.quantized()});
  }
  return paging;
}

void CacheConfig::Check() const {
  CheckRange("num_layers", num_layers, 1, 4096);
  CheckRange("num_qo_heads", num_qo_heads, 1, 4096);
  CheckRange("num_kv_heads", num_kv_heads, 1, 4096);
  CheckRange("head_dim", head_dim, 1, latent() ? kMaxDim : kMaxHeadDim);
  CheckRange("latent_dim", latent_dim, 0, head_dim);
  CheckRange("page_size", page_size, 1, kMaxPageSize);
  CheckRange("the number of pages", num_pages, 1, INT32_MAX);
  if (num_qo_heads % num_kv_heads != 0) {
    Fail(Error::kValue, "num_qo_heads (", num_qo_heads, ") must be a multiple of num_kv_heads (",
         num_kv_heads, ")");
  }
  if (latent() && storage.k != storage.v) {
    Fail(Error::kValue, "an MLA cache stores keys only, so kv_dtype must be a single type");
  }
  if (quantized() && page_size % kTileTokens != 0) {
    Fail(Error::kValue, "quantized storage groups 16 tokens, so page_size must be a multiple of ",
         "16, but is ", page_size);
  }
  if (!layer_windows.empty() && std::ssize(layer_windows) != num_layers) {
    Fail(Error::kValue, "layer_windows must have an entry for each of the ", num_layers,
         " layers, but has ", layer_windows.size());
  }
  for (const int64_t size : layer_windows) CheckRange("a layer's window", size, 0, kMaxTokens);
  if (!retrieval) return;
  retrieval->Check(page_size);
  if (rope.mode == RopeMode::kInline) {
    Fail(Error::kValue, "retrieval summarizes keys as they are stored, so it cannot work with ",
         "inline RoPE, which a compiled model's sliding window brings too");
  }
}

}  // namespace kvffi
