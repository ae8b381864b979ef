#include "backend/cpu/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "backend/backend.h"
#include "backend/cpu/dispatch.h"
#include "backend/cpu/schedule.h"
#include "support/memory.h"
#include "support/per_thread.h"
#include "support/threads.h"

namespace kvffi {
namespace {

// With fewer query rows for each KV head, or fewer keys, 16-bit integers do not repay their
// rounding.
constexpr int64_t kRowsWorthInt16 = 48;
constexpr int64_t kKeysWorthInt16 = kBlockTokens;

// One head's rows lie far apart in a step's tensors, so the hardware does not fetch them ahead.
void PrefetchLaterRow(const Piece& piece, HeadRows rows, int64_t token, int64_t head, int64_t dim) {
  constexpr int64_t kAhead = 6;  // tokens
  if (token + kAhead >= piece.span->first_token + piece.token + piece.num_tokens) return;
  const std::byte* row = rows.at(token + kAhead, head);
  for (int64_t at = 0; at < dim * ElementBytes(rows.type); at += 64) __builtin_prefetch(row + at);
}

// A piece's queries and running softmax, in this thread's scratch memory.
class Accumulator final : public BlockSink {
 public:
  Accumulator(const AttentionJob& job, const Piece& piece)
      : kernels_(ActiveKernels()), piece_(piece), head_rows_(piece.num_tokens * job.gqa_ratio) {
    thread_local PerThread<Scratch> scratch;
    thread_local PerThread<std::vector<Visible>> own_visible;
    auto& visible = *own_visible;
    const int64_t count = piece.NumRows(job);
    const int64_t k_dim = RoundUp(job.k_dim, 16);
    const int64_t v_dim = RoundUp(job.v_dim, 16);
    auto* q = scratch->Get<float>(count * (3 * k_dim / 2 + v_dim + 20) + 16);
    float* out = q + count * k_dim;
    float* sum = out + count * v_dim;
    float* q_int = sum + count * 16;
    float* max = q_int + count * k_dim / 2;
    float* slopes = job.alibi_slopes.empty() ? nullptr : max + 3 * count;
    visible.resize(count);
    rows_ = {.count = count,
             .k_dim = k_dim,
             .v_dim = v_dim,
             .q = q,
             .q_int = reinterpret_cast<int16_t*>(q_int),
             .q_unit = reinterpret_cast<QueryUnit*>(max + count),
             .visible = visible.data(),
             .tree = piece.span->tree,
             .max = max,
             .sum = sum,
             .out = out,
             .softcap = job.softcap * kLog2E,
             .slopes = slopes,
             .scale = job.scale * kLog2E};
    const bool pairs = kernels_.pair_block != nullptr && std::isnormal(1 / rows_.scale);
    may_round_ = pairs && job.q.type == Dtype::kBFloat16;
    may_split_ = pairs && job.MaySplit(kernels_);
    if (job.MayUseInt16(kernels_) && head_rows_ >= kRowsWorthInt16 &&
        piece.end - piece.begin >= kKeysWorthInt16) {
      PrepareInt16(job);
    }
    piece.ForEachRow(job, [&](int64_t row, int64_t token, int64_t head) {
      PrefetchLaterRow(piece, job.q, token, head, job.k_dim);
      job.LoadQuery(kernels_, token, head, q + row * k_dim);
      visible[row] = piece.span->VisibleTo(token);
      if (slopes != nullptr) slopes[row] = job.alibi_slopes[head] * kLog2E;
    });
  }

  void Take(const Block& block, int64_t head) override {
    (block.format.rotated() ? kernels_.attend_rotated : kernels_.attend)(RowsFor(block, head),
                                                                         block);
  }

  bool TakeInInt16(const Block& block, int64_t head) override {
    return kernels_.attend_in_int16(RowsOf(head), int16_[head - piece_.head], block);
  }

  void Run(const KeySource& source) {
    Scan(source);
    for (int64_t i = 0; i < std::ssize(int16_); ++i) {
      if (kernels_.int16_holds(RowsOf(piece_.head + i), int16_[i])) continue;
      int16_ = {};  // the outputs came out too small for their errors, so floats do it all again
      return Scan(source);
    }
  }

