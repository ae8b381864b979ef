// What one warp does in decode attention: an online softmax over tiles of 64 tokens, for R query
// heads that share a KV head. Keys and values go from memory to registers in 16-byte loads, once
// for all R heads, and each lane starts eight loads before it uses the first.
//
//   keys     a load is 8 channels of one token    a lane scores tokens `lane` and `lane + 32`
//   values   a load is 8 tokens of one channel    a lane adds up every other octet of 4 channels
//
// Either way the lanes of a warp read neighbouring addresses.
#pragma once

#include <cmath>

#include "backend/cuda/vllm/layout.cuh"

namespace kvffi::cuda::vllm {

constexpr int kLaneTokens = 2;
constexpr int kWarpTokens = kLaneTokens * kWarpSize;
constexpr int64_t kAbsent = -1;

// A warp's own part of shared memory. Its output, [R, head_size] floats, follows it.
template <int R>
struct alignas(16) WarpMemory {
  float weights[R][kWarpTokens];
  int64_t value_starts[kWarpTokens];  // of each token's channel 0, or kAbsent
  float max[R];
  float sum[R];

  KVFFI_DEVICE float* out() { return reinterpret_cast<float*>(this + 1); }
};

struct Octet {
  float at[kOctet];
};

KVFFI_DEVICE uint4 LoadBits(const uint16_t* source) {
  return __ldg(reinterpret_cast<const uint4*>(source));
}

KVFFI_DEVICE Octet LoadFloats(const float* source) {
  const float4 low = reinterpret_cast<const float4*>(source)[0];
  const float4 high = reinterpret_cast<const float4*>(source)[1];
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

template <typename Type>
KVFFI_DEVICE Octet Widen(uint4 bits) {
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
  Octet octet;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) octet.at[i] = Type::Widen(words[i / 2] >> i % 2 * 16);
  return octet;
}

// Unused slots may hold NaN, which a weight of zero would not hide.
KVFFI_DEVICE uint4 KeepFirst(uint4 bits, int count) {
  const auto mask = [=](int first) {
    return count > first + 1 ? 0xFFFFFFFFU : count > first ? 0xFFFFU : 0U;
  };
  return {bits.x & mask(0), bits.y & mask(2), bits.z & mask(4), bits.w & mask(6)};
}

KVFFI_DEVICE void AddProducts(float& sum, const Octet& a, const Octet& b) {
#pragma unroll
  for (int i = 0; i < kOctet; ++i) sum += a.at[i] * b.at[i];
}

// kWholeOctets: the block size is a multiple of 8, so an octet of tokens lies in one block.
template <typename Type, int R, bool kWholeOctets>
class WarpAttention {
 public:
  // `query` is [head_size / 8, R, 8], scaled so that scores are in base 2.
  KVFFI_DEVICE WarpAttention(const Attention& job, int64_t seq, int64_t head, const float* query,
                             WarpMemory<R>& memory)
      : job_(job), seq_(seq), head_(head), query_(query), memory_(memory) {
#pragma unroll
    for (int r = 0; r < R; ++r) {
      max_[r] = kNoScore;
      sum_[r] = 0;
    }
    for (int i = Lane(); i < R * job.pages.head_size; i += kWarpSize) memory.out()[i] = 0;
  }

  // Makes the sequence's result NaN.
  KVFFI_DEVICE void ReportBadIndex() {
#pragma unroll
    for (int r = 0; r < R; ++r) sum_[r] = NAN;
  }

  KVFFI_DEVICE void AddTile(uint32_t first, int count) {
    const uint16_t* keys[kLaneTokens];
    float scores[kLaneTokens][R] = {};
    float keep[R];
    FindTokens(first, count, keys);
    Score(keys, scores);
    Weigh(keys, scores, keep);
    __syncwarp();  // lanes go on to read each other's weights and starts
    for (int channel = 0; channel < job_.pages.head_size; channel += kPassChannels) {
      AddValues(channel, count, keep);
    }
    __syncwarp();  // the next tile overwrites them
  }

  // Completes the warp's memory with its maximum and sum.
  KVFFI_DEVICE void Finish() {
#pragma unroll
    for (int r = 0; r < R; ++r) {
#pragma unroll
      for (int step = 1; step < kWarpSize; step *= 2) {
        sum_[r] += __shfl_xor_sync(kAllLanes, sum_[r], step);
      }
      if (Lane() != 0) continue;
      memory_.max[r] = max_[r];
      memory_.sum[r] = sum_[r];
    }
  }

 private:
  static constexpr int kLaneChannels = 4;
  static constexpr int kChannelStep = kWarpSize / 2;  // two lanes share each channel
  static constexpr int kPassChannels = kLaneChannels * kChannelStep;

  // A token past the end, or in a block that does not exist, has no key and no value.
  KVFFI_DEVICE void FindTokens(uint32_t first, int count, const uint16_t* (&keys)[kLaneTokens]) {
    const Pages& pages = job_.pages;
#pragma unroll
    for (int t = 0; t < kLaneTokens; ++t) {
      const int token = t * kWarpSize + Lane();
      keys[t] = nullptr;
      memory_.value_starts[token] = kAbsent;
      if (token >= count) continue;
      const uint32_t column = (first + token) / pages.block_size;
      const int64_t offset = (first + token) % pages.block_size;
      const int64_t block = IndexAt(job_.tables, seq_ * job_.table_stride + column);
      if (block < 0 || block >= pages.num_blocks) {
        ReportBadIndex();
        continue;
      }
      keys[t] = pages.keys + HeadStart(pages, block, head_) + offset * kOctet;
      memory_.value_starts[token] = HeadStart(pages, block, head_) + offset;
    }
  }

