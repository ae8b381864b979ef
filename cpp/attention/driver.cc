#include "attention/driver.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>
#include <vector>

#include "kernels/dispatch.h"
#include "support/memory.h"
#include "support/threads.h"

namespace kvffi {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// Query rows to a piece: their queries and outputs stay in the L2 cache while keys stream past.
constexpr int64_t kPieceRows = 192;
// Below this many multiply-adds, a piece is not worth another thread.
constexpr int64_t kLeastPieceWork = int64_t{1} << 17;
constexpr int64_t kPiecesPerThread = 8;

// Some tokens of one sequence and one KV head, over keys [begin, end).
struct Piece {
  const QuerySpan* span;
  int64_t head;
  int64_t token;  // within the span
  int64_t num_tokens;
  int64_t begin;
  int64_t end;
  int64_t num_parts = 1;  // that the keys were cut into; the parts follow each other
  int64_t partial = 0;    // where a part leaves its result
};

// A piece's queries and running softmax, in this thread's scratch memory.
class Accumulator final : public BlockSink {
 public:
  Accumulator(const AttentionJob& job, const Piece& piece)
      : kernels_(ActiveKernels()), job_(job), piece_(piece) {
    thread_local Scratch scratch;
    thread_local std::vector<Visible> visible;
    const int64_t count = piece.num_tokens * job.group;
    const int64_t k_dim = RoundUp(job.k_dim, 16);
    const int64_t v_dim = RoundUp(job.v_dim, 16);
    auto* q = scratch.Get<float>(count * (2 * k_dim + v_dim + 18) + 16);
    float* out = q + count * k_dim;
    float* sum = out + count * v_dim;
    float* q_int = sum + count * 16;
    float* max = q_int + count * k_dim;
    std::fill(out, q_int, 0.0F);
    std::fill_n(max, count, kNoScore);
    visible.resize(count);
    rows_ = {count,
             k_dim,
             v_dim,
             q,
             reinterpret_cast<int16_t*>(q_int),
             max + count,
             visible.data(),
             piece.span->tree,
             max,
             sum,
             out};
    for (int64_t row = 0; row < count; ++row) {
      LoadQuery(row, q + row * k_dim);
      visible[row] = VisibleTo(*piece.span, piece.token + row / job.group);
    }
  }

  void Take(const Block& block) override { kernels_.attend(ReadyFor(block), block); }

  const QueryRows& ReadyFor(const Block& block) {
    if (IsQuantized(block.format.k) && !rounded_) {
      kernels_.round_queries(rows_);
      rounded_ = true;
    }
    return rows_;
  }

  void Scan(const KeySource& source, BlockSink& sink) const {
    if (piece_.begin >= piece_.end) return;
    source.Scan({*piece_.span, piece_.head, piece_.begin, piece_.end, rows_.count}, sink);
  }

  const QueryRows& rows() const { return rows_; }
  float Sum(int64_t row) const {
    return std::reduce(rows_.sum + row * 16, rows_.sum + row * 16 + 16);
  }

  static int64_t TokenOf(const AttentionJob& job, const Piece& piece, int64_t row) {
    return piece.span->first_token + piece.token + row / job.group;
  }
  static int64_t HeadOf(const AttentionJob& job, const Piece& piece, int64_t row) {
    return piece.head * job.group + row % job.group;
  }

 private:
  void LoadQuery(int64_t row, float* q) const {
    const int64_t token = TokenOf(job_, piece_, row);
    kernels_.widen(job_.q.type, job_.q.at(token, HeadOf(job_, piece_, row)), job_.k_dim, q);
    std::fill(q + job_.k_dim, q + rows_.k_dim, 0.0F);
    job_.rope.Apply(kernels_, token, q);
    kernels_.scale(q, job_.scale * std::numbers::log2e_v<float>, rows_.k_dim);
  }

  static Visible VisibleTo(const QuerySpan& span, int64_t token) {
    const int64_t index = span.first_index + token;
    const TreeMask* tree = span.tree;
    const int64_t position =
        tree != nullptr ? tree->start + tree->depth[index - tree->start] : index;
    return {span.window > 0 ? position - span.window + 1 : 0, index + 1};
  }

