// Attention over a paired block on AMX. Its products are so fast that split numbers, which need
// three or four of them, still beat float32, and that the softmax takes as long as they do.
#pragma once

#include "backend/cpu/kernels/convert.h"
#include "backend/cpu/kernels/pairs.h"

namespace kvffi::KVFFI_ISA {

inline constexpr int kMatrixRows = 32;

// Multiplies up to 32 rows by one or two matrices of 16 columns. Registers 0 to 3 hold the sums, 4
// and 5 the upper and the lower rows, and 6 and 7 the matrices. With an odd number of rows, the
// middle one is computed in both halves.
class MatrixUnit {
 public:
  MatrixUnit() = default;
  MatrixUnit(const MatrixUnit&) = delete;
  MatrixUnit& operator=(const MatrixUnit&) = delete;
  // Registers in use would be saved at each switch of threads.
  ~MatrixUnit() { ReleaseMatrices(); }

  KVFFI_INLINE void SetRows(int count) {
    const auto half = static_cast<uint8_t>((count + 1) / 2);
    if (half != half_) ShapeMatrices({half, half, half, half, half, half, 16, 16});
    half_ = half;
    lower_ = count - half;
  }

  KVFFI_INLINE static void ClearSums() {
    ClearMatrix<0>();
    ClearMatrix<1>();
    ClearMatrix<2>();
    ClearMatrix<3>();
  }

  template <int W>
  KVFFI_INLINE void LoadSums(const float* sums, int64_t stride) const {
    LoadMatrix<0>(sums, stride * 4);
    if (W == 2) LoadMatrix<1>(sums + 16, stride * 4);
    LoadMatrix<2>(sums + lower_ * stride, stride * 4);
    if (W == 2) LoadMatrix<3>(sums + lower_ * stride + 16, stride * 4);
  }

  template <int W>
  KVFFI_INLINE void StoreSums(float* sums, int64_t stride) const {
    StoreMatrix<0>(sums, stride * 4);
    if (W == 2) StoreMatrix<1>(sums + 16, stride * 4);
    StoreMatrix<2>(sums + lower_ * stride, stride * 4);
    if (W == 2) StoreMatrix<3>(sums + lower_ * stride + 16, stride * 4);
  }

  // Adds the products of 32 entries of each row. An operand that is null stays from the last call.
  template <int W>
  KVFFI_INLINE void Add(const uint16_t* rows, int64_t stride, const std::byte* matrices,
                        int64_t apart) const {
    if (rows != nullptr) LoadMatrix<4>(rows, stride * 2);
    if (matrices != nullptr) StreamMatrix<6>(matrices, kCacheLine);
    AddMatrixProduct<0, 4, 6>();
    if (W == 2 && matrices != nullptr) StreamMatrix<7>(matrices + apart, kCacheLine);
    if (W == 2) AddMatrixProduct<1, 4, 7>();
    if (rows != nullptr) LoadMatrix<5>(rows + lower_ * stride, stride * 2);
    AddMatrixProduct<2, 5, 6>();
    if (W == 2) AddMatrixProduct<3, 5, 7>();
  }

