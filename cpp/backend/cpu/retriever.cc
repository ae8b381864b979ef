#include "backend/cpu/retriever.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "backend/cpu/dispatch.h"
#include "support/per_thread.h"
#include "support/threads.h"

namespace kvffi {
namespace {

// A prefill's last queries stand for those to come, and weighing with all would cost half as much
// again as the attention itself.
constexpr int64_t kWeighedQueries = 128;

// The pages that each unit reads, as if they were one short sequence. `read` is as in PageChoice.
class ChosenKeys final : public PagedKeys {
 public:
  ChosenKeys(const PagedKeys& all, int64_t page_size, std::span<const int32_t> read,
             int64_t num_units, int64_t num_heads)
      : PagedKeys(all),
        page_size_(page_size),
        read_(read),
        count_(std::ssize(read) / num_units),
        heads_per_unit_(num_heads / num_units),
        heads_per_kv_head_(num_heads / all.tiles().shape().num_kv_heads) {}

  void Scan(const KeyRange& range, BlockSink& sink) const override {
    const int64_t size = page_size_;
    const int32_t* places = read_.data() + range.head / heads_per_unit_ * count_;
    TileStream stream(options_, range, sink);
    for (int64_t i = range.begin / size; i * size < range.end; ++i) {
      const int64_t shift = (places[i] - i) * size;
      Push(range.span, range.head / heads_per_kv_head_, std::max(range.begin, i * size) + shift,
           std::min(range.end, (i + 1) * size) + shift, stream);
    }
    stream.Finish();
  }