  const Kernels& kernels_;
  const AttentionJob& job_;
  const Piece& piece_;
  QueryRows rows_;
  bool rounded_ = false;
};

float* LogSumOf(const AttentionJob& job, const Piece& piece, int64_t row) {
  return job.lse + Accumulator::TokenOf(job, piece, row) * job.num_heads * job.group +
         Accumulator::HeadOf(job, piece, row);
}

void WriteResult(const AttentionJob& job, const Piece& piece, int64_t row, float* out, float max,
                 float sum) {
  const Kernels& kernels = ActiveKernels();
  kernels.scale(out, sum == 0 ? 0 : 1 / sum, RoundUp(job.v_dim, 16));
  kernels.narrow(
      out, job.v_dim, job.out.type,
      job.out.at(Accumulator::TokenOf(job, piece, row), Accumulator::HeadOf(job, piece, row)));
  if (job.lse != nullptr) *LogSumOf(job, piece, row) = max + std::log2(sum);
}

// A part's result for one row is its output, then its maximum and sum, padded to a cache line.
int64_t PartialStride(const AttentionJob& job) { return RoundUp(job.v_dim, 16) + 16; }

void RunPiece(const AttentionJob& job, const KeySource& source, const Piece& piece,
              float* partials) {
  Accumulator accumulator(job, piece);
  accumulator.Scan(source, accumulator);
  const QueryRows& rows = accumulator.rows();
  for (int64_t row = 0; row < rows.count; ++row) {
    float* out = rows.out + row * rows.v_dim;
    if (piece.num_parts == 1) {
      WriteResult(job, piece, row, out, rows.max[row], accumulator.Sum(row));
      continue;
    }
    float* end = std::copy_n(out, rows.v_dim, partials + piece.partial + row * PartialStride(job));
    end[0] = rows.max[row];
    end[1] = accumulator.Sum(row);
  }
}

void MergeParts(const AttentionJob& job, const Piece& first, float* partials) {
  const int64_t dim = RoundUp(job.v_dim, 16);
  const int64_t num_rows = first.num_tokens * job.group;
  for (int64_t row = 0; row < num_rows; ++row) {
    float* total = partials + first.partial + row * PartialStride(job);
    for (int64_t i = 1; i < first.num_parts; ++i) {
      const float* part = total + i * num_rows * PartialStride(job);
      const float max = std::max(total[dim], part[dim]);
      const float keep = std::exp2(total[dim] - max);
      const float weight = std::exp2(part[dim] - max);
      ActiveKernels().blend(total, keep, part, weight, dim);
      total[dim] = max;
      total[dim + 1] = total[dim + 1] * keep + part[dim + 1] * weight;
    }
    WriteResult(job, first, row, total, total[dim], total[dim + 1]);
  }
}

// Calls visit(piece) for each run of tokens of a head, with all the keys that it may see. Later
// tokens come first: they see more keys, and short pieces are better left to the end.
template <typename Visit>
void CutTokens(const AttentionJob& job, const QuerySpan& span, int64_t head, const Visit& visit) {
  const int64_t step = std::max<int64_t>(1, kPieceRows / job.group);
  for (int64_t token = RoundUp(span.num_tokens, step) - step; token >= 0; token -= step) {
    const int64_t count = std::min(step, span.num_tokens - token);
    const int64_t earliest = span.tree != nullptr ? span.tree->start : span.first_index + token;
    const int64_t begin =
        std::max(span.first_key, span.window > 0 ? earliest - span.window + 1 : 0);
    const int64_t end = std::min(span.num_keys, span.first_index + token + count);
    visit(Piece{&span, head, token, count, std::min(begin, end), end});
  }
}

struct Schedule {
  std::vector<Piece> pieces;
  std::vector<int64_t> merges;  // the first part of each piece that was cut
  int64_t partial_floats = 0;
  int64_t work = 0;

