// Records in shared memory, as operands of the tensor cores.
//
// A record is a stack of *blocks* of 16 rows by 16 entries, and each is the right-hand side of a
// product as it stands: channels by tokens for keys, and tokens by channels for values. A Block is
// its four 8 x 8 matrices: top and bottom for entries 0 to 7, then for entries 8 to 15.
#pragma once

#include "backend/cuda/kernels/entries.cuh"
#include "backend/cuda/kernels/instructions.cuh"

namespace kvffi::cuda {

using Block = uint32_t[4];

constexpr int kBlockBytes = 512;  // of floats

// Where byte `at` of a float record lies in shared memory. The halves of four rows in eight change
// places, so that the eight rows of a matrix lie in different banks.
KVFFI_DEVICE int Swizzle(int at) { return at ^ (at >> 3 & 16); }

KVFFI_DEVICE uint16_t& SwizzledEntry(std::byte* record, int index) {
  return *reinterpret_cast<uint16_t*>(record + Swizzle(2 * index));
}

// What this lane passes to LoadMatrices, for a record's first block.
KVFFI_DEVICE const std::byte* LaneRow(const std::byte* record) {
  return record + Swizzle(Lane() % 16 * 32 + Lane() / 16 * 16);
}

// Reads a quantized record's codes as numbers from -2 to 2. Both types count as 8 bits, those of q4
// being the upper four, and a code c gives (c - 128) / 64, which either 16-bit type holds exactly.
template <typename Type>
class CodeReader {
 public:
  KVFFI_DEVICE explicit CodeReader(Dtype type)
      : bits_(CodeBits(type)),
        offset_(LineOffset(type, Lane() % 4 * 2) + Lane() / 4 * 4),
        rotation_(CodeShift(type, Lane() % 4 * 2) + bits_ - 8),
        mask_((0xFF00U >> bits_ & 0xFF) * 0x10001) {}

  // An entry is its number * step / 2 + offset + step, where step is its scale * reach.
  KVFFI_DEVICE float Reach(const QuantUnits& units) const {
    return units.scale * static_cast<float>(1 << (bits_ - 1));
  }

  KVFFI_DEVICE void Load(Block& numbers, const std::byte* record, int block) const {
    const std::byte* top = record + offset_ + block * 32 * bits_;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word =
          *reinterpret_cast<const uint32_t*>(top + i % 2 * 16 * bits_ + i / 2 * 32);
      numbers[i] = Center(__funnelshift_r(word, word, rotation_));
    }
  }

 private:
  // The codes become the last bits of a float whose last bit is worth 1 / 64.
  KVFFI_DEVICE uint32_t Center(uint32_t codes) const {
    if constexpr (Type::kType == Dtype::kFloat16) {
      constexpr uint32_t kSixteens = 0x4C004C00;
      constexpr uint32_t kMinusEighteens = 0xCC80CC80;
      return FmaPairs<Type>((codes & mask_) | kSixteens, Type::kOnes, kMinusEighteens);
    } else {
      // Only seven bits fit. The eighth decides whether to take 2 away again, or 4.
      constexpr uint32_t kTwos = 0x40004000;
      constexpr uint32_t kMinusTwos = 0xC000C000;
      return FmaPairs<Type>((codes & mask_ & 0x007F007F) | kTwos, Type::kOnes,
                            (~codes & 0x00800080) | kMinusTwos);
    }
  }

  const int bits_;
  const int offset_;
  const int rotation_;
  const uint32_t mask_;
};

// The scales of the two rows that a lane holds of a Block's top matrices, and of its bottom ones.
struct alignas(16) LaneScales {
  struct alignas(8) Pair {
    uint32_t factors;
    uint32_t centers;
  } top, bottom;
};

// A warp's copy of a record's scales and offsets, as 16-bit floats, in the order that its lanes
// read them. Each 16 scales have two sets of LaneScales: the second holds what the first's centers
// lost in rounding.
template <typename Type>
class ScaleTable {
 public:
  static constexpr int kBytesPerScale = 2 * 4 * sizeof(LaneScales) / 16;

  KVFFI_DEVICE explicit ScaleTable(LaneScales* memory) : memory_(memory) {}

  // A factor is scale * `factor`, and a center scale * `per_scale` + offset * `per_offset`.
  KVFFI_DEVICE void Fill(const QuantRecord& record, int count, float factor, float per_scale,
                         float per_offset) const {
    __syncwarp();  // all have read the last record's
    for (int pair = Lane(); pair < count / 2; pair += kWarpSize) {
      const short2 scales = reinterpret_cast<const short2*>(record.scales)[pair];
      const short2 offsets = reinterpret_cast<const short2*>(record.offsets)[pair];
      const float low = scales.x * per_scale + offsets.x * per_offset;
      const float high = scales.y * per_scale + offsets.y * per_offset;
      const uint32_t factors = PackPair<Type>(scales.x * factor, scales.y * factor);
      const uint32_t centers = PackPair<Type>(low, high);
      const uint32_t rests =
          PackPair<Type>(low - Type::Widen(centers), high - Type::Widen(centers >> 16));
      LaneScales* own = memory_ + pair / 8 * 8 + pair % 4;
      (pair % 8 < 4 ? own[0].top : own[0].bottom) = {factors, centers};
      (pair % 8 < 4 ? own[4].top : own[4].bottom) = {factors, rests};
    }
    __syncwarp();
  }

  KVFFI_DEVICE LaneScales Load(int sixteen, bool rests) const {
    return memory_[sixteen * 8 + (rests ? 4 : 0) + Lane() % 4];
  }

 private:
  LaneScales* const memory_;
};

}  // namespace kvffi::cuda
