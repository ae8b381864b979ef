#include "cache/anchors.h"

#include <array>
#include <cmath>
#include <numeric>

#include "cache/token_io.h"
#include "kernels/dispatch.h"
#include "support/error.h"
#include "support/threads.h"

namespace kvffi {

Anchors::Anchors(const Pages& pages, const RetrievalConfig& settings)
    : pages_(pages),
      config_(pages.config()),
      settings_(settings),
      padded_dim_(RoundUp(config_.head_dim, 16)),
      width_(config_.AnchorWidth()),
      anchor_bytes_(width_ * ElementBytes(config_.dtype)),
      anchors_(CheckedProduct(
          {config_.num_layers, config_.num_pages, config_.num_kv_heads, anchor_bytes_})),
      tags_(CheckedProduct({config_.num_layers, config_.num_pages, sizeof(uint64_t)})) {}

std::byte* Anchors::Find(PageId page, int64_t layer) const {
  return anchors_.data() +
         (layer * config_.num_pages + page) * config_.num_kv_heads * anchor_bytes_;
}

void Anchors::Forget(PageId page) const {
  for (int64_t layer = 0; layer < config_.num_layers; ++layer) {
    tags_.as<uint64_t>()[layer * config_.num_pages + page] = 0;
  }
}

// Appends the tokens, counted within the page, that a head's anchor is made from.
void Anchors::PickTokens(const Sequence& seq, int64_t layer, int64_t place, int64_t head,
                         std::vector<int64_t>& tokens) const {
  const int64_t size = config_.page_size;
  const bool some = settings_.anchor == Anchor::kStride || settings_.anchor == Anchor::kImportant;
  const int64_t count = some ? std::min(settings_.anchor_tokens, size) : size;
  if (settings_.anchor != Anchor::kImportant) {
    for (int64_t i = 0; i < count; ++i) tokens.push_back(i * (size / count));
    return;
  }
  thread_local std::vector<std::pair<float, int64_t>> ranked;
  ranked.clear();
  for (int64_t token = 0; token < size; ++token) {
    const int64_t at =
        ((place * size + token) * config_.num_layers + layer) * config_.num_qo_heads +
        head * config_.group();
    const auto first = seq.importance.begin() + std::min(at, std::ssize(seq.importance));
    const float sum =
        first == seq.importance.end() ? 0 : std::reduce(first, first + config_.group());
    ranked.emplace_back(std::isnan(sum) ? 0 : sum, token);
  }
  std::ranges::partial_sort(ranked, ranked.begin() + count,
                            std::greater());  // ties go to the later
  for (int64_t i = 0; i < count; ++i) tokens.push_back(ranked[i].second);
  std::sort(tokens.end() - count, tokens.end());
}

// `keys` is one head of [token, KV head, channel].
void Anchors::Summarize(const float* keys, std::span<const int64_t> tokens,
                        std::byte* anchor) const {
  const bool extremes = settings_.anchor == Anchor::kMax || settings_.anchor == Anchor::kQuest;
  const int64_t dim = config_.head_dim;
  const int64_t stride = config_.num_kv_heads * dim;
  const float share = 1 / static_cast<float>(tokens.size());
  std::array<float, 2 * kMaxDim> summary;
  std::fill_n(summary.begin(), 2 * padded_dim_, 0);
  float* high = summary.data();
  float* low = high + padded_dim_;
  for (int64_t d = 0; extremes && d < dim; ++d) high[d] = low[d] = keys[d];
  for (const int64_t token : tokens) {
    const float* key = keys + token * stride;
    for (int64_t d = 0; !extremes && d < dim; ++d) high[d] += key[d] * share;
    for (int64_t d = 0; extremes && d < dim; ++d) {
      high[d] = std::max(high[d], key[d]);
      low[d] = std::min(low[d], key[d]);
    }
  }
  ActiveKernels().narrow(summary.data(), width_, config_.dtype, anchor);
}

void Anchors::Refresh(const Sequence& seq, int64_t layer, int64_t place) const {
  const PageId page = seq.pages[place];
  uint64_t& tag = tags_.as<uint64_t>()[layer * config_.num_pages + page];
  if (tag != 0 && settings_.anchor != Anchor::kImportant) return;
  thread_local std::vector<int64_t> tokens;
  tokens.clear();
  const int64_t heads = config_.num_kv_heads;
  for (int64_t head = 0; head < heads; ++head) PickTokens(seq, layer, place, head, tokens);
  const std::string_view picked(reinterpret_cast<const char*>(tokens.data()),
                                tokens.size() * sizeof(int64_t));
  const uint64_t wanted = std::hash<std::string_view>()(picked) | 1;
  if (tag == wanted) return;

  thread_local Scratch scratch;
  const int64_t size = config_.page_size;
  auto* keys = scratch.Get<float>(size * heads * config_.head_dim);
  ReadTokens(pages_, {seq, layer, place * size, (place + 1) * size}, Side::kKey,
             HeadRows::Dense(keys, heads, config_.head_dim, Dtype::kFloat32));
  const int64_t count = std::ssize(tokens) / heads;
  for (int64_t head = 0; head < heads; ++head) {
    Summarize(keys + head * config_.head_dim, std::span(tokens).subspan(head * count, count),
              Find(page, layer) + head * anchor_bytes_);
  }
  tag = wanted;
}

void Anchors::Score(const Sequence& seq, int64_t layer, int64_t count, const AttentionJob& job,
                    float* scores, int64_t stride) const {
  const Kernels& kernels = ActiveKernels();
  thread_local Scratch scratch;
  auto* q = scratch.Get<float>(config_.num_qo_heads * width_);
  for (int64_t head = 0; head < config_.num_qo_heads; ++head) {
    float* row = q + head * width_;
    job.LoadQuery(kernels, job.spans[0].first_token, head, row);
    // Quest's bound takes each channel's maximum where the query is positive, else its minimum.
    for (int64_t d = 0; d < width_ - padded_dim_; ++d) {
      row[padded_dim_ + d] = std::min(row[d], 0.0F);
      row[d] = std::max(row[d], 0.0F);
    }
  }
  constexpr int64_t kPiece = 256;
  ParallelRanges(count, kPiece, [&](int64_t first, int64_t last) {
    std::array<const std::byte*, kPiece + 16> anchors;
    for (int64_t i = first; i < last; ++i) Refresh(seq, layer, i);
    for (int64_t i = 0; i < std::ssize(anchors); ++i) {
      anchors[i] = Find(seq.pages[std::min(first + i, count - 1)], layer);
    }
    kernels.score_anchors({.type = config_.dtype,
                           .num_heads = config_.num_kv_heads,
                           .group = config_.group(),
                           .width = width_,
                           .q = q,
                           .anchors = anchors.data(),
                           .count = RoundUp(last - first, 16),
                           .scores = scores + first,
                           .stride = stride});
  });
}

}  // namespace kvffi