  void Make(const AttentionJob& job) {
    const auto work_of = [&](const Piece& piece) {
      // With fewer than four rows, reading the keys sets the time.
      return std::max<int64_t>(4, piece.num_tokens * job.group) * (piece.end - piece.begin + 16) *
             (job.k_dim + job.v_dim);
    };
    const auto each_piece = [&](const auto& visit) {
      for (const QuerySpan& span : job.spans) {
        for (int64_t head = 0; head < job.num_heads; ++head) CutTokens(job, span, head, visit);
      }
    };
    pieces.clear();
    merges.clear();
    partial_floats = work = 0;
    each_piece([&](const Piece& piece) { work += work_of(piece); });
    const int64_t threads = NumThreads();
    const int64_t share =
        threads == 1 ? work : std::max(kLeastPieceWork, work / (threads * kPiecesPerThread));
    each_piece([&](const Piece& piece) { Add(job, piece, (work_of(piece) + share / 2) / share); });
  }

  void Add(const AttentionJob& job, Piece piece, int64_t wanted_parts) {
    const int64_t start = piece.begin / kTileTokens * kTileTokens;
    const int64_t end = piece.end;
    const int64_t length =
        RoundUp(CeilDiv(end - start, std::max<int64_t>(1, wanted_parts)), kBlockTokens);
    if (start + length >= end) return pieces.push_back(piece);
    merges.push_back(std::ssize(pieces));
    piece.num_parts = CeilDiv(end - start, length);
    for (int64_t i = 1; i <= piece.num_parts; ++i) {
      piece.end = std::min(end, start + i * length);
      piece.partial = partial_floats;
      partial_floats += piece.num_tokens * job.group * PartialStride(job);
      pieces.push_back(piece);
      piece.begin = piece.end;
    }
  }
};

class Weigher final : public BlockSink {
 public:
  Weigher(const AttentionJob& job, const Piece& piece,
          const std::function<void(const TileWeights&)>& report)
      : job_(job), piece_(piece), report_(report), accumulator_(job, piece) {
    const QueryRows& rows = accumulator_.rows();
    for (int64_t row = 0; row < rows.count; ++row) rows.max[row] = *LogSumOf(job, piece, row);
  }

  void Run(const KeySource& source) { accumulator_.Scan(source, *this); }

  void Take(const Block& block) override {
    thread_local Scratch scratch;
    const QueryRows& rows = accumulator_.ReadyFor(block);
    auto* weights = scratch.Get<float>(rows.count * kBlockTokens);
    ActiveKernels().weigh(rows, block, weights);
    for (int64_t row = 0; row < rows.count; ++row) {
      const int64_t token = Accumulator::TokenOf(job_, piece_, row);
      const int64_t head = Accumulator::HeadOf(job_, piece_, row);
      for (int64_t t = 0; t < block.count; ++t) {
        report_({*piece_.span, token, head, block.tiles[t], weights + row * kBlockTokens + t * 16});
      }
    }
  }

 private:
  const AttentionJob& job_;
  const Piece& piece_;
  const std::function<void(const TileWeights&)>& report_;
  Accumulator accumulator_;
};

}  // namespace

void RunAttention(const AttentionJob& job, const KeySource& source) {
  thread_local Schedule own_schedule;
  thread_local Scratch scratch;
  Schedule& schedule = own_schedule;  // other threads must see this thread's
  schedule.Make(job);
  auto* partials = scratch.Get<float>(schedule.partial_floats);
  const auto count = std::ssize(schedule.pieces);
  const int64_t grain = std::max<int64_t>(1, count * kLeastPieceWork / (schedule.work + 1));
  ParallelRanges(count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) RunPiece(job, source, schedule.pieces[i], partials);
  });
  const auto merges = std::ssize(schedule.merges);
  constexpr int64_t kFloatsWorthThreads = int64_t{1} << 16;
  ParallelRanges(merges, schedule.partial_floats > kFloatsWorthThreads ? 1 : merges + 1,
                 [&](int64_t begin, int64_t end) {
                   for (int64_t i = begin; i < end; ++i) {
                     MergeParts(job, schedule.pieces[schedule.merges[i]], partials);
                   }
                 });
}

void WeighKeys(const AttentionJob& job, const KeySource& source,
               const std::function<void(const TileWeights&)>& report) {
  ParallelFor(std::ssize(job.spans) * job.num_heads, [&](int64_t i) {
    CutTokens(job, job.spans[i / job.num_heads], i % job.num_heads,
              [&](const Piece& piece) { Weigher(job, piece, report).Run(source); });
  });
}

void MergeResults(HeadRows out, float* lse, HeadRows other, const float* other_lse, int64_t tokens,
                  int64_t heads, int64_t dim) {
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
