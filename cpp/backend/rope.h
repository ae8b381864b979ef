// The rotary embedding of a cache.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/rows.h"

namespace kvffi {

// In TVM's order.
enum class RopeMode : uint8_t {
  kNone,
  kNormal,  // keys are rotated once, before they are stored
  kInline,  // keys are stored as they come, and rotated by their index whenever they are read
};

const char* RopeModeName(RopeMode mode);

// How one channel turns toward its partner. Under TVM's YaRN, partners differ by more than sign.
struct Frequency {
  uint64_t turns;  // for each position, in units of 2^-64, so that whole turns overflow away
  float gain;      // a factor on the result
};

// How positions turn queries and keys.
class Rotation {
 public:
  virtual ~Rotation() = default;

  // For each position, writes shape.dim cosines and then as many sines.
  virtual void Tabulate(std::span<const int32_t> positions, float* table) = 0;

  // A rotation that no table describes does the work itself: it points `q` and `k` to rotated
  // copies, which last until its next call, and returns true.
  virtual bool TryRotateDirectly(std::span<const int32_t> /*positions*/, HeadRows& /*q*/,
                                 HeadRows& /*k*/) {
    return false;
  }

  // Whether a step of this many tokens turns otherwise than a single token does, as longrope's
  // does. Like TryRotateDirectly, this ends the life of that call's earlier copies.
  virtual bool TakesLongFactors(int64_t /*num_tokens*/) { return false; }
  // Whether that call would have to run the rotation to find out.
  virtual bool MustProbe(int64_t /*num_tokens*/) const { return false; }

  // For a device that computes its own sines: each channel's frequency in a step of this many
  // tokens. Empty if frequencies do not describe the rotation.
  virtual std::vector<Frequency> Frequencies(int64_t num_tokens);

  RopeShape shape = {};
  double theta = 0;  // 0 if the frequencies were given one by one
  double scale = 1;
  // What it makes of a fixed vector at a fixed position. This tells apart what theta and scale do
  // not: frequency scaling that was compiled into a model, for one.
  std::vector<float> signature;
};

inline constexpr int32_t kSignaturePosition = 1000;

// Channel pair i turns by position * scale * frequencies[i]. With none given, they follow from
// theta.
std::unique_ptr<Rotation> MakeRotation(int64_t head_dim, RopeShape shape, double theta,
                                       double scale, std::vector<double> frequencies);

struct Rope {
  RopeMode mode = RopeMode::kNone;
  std::shared_ptr<Rotation> rotation = {};  // null if the mode is kNone
};

}  // namespace kvffi
