// A thread block makes one quantized record, as format/quantizer.h says.
#pragma once

#include "backend/cuda/kernels/entries.cuh"
#include "format/quantizer.h"

namespace kvffi::cuda {

// In shared memory. The units are the bits of positive floats, which order as those do.
struct QuantizerMemory {
  quantizer::Range ranges[kMaxHeadDim];
  int16_t scales[kMaxHeadDim];
  int16_t offsets[kMaxHeadDim];
  uint32_t scale_unit;
  uint32_t offset_unit;
  uint32_t lost_tokens;
};

class BlockQuantizer {
 public:
  // `entries` is a record of `dtype` in shared memory, with `dim` channels before padding.
  KVFFI_DEVICE BlockQuantizer(const uint16_t* entries, Dtype dtype, Side side, int dim,
                              QuantizerMemory& memory)
      : entries_(entries),
        dtype_(dtype),
        side_(side),
        dim_(dim),
        padded_(Padded(dim)),
        num_scales_(NumScales(side, padded_)),
        memory_(memory) {}

  KVFFI_DEVICE void Run(Dtype type, std::byte* record) {
    FindLostTokens();
    const QuantUnits units = ChooseGrid(quantizer::Levels(type));
    auto* words = reinterpret_cast<uint32_t*>(record);
    const int num_words = CodeBytes(type, padded_) / 4;
    for (int i = threadIdx.x; i < num_words; i += blockDim.x) words[i] = PackWord(type, units, i);
    auto* scales = reinterpret_cast<int16_t*>(words + num_words);
    for (int i = threadIdx.x; i < num_scales_; i += blockDim.x) {
      scales[i] = memory_.scales[i];
      scales[num_scales_ + i] = memory_.offsets[i];
    }
    if (threadIdx.x != 0) return;
    auto* tail = reinterpret_cast<uint4*>(scales + 2 * num_scales_);
    tail[0] = {memory_.scale_unit, memory_.offset_unit, lost_, 0};
    tail[1] = {};
  }

 private:
  KVFFI_DEVICE float At(int token, int channel) const {
    if ((lost_ >> token & 1) != 0) token = __ffs(~lost_) - 1;
    return token < 16 ? Widen(dtype_, entries_[EntryIndex(side_, token, channel)]) : 0;
  }

  KVFFI_DEVICE void FindLostTokens() {
    if (threadIdx.x == 0) memory_.scale_unit = memory_.offset_unit = memory_.lost_tokens = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < 16 * padded_; i += blockDim.x) {
      if (fabsf(Widen(dtype_, entries_[i])) < INFINITY) continue;
      atomicOr(&memory_.lost_tokens, 1U << (side_ == Side::kKey ? i : i / 16) % 16);
    }
    __syncthreads();
    lost_ = memory_.lost_tokens;
  }

  KVFFI_DEVICE quantizer::Range RangeOf(int scale) const {
    const bool keys = side_ == Side::kKey;
    const int middle = SecondHalf(padded_);
    const int begin = keys || scale < 16 ? 0 : middle;
    const int end = keys ? 16 : scale < 16 ? min(middle, dim_) : dim_;
    if (begin >= end) return {0, 0};
    quantizer::Range range = {INFINITY, -INFINITY};
    for (int i = begin; i < end; ++i) {
      const float entry = keys ? At(i, scale) : At(scale % 16, i);
      range = {fminf(range.low, entry), fmaxf(range.high, entry)};
    }
    return range;
  }

  KVFFI_DEVICE QuantUnits ChooseGrid(float levels) {
    for (int i = threadIdx.x; i < num_scales_; i += blockDim.x) {
      memory_.ranges[i] = RangeOf(i);
      atomicMax(&memory_.offset_unit, __float_as_uint(quantizer::OffsetUnit(memory_.ranges[i])));
    }
    __syncthreads();
    const float offset_unit = __uint_as_float(memory_.offset_unit);
    const auto step = [&](int i) {
      return quantizer::Step(memory_.ranges[i], memory_.offsets[i], offset_unit, levels);
    };
    for (int i = threadIdx.x; i < num_scales_; i += blockDim.x) {
      memory_.offsets[i] = quantizer::Offset(memory_.ranges[i], offset_unit);
      atomicMax(&memory_.scale_unit, __float_as_uint(quantizer::ScaleUnit(step(i))));
    }
    __syncthreads();
    const float scale_unit = __uint_as_float(memory_.scale_unit);
    for (int i = threadIdx.x; i < num_scales_; i += blockDim.x) {
      memory_.scales[i] = quantizer::Scale(step(i), scale_unit);
    }
    __syncthreads();
    return {scale_unit, offset_unit, lost_};
  }

  // Word 16 * line + e holds entry e of all the rows in its line.
  KVFFI_DEVICE uint32_t PackWord(Dtype type, const QuantUnits& units, int word) const {
    const int rows = 32 / CodeBits(type);
    const int e = word % 16;
    uint32_t packed = 0;
    for (int row = word / 16 * rows; row < (word / 16 + 1) * rows; ++row) {
      const int at = ScaleIndex(side_, padded_, row);
      if (memory_.scales[at] == 0) continue;
      const quantizer::Grid grid(memory_.scales[at], memory_.offsets[at], units,
                                 quantizer::Levels(type));
      const float entry = side_ == Side::kKey ? At(e, row) : At(row % 16, row / 16 * 16 + e);
      packed |= static_cast<uint32_t>(grid.Level(entry)) << CodeShift(type, row);
    }
    return packed;
  }

  const uint16_t* const entries_;
  const Dtype dtype_;
  const Side side_;
  const int dim_;
  const int padded_;
  const int num_scales_;
  QuantizerMemory& memory_;
  uint32_t lost_ = 0;
};

}  // namespace kvffi::cuda