  const QueryRows& rows() const { return rows_; }
  float Sum(int64_t row) const {
    return std::reduce(rows_.sum + row * 16, rows_.sum + row * 16 + 16);
  }

 private:
  void PrepareInt16(const AttentionJob& job) {
    thread_local PerThread<Scratch> scratch;
    thread_local PerThread<std::vector<Int16Rows>> heads;
    const int64_t operands = kBlockTokens * (rows_.k_dim + rows_.v_dim) / 2;
    const int64_t q = RoundUp(head_rows_ * rows_.k_dim / 2, 16);
    const int64_t by_channel = 3 * rows_.k_dim;
    const int64_t by_row = RoundUp(Int16Rows::kRowArrays * Int16Rows::RowStride(head_rows_), 16);
    auto* first = scratch->Get<float>(operands + piece_.num_heads * (q + by_channel + by_row));
    heads->clear();
    for (int64_t i = 0; i < piece_.num_heads; ++i) {
      float* own = first + operands + i * (q + by_channel + by_row);
      heads->push_back({.gqa_ratio = job.gqa_ratio,
                        .tolerance = RoundingError(job.q.type),
                        .q = reinterpret_cast<int16_t*>(own),
                        .by_row = own + q + by_channel,
                        .by_channel = own + q,
                        .operands = reinterpret_cast<std::byte*>(first)});
    }
    int16_ = *heads;
  }

  void Scan(const KeySource& source) {
    std::fill_n(rows_.out, rows_.count * rows_.v_dim, 0.0F);
    std::fill_n(rows_.sum, rows_.count * 16, 0.0F);
    std::fill_n(rows_.max, rows_.count, kNoScore);
    if (piece_.begin >= piece_.end) return;
    source.Scan({*piece_.span, piece_.head, piece_.num_heads, piece_.begin, piece_.end, head_rows_,
                 may_round_, may_split_, !int16_.empty()},
                *this);
  }

  // As RowsOf, but the first block that needs the queries in another form has them converted.
  QueryRows RowsFor(const Block& block, int64_t head) {
    if (Describe(block.format.k).codec == Codec::kAffine && !rounded_) {
      kernels_.round_queries(rows_);
      rounded_ = true;
    }
    const int64_t width = PairedDim(rows_.k_dim);
    if (block.paired() && (block.split() ? rows_.q_rests : rows_.q_halves) == nullptr) {
      thread_local PerThread<Scratch> scratch;
      rows_.q_halves = scratch->Get<uint16_t>(2 * rows_.count * width);
      if (block.split()) rows_.q_rests = rows_.q_halves + rows_.count * width;
      kernels_.pair_queries(rows_);
    }
    return RowsOf(head);
  }

  // One KV head's rows.
  QueryRows RowsOf(int64_t head) const {
    const int64_t width = PairedDim(rows_.k_dim);
    const int64_t first = (head - piece_.head) * head_rows_;
    QueryRows own = rows_;
    own.count = head_rows_;
    own.q += first * own.k_dim;
    own.q_int += first * own.k_dim;
    own.q_unit += first;
    if (own.q_halves != nullptr) own.q_halves += first * width;
    if (own.q_rests != nullptr) own.q_rests += first * width;
    own.max += first;
    own.sum += first * 16;
    own.out += first * own.v_dim;
    if (own.slopes != nullptr) own.slopes += first;
    return own;
  }

