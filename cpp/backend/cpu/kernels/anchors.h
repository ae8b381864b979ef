// Scores page summaries against queries, for sparse attention.
#pragma once

#include "backend/cpu/kernels/attend.h"

namespace kvffi::KVFFI_ISA {

// R query heads against one KV head's anchors in 16 pages.
template <Dtype kType, int R>
void ScoreSixteenAnchors(const AnchorScores& job, int64_t page, int64_t query_head) {
  constexpr int64_t kBytes = ElementBytes(kType);
  const int64_t width = job.width;
  const int64_t offset = query_head / job.gqa_ratio * width * kBytes;
  const float* q = job.q + query_head * width;
  // The next 16 pages are fetched in address order, a share of them along with each head.
  const int64_t page_bytes = job.num_heads * width * kBytes;
  F32 totals[R][16];
  KVFFI_NO_UNROLL
  for (int64_t first = 0; first < 16; first += 2) {
    const std::byte* const* anchors = job.anchors + page + first;
    const auto ahead = [&](int64_t i) {
      const int64_t at = 16 * offset + (first + i) * width * kBytes;
      return job.anchors[page + 16 + at / page_bytes] + at % page_bytes;
    };
    const std::byte* next[2] = {ahead(0), ahead(1)};
    F32 sums[R][2] = {};
    for (int64_t d = 0; d < width; d += 16) {
      KVFFI_UNROLL
      for (int64_t i = 0; i < 2; ++i) {
        Prefetch(next[i] + d * kBytes);
        const Vec entries = Load<kType>(anchors[i] + offset + d * kBytes);
        KVFFI_UNROLL
        for (int64_t at = 0; at < R * kParts; ++at) {
          sums[at % R][i] +=
              entries.part[at / R] * LoadAs<F32>(q + at % R * width + d + at / R * kLanes);
        }
      }
    }
    KVFFI_UNROLL
    for (int64_t i = 0; i < 2 * int64_t{R}; ++i) totals[i / 2][first + i % 2] = sums[i / 2][i % 2];
  }
  for (int r = 0; r < R; ++r) {
    Store(job.scores + (query_head + r) * job.stride + page,
          KVFFI_PARTS(FoldRuns<kLanes>(totals[r] + i * kLanes)));
  }
}

inline void ScoreAnchors(const AnchorScores& job) {
  ForFloatType(job.type, [&]<Dtype kType>() {
    for (int64_t page = 0; page < job.count; page += 16) {
      for (int64_t head = 0; head < job.num_heads * job.gqa_ratio;) {
        const auto count =
            static_cast<int>(Lesser<int64_t>(4, job.gqa_ratio - head % job.gqa_ratio));
        ForRows<4>(count, [&]<int R>() { ScoreSixteenAnchors<kType, R>(job, page, head); });
        head += count;
      }
    }
  });
}

inline float Exponentiate(float* x, float sharpness, int64_t count) {
  Vec largest = Splat(kNoScore);
  for (int64_t i = 0; i < count; i += 16) largest = Max(largest, Load(x + i));
  const Vec shift = Splat(MaxOf(largest));
  Vec sum = {};
  for (int64_t i = 0; i < count; i += 16) {
    const Vec powers = Exp2((Load(x + i) - shift) * sharpness);
    Store(x + i, powers);
    sum = sum + powers;
  }
  return SumOf(sum);
}

}  // namespace kvffi::KVFFI_ISA