  KVFFI_DEVICE void Score(const uint16_t* const (&keys)[kLaneTokens],
                          float (&scores)[kLaneTokens][R]) const {
    constexpr int kBatch = 4;
    const int octets = job_.pages.head_size / kOctet;
    const int64_t stride = int64_t{job_.pages.block_size} * kOctet;
#pragma unroll 1
    for (int first = 0; first < octets; first += kBatch) {
      uint4 bits[kBatch][kLaneTokens] = {};
#pragma unroll
      for (int i = 0; i < kBatch * kLaneTokens; ++i) {
        const int octet = first + i / kLaneTokens;
        const uint16_t* key = keys[i % kLaneTokens];
        if (octet >= octets || key == nullptr) continue;
        bits[i / kLaneTokens][i % kLaneTokens] = LoadBits(key + octet * stride);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < octets) ScoreOctet(first + i, bits[i], scores);
      }
    }
  }

  KVFFI_DEVICE void ScoreOctet(int octet, const uint4 (&bits)[kLaneTokens],
                               float (&scores)[kLaneTokens][R]) const {
    const Octet keys[kLaneTokens] = {Widen<Type>(bits[0]), Widen<Type>(bits[1])};
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const Octet query = LoadFloats(query_ + (octet * R + r) * kOctet);
#pragma unroll
      for (int t = 0; t < kLaneTokens; ++t) AddProducts(scores[t][r], query, keys[t]);
    }
  }

  // `keep` is what remains of earlier tiles' weights under the new maximum.
  KVFFI_DEVICE void Weigh(const uint16_t* const (&keys)[kLaneTokens],
                          float (&scores)[kLaneTokens][R], float (&keep)[R]) {
#pragma unroll
    for (int r = 0; r < R; ++r) {
      float max = max_[r];
#pragma unroll
      for (int t = 0; t < kLaneTokens; ++t) {
        if (keys[t] == nullptr) scores[t][r] = -INFINITY;
        max = fmaxf(max, scores[t][r]);
      }
#pragma unroll
      for (int step = 1; step < kWarpSize; step *= 2) {
        max = fmaxf(max, __shfl_xor_sync(kAllLanes, max, step));
      }
      keep[r] = exp2f(max_[r] - max);
      max_[r] = max;
      sum_[r] *= keep[r];
#pragma unroll
      for (int t = 0; t < kLaneTokens; ++t) {
        const float weight = exp2f(scores[t][r] - max);
        memory_.weights[r][t * kWarpSize + Lane()] = weight;
        sum_[r] += weight;
      }
    }
  }

  // Eight tokens of one channel, with zeros for a token or a channel that is not there.
  KVFFI_DEVICE uint4 LoadValues(int token, int channel) const {
    const Pages& pages = job_.pages;
    const bool exists = channel < pages.head_size;
    const int64_t row = int64_t{channel} * pages.block_size;
    const int64_t* starts = memory_.value_starts + token;
    if constexpr (kWholeOctets) {
      // In this form it compiles to a predicated load, with no branch between a batch's loads.
      const int64_t start = starts[0];
      uint4 bits = {};
      if (exists && start != kAbsent) bits = LoadBits(pages.values + row + start);
      return bits;
    } else {
      const auto one = [&](int i) -> uint32_t {
        return exists && starts[i] != kAbsent ? pages.values[row + starts[i]] : 0;
      };
      const auto two = [&](int i) { return one(i) | one(i + 1) << 16; };
      return {two(0), two(2), two(4), two(6)};
    }
  }

  KVFFI_DEVICE void AddOctet(int token, int count, uint4 (&bits)[kLaneChannels],
                             float (&sums)[kLaneChannels][R]) const {
    if (token + kOctet > count) {
#pragma unroll
      for (uint4& channel : bits) channel = KeepFirst(channel, count - token);
    }
    Octet values[kLaneChannels];
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) values[c] = Widen<Type>(bits[c]);
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const Octet weights = LoadFloats(memory_.weights[r] + token);
#pragma unroll
      for (int c = 0; c < kLaneChannels; ++c) AddProducts(sums[c][r], weights, values[c]);
    }
  }

  KVFFI_DEVICE void AddValues(int first_channel, int count, const float (&keep)[R]) {
    constexpr int kBatch = kWholeOctets ? 2 : 1;
    constexpr int kTokenStep = 2 * kOctet;
    const int odd = Lane() % 2;
    const int channel = first_channel + Lane() / 2;
    float sums[kLaneChannels][R] = {};
#pragma unroll 1
    for (int token = odd * kOctet; token < count; token += kBatch * kTokenStep) {
      uint4 bits[kBatch][kLaneChannels];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
#pragma unroll
        for (int c = 0; c < kLaneChannels; ++c) {
          bits[i][c] = LoadValues(token + i * kTokenStep, channel + c * kChannelStep);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) AddOctet(token + i * kTokenStep, count, bits[i], sums);
    }
    // Two neighbours hold halves of the same sums. Each completes every other one.
#pragma unroll
    for (int c = 0; c < kLaneChannels; c += 2) {
      const int own_channel = channel + (c + odd) * kChannelStep;
#pragma unroll
      for (int r = 0; r < R; ++r) {
        const float own = odd ? sums[c + 1][r] : sums[c][r];
        const float other = __shfl_xor_sync(kAllLanes, odd ? sums[c][r] : sums[c + 1][r], 1);
        if (own_channel >= job_.pages.head_size) continue;
        float& out = memory_.out()[r * job_.pages.head_size + own_channel];
        out = out * keep[r] + (own + other);
      }
    }
  }

  const Attention& job_;
  const int64_t seq_;
  const int64_t head_;
  const float* const query_;
  WarpMemory<R>& memory_;
  float max_[R];  // the same in all lanes
  float sum_[R];  // over this lane's tokens
};

}  // namespace kvffi::cuda::vllm