  const Kernels& kernels_;
  const Piece& piece_;
  const int64_t head_rows_;
  QueryRows rows_;
  std::span<Int16Rows> int16_;  // for each KV head, or empty
  bool rounded_ = false;
  bool may_round_;
  bool may_split_;
};

void WriteResult(const AttentionJob& job, int64_t token, int64_t head, float* out, float max,
                 float sum) {
  const Kernels& kernels = ActiveKernels();
  float keep = 1;
  if (!job.sink_logits.empty()) {  // here, so that it counts once however the keys were cut
    const float sink = job.sink_logits[head] * kLog2E;
    const float raised = std::max(max, sink);
    keep = std::exp2(std::exchange(max, raised) - raised);
    sum = sum * keep + std::exp2(sink - raised);
  }
  kernels.scale(out, sum == 0 ? 0 : keep / sum, RoundUp(job.v_dim, 16));
  kernels.narrow(out, job.v_dim, job.out.type, job.out.at(token, head));
  if (job.lse != nullptr) job.LogSum(token, head) = max + std::log2(sum);
}

// A part's result for one row is its output, then its maximum and sum, padded to a cache line.
int64_t PartialStride(const AttentionJob& job) { return RoundUp(job.v_dim, 16) + 16; }

void RunPiece(const AttentionJob& job, const KeySource& source, const Piece& piece,
              float* partials) {
  Accumulator accumulator(job, piece);
  accumulator.Run(source);
  const QueryRows& rows = accumulator.rows();
  piece.ForEachRow(job, [&](int64_t row, int64_t token, int64_t head) {
    float* out = rows.out + row * rows.v_dim;
    if (piece.num_parts == 1) {
      PrefetchLaterRow(piece, job.out, token, head, job.v_dim);
      return WriteResult(job, token, head, out, rows.max[row], accumulator.Sum(row));
    }
    float* end =
        std::copy_n(out, rows.v_dim, partials + (piece.partial + row) * PartialStride(job));
    end[0] = rows.max[row];
    end[1] = accumulator.Sum(row);
  });
}

void MergeParts(const AttentionJob& job, const Piece& first, float* partials) {
  const Kernels& kernels = ActiveKernels();
  const int64_t dim = RoundUp(job.v_dim, 16);
  const int64_t part_stride = first.NumRows(job) * PartialStride(job);
  first.ForEachRow(job, [&](int64_t row, int64_t token, int64_t head) {
    float* total = partials + (first.partial + row) * PartialStride(job);
    float max = total[dim];
    for (int64_t i = 1; i < first.num_parts; ++i) max = std::max(max, total[i * part_stride + dim]);
    float keep = std::exp2(total[dim] - max);
    float sum = total[dim + 1] * keep;
    for (int64_t i = 1; i < first.num_parts; ++i, keep = 1) {
      const float* part = total + i * part_stride;
      const float weight = std::exp2(part[dim] - max);
      kernels.blend(total, keep, part, weight, dim);
      sum += part[dim + 1] * weight;
    }
    WriteResult(job, token, head, total, max, sum);
  });
}

// A few of the query rows of one KV head, from row `first` on. It lives on the stack.
class Weigher final : public BlockSink {
 public:
  static constexpr int64_t kRows = 16;

  Weigher(const AttentionJob& job, int64_t kv_head, int64_t first,
          const std::function<void(const TileWeights&)>& report)
      : job_(job), span_(job.spans[0]), kv_head_(kv_head), first_(first), report_(report) {
    rows_ = {.count = std::min(kRows, span_.num_tokens * job.gqa_ratio - first),
             .k_dim = RoundUp(job.k_dim, 16),
             .v_dim = RoundUp(job.v_dim, 16),
             .q = q_.data(),
             .q_int = q_int_.data(),
             .q_unit = q_unit_.data(),
             .visible = visible_.data(),
             .tree = span_.tree,
             .max = max_.data(),
             .sum = nullptr,
             .out = nullptr,
             .softcap = job.softcap * kLog2E,
             .slopes = job.alibi_slopes.empty() ? nullptr : slopes_.data()};
    for (int64_t row = 0; row < rows_.count; ++row) {
      job.LoadQuery(ActiveKernels(), Token(row), Head(row), &q_[row * rows_.k_dim]);
      visible_[row] = span_.VisibleTo(Token(row));
      max_[row] = job.LogSum(Token(row), Head(row));
      if (rows_.slopes != nullptr) slopes_[row] = job.alibi_slopes[Head(row)] * kLog2E;
    }
    ActiveKernels().round_queries(rows_);
  }

  void Run(const KeySource& source) {
    const int64_t end = std::min(span_.num_keys, visible_[rows_.count - 1].high);
    source.Scan({span_, kv_head_, 1, span_.first_key, end, rows_.count}, *this);
  }

