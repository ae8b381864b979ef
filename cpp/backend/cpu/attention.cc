#include "backend/cpu/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "backend/backend.h"
#include "backend/cpu/dispatch.h"
#include "backend/cpu/schedule.h"
#include "support/memory.h"
#include "support/threads.h"

namespace kvffi {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();
constexpr float kLog2E = std::numbers::log2e_v<float>;

// A piece's queries and running softmax, in this thread's scratch memory.
class Accumulator final : public BlockSink {
 public:
  Accumulator(const AttentionJob& job, const Piece& piece)
      : kernels_(ActiveKernels()), piece_(piece), head_rows_(piece.num_tokens * job.gqa_ratio) {
    thread_local Scratch scratch;
    thread_local std::vector<Visible> visible;
    const int64_t count = piece.NumRows(job);
    const int64_t k_dim = RoundUp(job.k_dim, 16);
    const int64_t v_dim = RoundUp(job.v_dim, 16);
    auto* q = scratch.Get<float>(count * (2 * k_dim + v_dim + 19) + 16);
    float* out = q + count * k_dim;
    float* sum = out + count * v_dim;
    float* q_int = sum + count * 16;
    float* max = q_int + count * k_dim;
    float* slopes = job.alibi_slopes.empty() ? nullptr : max + 2 * count;
    std::fill(out, q_int, 0.0F);
    std::fill_n(max, count, kNoScore);
    visible.resize(count);
    rows_ = {.count = count,
             .k_dim = k_dim,
             .v_dim = v_dim,
             .q = q,
             .q_int = reinterpret_cast<int16_t*>(q_int),
             .q_unit = max + count,
             .visible = visible.data(),
             .tree = piece.span->tree,
             .max = max,
             .sum = sum,
             .out = out,
             .softcap = job.softcap * kLog2E,
             .slopes = slopes};
    piece.ForEachRow(job, [&](int64_t row, int64_t token, int64_t head) {
      job.LoadQuery(kernels_, token, head, q + row * k_dim);
      visible[row] = piece.span->VisibleTo(token);
      if (slopes != nullptr) slopes[row] = job.alibi_slopes[head] * kLog2E;
    });
  }

  void Take(const Block& block, int64_t head) override {
    kernels_.attend(RowsFor(block, head), block);
  }

  QueryRows RowsFor(const Block& block, int64_t head) {
    if (IsQuantized(block.format.k) && !rounded_) {
      kernels_.round_queries(rows_);
      rounded_ = true;
    }
    const int64_t first = (head - piece_.head) * head_rows_;
    QueryRows own = rows_;
    own.count = head_rows_;
    own.q += first * own.k_dim;
    own.q_int += first * own.k_dim;
    own.q_unit += first;
    own.max += first;
    own.sum += first * 16;
    own.out += first * own.v_dim;
    if (own.slopes != nullptr) own.slopes += first;
    return own;
  }

  void Scan(const KeySource& source, BlockSink& sink) const {
    if (piece_.begin >= piece_.end) return;
    source.Scan({*piece_.span, piece_.head, piece_.num_heads, piece_.begin, piece_.end, head_rows_},
                sink);
  }

  const QueryRows& rows() const { return rows_; }
  float Sum(int64_t row) const {
    return std::reduce(rows_.sum + row * 16, rows_.sum + row * 16 + 16);
  }

 private:
  const Kernels& kernels_;
  const Piece& piece_;
  const int64_t head_rows_;
  QueryRows rows_;
  bool rounded_ = false;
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
  accumulator.Scan(source, accumulator);
  const QueryRows& rows = accumulator.rows();
  piece.ForEachRow(job, [&](int64_t row, int64_t token, int64_t head) {
    float* out = rows.out + row * rows.v_dim;
    if (piece.num_parts == 1)
      return WriteResult(job, token, head, out, rows.max[row], accumulator.Sum(row));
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

// For a piece with one head.
class Weigher final : public BlockSink {
 public:
  Weigher(const AttentionJob& job, const Piece& piece,
          const std::function<void(const TileWeights&)>& report)
      : job_(job), piece_(piece), report_(report), accumulator_(job, piece) {
    piece.ForEachRow(job, [&](int64_t row, int64_t token, int64_t head) {
      accumulator_.rows().max[row] = job.LogSum(token, head);
    });
  }

  void Run(const KeySource& source) { accumulator_.Scan(source, *this); }

  void Take(const Block& block, int64_t kv_head) override {
    thread_local Scratch scratch;
    auto* weights = scratch.Get<float>(piece_.NumRows(job_) * kBlockTokens);
    ActiveKernels().weigh(accumulator_.RowsFor(block, kv_head), block, weights);
    piece_.ForEachRow(job_, [&](int64_t row, int64_t token, int64_t head) {
      for (int64_t t = 0; t < block.count; ++t) {
        report_({*piece_.span, token, head, block.tiles[t], weights + row * kBlockTokens + t * 16});
      }
    });
  }

 private:
  const AttentionJob& job_;
  const Piece& piece_;
  const std::function<void(const TileWeights&)>& report_;
  Accumulator accumulator_;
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
  thread_local Schedule own_schedule;
  thread_local Scratch scratch;
  Schedule& schedule = own_schedule;  // other threads must see this thread's
  schedule.Make(job, NumThreads());
  auto* partials = scratch.Get<float>(schedule.partial_rows * PartialStride(job));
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
  ParallelFor(std::ssize(job.spans) * job.num_heads, [&](int64_t i) {
    thread_local std::vector<Piece> pieces;
    pieces.clear();
    CutTokens(job, job.spans[i / job.num_heads], i % job.num_heads, 1, pieces);
    for (const Piece& piece : pieces) Weigher(job, piece, report).Run(source);
  });
}

void MergeOnCpu(const MergeArgs& args) {
  const auto& [out, lse, other, other_lse, tokens, heads, dim] = args;
  const Kernels& kernels = ActiveKernels();
  ParallelRanges(tokens * heads, 512, [&](int64_t begin, int64_t end) {
    std::array<float, kMaxDim> mine{};
    std::array<float, kMaxDim> theirs{};
    for (int64_t i = begin; i < end; ++i) {
      if (other_lse[i] == kMinusInfinity) continue;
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