 private:
  uint8_t half_ = 0;
  int64_t lower_ = 0;  // the first row of the lower half
};

inline constexpr int64_t kMatrixBytes = 16 * kCacheLine;

// The scores are still to be multiplied by rows.scale. For float16 every product is exact.
template <bool kSplit>
[[gnu::noinline]] void MatrixScores(const MatrixUnit& unit, const Pass& pass) {
  const int64_t width = PairedDim(pass.rows.k_dim);
  const int64_t apart = width / 32 * kMatrixBytes;
  const uint16_t* q = pass.rows.q_halves + pass.first * width;
  const uint16_t* q_rests = kSplit ? pass.rows.q_rests + pass.first * width : nullptr;
  const int64_t rest_offset = pass.block.rest_offset;
  InGroups<2>(pass.tiles, [&]<int W>(int64_t t) __attribute__((always_inline)) {
    const std::byte* keys = pass.block.tiles[t].k;
    MatrixUnit::ClearSums();
    for (int64_t i = 0; i < width; i += 32, keys += kMatrixBytes) {
      unit.Add<W>(q + i, width, keys, apart);
      if (!kSplit) continue;
      unit.Add<W>(q_rests + i, width, nullptr, 0);
      unit.Add<W>(nullptr, 0, keys + rest_offset, apart);
      unit.Add<W>(q + i, width, nullptr, 0);
    }
    unit.StoreSums<W>(pass.scores + t * 16, kBlockTokens);
  });
}

struct alignas(kCacheLine) PairedWeights {
  uint16_t nearest[kMatrixRows][kBlockTokens];
  uint16_t rests[kMatrixRows][kBlockTokens];
};

// The product of two rests is left out: it is at most 2^-16 of the whole.
template <bool kSplit>
[[gnu::noinline]] void MatrixValues(const MatrixUnit& unit, const Pass& pass,
                                    const PairedWeights& weights) {
  const int64_t dim = pass.rows.v_dim;
  const int64_t rest_offset = pass.block.rest_offset;
  InGroups<2>(dim / 16, [&]<int W>(int64_t part) __attribute__((always_inline)) {
    float* out = pass.rows.out + pass.first * dim + part * 16;
    unit.LoadSums<W>(out, dim);
    for (int64_t t = 0; t < pass.tiles; t += 2) {
      const std::byte* values = pass.block.tiles[t].v + part * kMatrixBytes;
      const uint16_t* nearest = &weights.nearest[0][t * 16];
      if (!kSplit) {
        unit.Add<W>(nearest, kBlockTokens, values, kMatrixBytes);
        continue;
      }
      unit.Add<W>(&weights.rests[0][t * 16], kBlockTokens, values, kMatrixBytes);
      unit.Add<W>(nearest, kBlockTokens, nullptr, 0);
      unit.Add<W>(nullptr, 0, values + rest_offset, kMatrixBytes);
    }
    unit.StoreSums<W>(out, dim);
  });
}

// Exp2 in fewer steps: within 2e-7 for weights that are split, and 3e-6 for those that are rounded.
template <bool kSplit>
KVFFI_INLINE F32 Weight(F32 x) {
  static constexpr float kFine[] = {1.86713958e-03F, 9.01701018e-03F, 5.57999275e-02F,
                                    2.40164446e-01F, 6.93151312e-01F};
  static constexpr float kCoarse[] = {0, 1.34267799e-02F, 5.22423207e-02F, 2.41280277e-01F,
                                      6.93044836e-01F};
  const float* terms = kSplit ? kFine : kCoarse;
  const F32 f = Fraction(x);
  F32 p = kSplit ? f * terms[0] + terms[1] : Broadcast(terms[1]);
  KVFFI_UNROLL
  for (int i = 2; i < 5; ++i) p = p * f + terms[i];
  return TimesPowerOfTwo(p * f + 1.0F, x);
}

// A row's maximum follows its scores only when they pass it by this much. So its output is seldom
// rescaled, and the products can add to it where it lies.
inline constexpr float kMaximumLag = 2;

[[gnu::noinline]] inline void RaiseMaximum(const QueryRows& rows, int64_t row, F32 scores) {
  const float raised = MaxOf(scores);
  const float keep = Exp2(Broadcast(rows.max[row] - raised))[0];
  rows.max[row] = raised;
  Scale(rows.sum + row * 16, keep, 16);
  Scale(rows.out + row * rows.v_dim, keep, rows.v_dim);
}

// The products leave memory idle, so during the softmax each of `rows` rows prefetches this many
// cache lines of one side of the next block.
KVFFI_INLINE int64_t LinesToPrefetch(const Block& block, int64_t dim, int64_t rows) {
  return CeilDiv(block.next_row_bytes * dim * kBlockTiles / kCacheLine, rows);
}

// Lines are numbered across the records first.
KVFFI_INLINE void PrefetchLines(const std::byte* const* records, uint64_t first, uint64_t count) {
  KVFFI_NO_UNROLL
  for (uint64_t line = first; line < first + count; ++line)
    Prefetch(records[line % kBlockTiles] + line / kBlockTiles * kCacheLine);
}

// Turns the scores of the first `tiles` tiles, times a positive `factor`, into paired weights.
template <bool kSplit>
KVFFI_INLINE void MatrixSoftmax(const Pass& pass, int count, int64_t tiles, float factor,
                                PairedWeights& weights) {
  const QueryRows rows = pass.rows;  // stores could alias the original
  const Block& block = pass.block;
  const int64_t first = pass.first;
  float* scores = pass.scores;
  for (int64_t row = first; row < first + count; ++row, scores += kBlockTokens) {
    // Scaled here, and not in one step with the shift, so that the maximum less itself is just 0.
    F32 largest = Broadcast(kMinusInfinity);
    for (int64_t t = 0; t < tiles; ++t) {
      const F32 scaled = LoadAs<F32>(scores + t * 16) * factor;
      StoreAs(scores + t * 16, scaled);
      largest = Max(largest, scaled);
    }
    if (AnyAbove(largest, rows.max[row] + kMaximumLag)) RaiseMaximum(rows, row, largest);
  }
  const int64_t k_lines = LinesToPrefetch(block, rows.k_dim, rows.count);
  const int64_t v_lines = LinesToPrefetch(block, rows.v_dim, rows.count);
  scores = pass.scores;
  for (int64_t row = first; row < first + count; ++row, scores += kBlockTokens) {
    PrefetchLines(block.next_k, row * k_lines, k_lines);
    PrefetchLines(block.next_v, row * v_lines, v_lines);
    const F32 shift = Broadcast(rows.max[row]);
    const auto weigh = [&](int64_t t) {
      return Weight<kSplit>(LoadAs<F32>(scores + t * 16) - shift);
    };
    auto* target = reinterpret_cast<std::byte*>(weights.nearest[row - first]);
    F32 total = LoadAs<F32>(rows.sum + row * 16);
    for (int64_t t = 0; t < tiles; t += 2) {
      const F32 a = weigh(t);
      const F32 b = t + 1 < tiles ? weigh(t + 1) : F32{};
      total += a + b;
      StorePairs<kSplit>(target + t * 32, sizeof(weights.nearest), a, b);
    }
    StoreAs(rows.sum + row * 16, total);
  }
}

}  // namespace kvffi::KVFFI_ISA