  void Take(const Block& block, int64_t /*kv_head*/) override {
    alignas(64) std::array<float, kRows * kBlockTokens> weights;
    if (block.format.rotated()) {
      for (const Tile& record : std::span(block.tiles, block.count)) {
        ActiveKernels().weigh_rotated(rows_, block.format.k, record, weights.data());
        for (int64_t row = 0; row < rows_.count; ++row) {
          report_({Head(row), record, &weights[row * rotated::kTokens]});
        }
      }
      return;
    }
    ActiveKernels().weigh(rows_, block, weights.data());
    for (int64_t t = 0; t < block.count; ++t) {
      for (int64_t row = 0; row < rows_.count; ++row) {
        report_({Head(row), block.tiles[t], &weights[row * kBlockTokens + t * 16]});
      }
    }
  }

 private:
  int64_t Token(int64_t row) const { return span_.first_token + (first_ + row) / job_.gqa_ratio; }
  int64_t Head(int64_t row) const {
    return kv_head_ * job_.gqa_ratio + (first_ + row) % job_.gqa_ratio;
  }

  const AttentionJob& job_;
  const QuerySpan& span_;
  const int64_t kv_head_;
  const int64_t first_;
  const std::function<void(const TileWeights&)>& report_;
  QueryRows rows_;
  alignas(64) std::array<float, kRows * kMaxDim> q_;
  alignas(64) std::array<int16_t, kRows * kMaxDim + 32> q_int_;
  std::array<QueryUnit, kRows> q_unit_;
  std::array<Visible, kRows> visible_;
  std::array<float, kRows> max_;
  std::array<float, kRows> slopes_;
};

}  // namespace

void AttentionJob::LoadQuery(const Kernels& kernels, int64_t token, int64_t head,
                             float* row) const {
  kernels.widen(q.type, q.at(token, head), k_dim, row);
  std::fill(row + k_dim, row + RoundUp(k_dim, 16), 0.0F);
  rope.Apply(kernels, token, row);
  kernels.scale(row, scale * kLog2E, RoundUp(k_dim, 16));
}

void RunAttention(const AttentionJob& job, const KeySource& source) {
  thread_local PerThread<Schedule> own_schedule;
  thread_local PerThread<Scratch> scratch;
  Schedule& schedule = *own_schedule;  // other threads must see this thread's
  schedule.Make(job, NumThreads());
  auto* partials = scratch->Get<float>(schedule.partial_rows * PartialStride(job));
  ParallelRanges(std::ssize(schedule.pieces), schedule.grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) RunPiece(job, source, schedule.pieces[i], partials);
  });
  constexpr int64_t kRowsWorthThreads = 512;
  const auto merges = std::ssize(schedule.merges);
  ParallelRanges(merges, schedule.partial_rows > kRowsWorthThreads ? 1 : merges + 1,
                 [&](int64_t begin, int64_t end) {
                   for (int64_t i = begin; i < end; ++i)
                     MergeParts(job, schedule.pieces[schedule.merges[i]], partials);
                 });
}

void WeighKeys(const AttentionJob& job, const KeySource& source,
               const std::function<void(const TileWeights&)>& report) {
  ParallelFor(job.num_heads, [&](int64_t head) {
    for (int64_t row = 0; row < job.spans[0].num_tokens * job.gqa_ratio; row += Weigher::kRows) {
      Weigher(job, head, row, report).Run(source);
    }
  });
}

void MergeOnCpu(const MergeArgs& args) {
  const auto& [out, lse, other, other_lse, tokens, heads, dim] = args;
  const Kernels& kernels = ActiveKernels();
  ParallelRanges(tokens * heads, 512, [&](int64_t begin, int64_t end) {
    std::array<float, kMaxDim> mine{};
    std::array<float, kMaxDim> theirs{};
    for (int64_t i = begin; i < end; ++i) {
      if (other_lse[i] == -INFINITY) continue;
      const float max = std::max(lse[i], other_lse[i]);
      const float keep = std::exp2(lse[i] - max);
      const float weight = std::exp2(other_lse[i] - max);
      const float sum = keep + weight;
      kernels.widen(out.type, out.at(i / heads, i % heads), dim, mine.data());
      kernels.widen(other.type, other.at(i / heads, i % heads), dim, theirs.data());
      kernels.blend(mine.data(), keep / sum, theirs.data(), weight / sum, RoundUp(dim, 16));
      kernels.narrow(mine.data(), dim, out.type, out.at(i / heads, i % heads));
      lse[i] = max + std::log2(sum);
    }
  });
}

}  // namespace kvffi