 private:
  const int64_t page_size_;
  const std::span<const int32_t> read_;
  const int64_t count_;
  const int64_t heads_per_unit_;
  const int64_t heads_per_kv_head_;
};

// Writes the indices of the `wanted` largest votes, smallest first if `ranked`. Ties go to the
// later.
void PickLargest(std::span<const float> votes, int64_t wanted, bool ranked, int32_t* picks) {
  // Votes are not negative, so their bits are in order. NaN is too, which comparing floats is not.
  const auto bits = [&](int64_t i) { return std::bit_cast<uint32_t>(votes[i]); };
  const auto count = std::ssize(votes);
  // The maxima of twice as many groups as wanted give a bar that few more than `wanted` pass.
  thread_local PerThread<std::vector<uint32_t>> own_maxima;
  auto& maxima = *own_maxima;
  maxima.assign(std::min(count, 2 * wanted), 0);
  for (int64_t start = 0; start < count; start += std::ssize(maxima)) {
    const int64_t size = std::min(std::ssize(maxima), count - start);
    for (int64_t i = 0; i < size; ++i) maxima[i] = std::max(maxima[i], bits(start + i));
  }
  std::ranges::nth_element(maxima, maxima.end() - wanted);
  const uint32_t bar = *(maxima.end() - wanted);
  thread_local PerThread<std::vector<uint64_t>> own_passed;
  auto& passed = *own_passed;
  passed.resize(count + 1);
  uint64_t* end = passed.data();
  for (int64_t i = 0; i < count; ++i) {
    *end = uint64_t{bits(i)} << 32 | i;
    end += bits(i) >= bar ? 1 : 0;
  }
  std::nth_element(passed.data(), end - wanted, end);
  if (ranked) std::sort(end - wanted, end);
  std::transform(end - wanted, end, picks,
                 [](uint64_t entry) { return static_cast<int32_t>(entry); });
}

// Copies the queries of `count` tokens, from `first` on, into dense rows at `memory`.
HeadRows CopyQueries(const AttentionJob& job, int64_t first, int64_t count, void* memory) {
  const int64_t heads = job.num_qo_heads();
  const HeadRows copy = HeadRows::Dense(memory, heads, job.k_dim, job.q.type);
  for (int64_t i = 0; i < count * heads; ++i) {
    std::copy_n(job.q.at(first + i / heads, i % heads), copy.head_stride,
                copy.at(i / heads, i % heads));
  }
  return copy;
}

}  // namespace

Retriever::Retriever(const CacheConfig& config, const RetrievalConfig& settings)
    : config_(config),
      settings_(settings),
      first_pages_(settings.FirstPages(config.page_size)),
      latest_pages_(settings.LatestPages(config.page_size)),
      num_picks_(settings.budget / config.page_size - first_pages_ - latest_pages_) {
  for (const LayerGroup& group : config.groups) anchors_.emplace_back(config, settings, group);
}

void Retriever::Apply(const PageEdit& edit) const {
  const Anchors& anchors = anchors_[edit.group];
  if (edit.kind == PageEdit::kInvalidate) anchors.Forget(static_cast<PageId>(edit.target));
  if (edit.kind == PageEdit::kDiscard && edit.source >= 0) {
    anchors.Discard(static_cast<PageId>(CeilDiv(edit.source * kTileTokens, config_.page_size)),
                    static_cast<PageId>(edit.target * kTileTokens / config_.page_size));
  }
}

// The layer's own last choice while it is recent enough, or else that of the layer that it follows.
const PageChoice* Retriever::Reusable(const LayerKeys& keys) const {
  const int64_t layer = keys.layer;
  const PageChoice& own = keys.seq.retrieval->choices[layer];
  if (own.length > 0 && keys.seq.length() - own.length < settings_.token_step &&
      keys.num_pages() - CeilDiv(own.length, config_.page_size) <= num_picks_) {
    return &own;
  }
  const int64_t leader =
      layer - (config_.first_layer + layer - settings_.dense_layers) % settings_.layer_step;
  if (leader == layer || leader < 0 || NumUnits(leader) != NumUnits(layer)) return nullptr;
  return keys.seq.retrieval->LastChoice(leader, keys.seq.length());
}

// Each query head votes with a softmax over the pages, so that no head outvotes the others by the
// size of its logits.
void Retriever::Pick(const LayerKeys& keys, const AttentionJob& job, PageChoice& choice) const {
  const int64_t units = NumUnits(keys.layer);
  choice.length = 0;
  choice.picks.resize(units * num_picks_);
  if (num_picks_ > 0) {
    const int64_t full = keys.num_pages() - 1;  // the always-read ones too, for the softmax
    const int64_t stride = RoundUp(full, 16) + 16;
    const int64_t heads = job.num_qo_heads() / units;
    thread_local PerThread<Scratch> scratch;
    auto* scores = scratch->Get<float>(job.num_qo_heads() * stride);
    anchors_[config_.places[keys.layer].group].Score(keys, full, job, scores, stride);
    ParallelFor(units, [&](int64_t unit) {
      const Kernels& kernels = ActiveKernels();
      float* votes = scores + unit * heads * stride;
      for (int64_t head = 0; head < heads; ++head) {
        float* row = votes + head * stride;
        std::fill(row + full, row + stride, -INFINITY);
        const float sum = kernels.exponentiate(row, settings_.sharpness(), stride);
        head == 0 ? kernels.scale(votes, 1 / sum, stride)
                  : kernels.blend(votes, 1, row, 1 / sum, stride);
      }
      PickLargest({votes + first_pages_, votes + full + 1 - latest_pages_}, num_picks_,
                  settings_.token_step > 1, choice.picks.data() + unit * num_picks_);
    });
  }
  choice.length = keys.seq.length();
}

// Pages that were among the latest when the choice was made never stood for it, so they stay, in
// place of the weakest picks.
void Retriever::ListPages(const LayerKeys& keys, PageChoice& choice) const {
  const int64_t chosen_among = CeilDiv(choice.length, config_.page_size);
  const int64_t newer = keys.num_pages() - chosen_among;
  const int64_t count = first_pages_ + num_picks_ + latest_pages_;
  choice.read.resize(NumUnits(keys.layer) * count);
  thread_local PerThread<std::vector<uint64_t>> own_marks;
  auto& marks = *own_marks;  // a bit for each page: quicker than sorting
  for (int64_t unit = 0; unit < NumUnits(keys.layer); ++unit) {
    marks.assign(CeilDiv(chosen_among, 64), 0);
    for (int64_t i = newer; i < num_picks_; ++i) {
      const int64_t place = first_pages_ + choice.picks[unit * num_picks_ + i];
      marks[place / 64] |= uint64_t{1} << place % 64;
    }
    int32_t* read = choice.read.data() + unit * count;
    std::iota(read, read + first_pages_, 0);
    read += first_pages_;
    for (size_t word = 0; word < marks.size(); ++word) {
      for (uint64_t bits = marks[word]; bits != 0; bits &= bits - 1) {
        *read++ = static_cast<int32_t>(word * 64 + std::countr_zero(bits));
      }
    }
    std::iota(read, read + latest_pages_ + newer,
              static_cast<int32_t>(chosen_among - latest_pages_));
  }
  choice.read_length = keys.seq.length();
}

void Retriever::AttendSparsely(const LayerKeys& keys, AttentionJob job) {
  keys.seq.retrieval->choices.resize(config_.num_layers);
  keys.seq.retrieval->anchor_tags.resize(config_.num_layers);
  if (settings_.anchor == Anchor::kImportant)
    keys.seq.retrieval->anchor_tags[keys.layer].resize(keys.num_pages() - 1);
  PageChoice& choice = keys.seq.retrieval->choices[keys.layer];
  if (num_replaced_ == replaced_.size()) replaced_.emplace_back();
  replaced_[num_replaced_].second = choice;
  replaced_[num_replaced_++].first = &choice;
  if (const PageChoice* reused = Reusable(keys)) {
    choice.length = reused->length;
    choice.picks = reused->picks;
  } else {
    Pick(keys, job, choice);
  }
  ListPages(keys, choice);
  if (settings_.measure) {  // keeps the log-sums of dense attention; its output is overwritten
    RunAttention(job, keys.source);
    const float* sums = &job.LogSum(job.spans[0].first_token, 0);
    choice.shares.assign(sums, sums + job.num_qo_heads());
  }

  QuerySpan span = job.spans[0];
  const int64_t skipped = keys.num_pages() - std::ssize(choice.read) / NumUnits(keys.layer);
  span.num_keys -= skipped * config_.page_size;
  job.spans = {&span, 1};
  job.heads_apart = settings_.selection != Selection::kLayer;
  if (settings_.selection == Selection::kQueryHead)
    job.num_heads *= std::exchange(job.gqa_ratio, 1);
  const ChosenKeys chosen(keys.source, config_.page_size, choice.read, NumUnits(keys.layer),
                          job.num_heads);
  RunAttention(job, chosen);
  Accumulate(keys, job, choice.read);
  for (int64_t head = 0; settings_.measure && head < job.num_qo_heads(); ++head) {
    choice.shares[head] =
        std::min(1.0F, std::exp2(job.LogSum(span.first_token, head) - choice.shares[head]));
  }
}

bool Retriever::Accumulates(int64_t layer) const {
  return settings_.anchor == Anchor::kImportant && settings_.accumulate &&
         config_.IsSparseLayer(layer);
}

// Notes a Weighing for the last queries of the job's one span, which it numbers from 0.
void Retriever::Accumulate(const LayerKeys& keys, const AttentionJob& job,
                           std::span<const int32_t> read) {
  QuerySpan span = job.spans[0];
  if (!Accumulates(keys.layer) || span.tree != nullptr) return;
  if (num_weighings_ == weighings_.size()) weighings_.emplace_back();
  Weighing& own = weighings_[num_weighings_];
  const int64_t skipped = std::max<int64_t>(0, span.num_tokens - kWeighedQueries);
  const int64_t first = std::exchange(span.first_token, 0) + skipped;
  const int64_t heads = job.num_qo_heads();
  span.first_index += skipped;
  span.num_tokens -= skipped;
  if (span.span_ends != nullptr) span.span_ends += first;
  own.layer = keys.layer;
  own.seq = &keys.seq;
  own.span = span;
  own.job = job;
  own.job.rope = job.rope.from(first);
  own.read.assign(read.begin(), read.end());
  own.log_sums.assign(&job.LogSum(first, 0), &job.LogSum(first, 0) + span.num_tokens * heads);
  own.queries.resize(span.num_tokens * heads * job.k_dim * ElementBytes(job.q.type));
  own.job.lse = own.log_sums.data();
  own.job.q = CopyQueries(job, first, span.num_tokens, own.queries.data());
  ++num_weighings_;
}

// Adds to the importance, and forgets the anchor tags of the pages that gain any.
void Retriever::Weigh(Weighing& weighing, const PagedKeys& source) const {
  RetrievalState& state = *weighing.seq->retrieval;
  const int64_t stride = config_.ImportancePerToken();
  float* importance = state.importance.data() + weighing.layer * config_.most_qo_heads;
  const auto add = [importance, stride](const TileWeights& found) {
    for (int lane = found.tile.begin; lane < found.tile.end; ++lane) {
      importance[(found.tile.index + lane) * stride + found.query_head] += found.weights[lane];
    }
  };
  AttentionJob& job = weighing.job;
  job.spans = {&weighing.span, 1};
  const std::vector<int32_t>& read = weighing.read;
  if (read.empty()) {
    if (!state.anchor_tags.empty()) state.anchor_tags[weighing.layer].clear();
    return WeighKeys(job, source, add);
  }
  std::vector<uint64_t>& tags = state.anchor_tags[weighing.layer];
  for (const int32_t place : read) {
    if (place < std::ssize(tags)) tags[place] = 0;
  }
  WeighKeys(job,
            ChosenKeys(source, config_.page_size, read, NumUnits(weighing.layer), job.num_heads),
            add);
}

// Measuring and accumulating read the queries after the output is written, and need log-sums.
AttentionJob Retriever::ForSecondPass(AttentionJob job) {
  const int64_t tokens = job.spans.back().first_token + job.spans.back().num_tokens;
  const int64_t heads = job.num_qo_heads();
  if (job.lse == nullptr) job.lse = log_sums_.Get<float>(tokens * heads);
  if (job.q.data != job.out.data) return job;
  job.q = CopyQueries(job, 0, tokens, queries_.Get<float>(tokens * heads * job.k_dim));
  return job;
}

void Retriever::Attend(int64_t layer, AttentionJob job, const PagedKeys& source) {
  if (settings_.measure || Accumulates(layer)) job = ForSecondPass(job);
  const std::span<const QuerySpan> spans = job.spans;
  const auto plan_of = [](const QuerySpan& span) -> const SequencePlan& {
    return *static_cast<const SequencePlan*>(span.keys);
  };
  dense_spans_.clear();
  for (const QuerySpan& span : spans) {
    if (!config_.ReadsSparsely(layer, plan_of(span))) dense_spans_.push_back(span);
  }
  job.spans = dense_spans_;
  RunAttention(job, source);
  const size_t earlier = num_weighings_;
  try {
    for (const QuerySpan& span : spans) {
      const LayerKeys keys = {layer, source, plan_of(span)};
      job.spans = {&span, 1};
      config_.ReadsSparsely(layer, keys.seq) ? AttendSparsely(keys, job)
                                             : Accumulate(keys, job, /*read=*/{});
    }
  } catch (...) {  // the layer may be run again
    num_weighings_ = earlier;
    throw;
  }
}

// Only decoding's buffers are reused. A prompt's queries, for every layer, are too large to keep.
void Retriever::ForgetWeighings() noexcept {
  for (Weighing& own : std::span(weighings_).first(std::exchange(num_weighings_, 0))) {
    if (own.span.num_tokens == 1) continue;
    own.queries = std::vector<std::byte>();
    own.log_sums = std::vector<float>();
  }
}

void Retriever::KeepStep(const std::function<PagedKeys(int64_t)>& keys_of) {
  const auto weighings = std::span(weighings_).first(num_weighings_);
  const auto size_for = [&](const Weighing& own) {
    return own.seq->length() * config_.ImportancePerToken();
  };
  for (const Weighing& own : weighings) ReserveFor(own.seq->retrieval->importance, size_for(own));
  for (Weighing& own : weighings) {
    own.seq->retrieval->importance.resize(size_for(own));
    try {
      Weigh(own, keys_of(own.layer));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // Only MLA needs memory here. Its importance then lacks this step, which cannot be undone.
    }
  }
  ForgetWeighings();
  num_replaced_ = 0;
}

void Retriever::DropStep() noexcept {
  ForgetWeighings();
  while (num_replaced_ > 0) {
    auto& [choice, earlier] = replaced_[--num_replaced_];
    std::swap(*choice, earlier);
  }
}

}  // namespace kvffi
