// The rotary embedding of a cache.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "attention/tile_stream.h"

namespace kvffi {

// In TVM's order.
enum class RopeMode : uint8_t {
  kNone,
  kNormal,  // keys are rotated once, before they are stored
  kInline,  // keys are stored as they come, and rotated by their index whenever they are read
};

const char* RopeModeName(RopeMode mode);

// How positions turn queries and keys.
class Rotation {
 public:
  virtual ~Rotation() = default;

  // Writes a row of a TokenRope's table for each position.
  virtual void Tabulate(std::span<const int32_t> positions, float* table) = 0;

  // A rotation that no table describes does the work itself: it points `q` and `k` to rotated
  // copies, which last until its next call, and returns true.
  virtual bool RotateItself(std::span<const int32_t> /*positions*/, HeadRows& /*q*/,
                            HeadRows& /*k*/) {
    return false;
  }

  // Whether a step of this many tokens turns otherwise than a single token does, as longrope's
  // does. Like RotateItself, this ends the life of that call's earlier copies.
  virtual bool TakesLongFactors(int64_t /*num_tokens*/) { return false; }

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

// Fills in the signature of a rotation that has a table.
void Sign(Rotation& rotation, int64_t head_dim);

// A rotation, and the tables that the kernels need of it.
class Rope {
 public:
  Rope() = default;
  Rope(RopeMode mode, std::unique_ptr<Rotation> rotation)
      : mode_(mode), rotation_(std::move(rotation)) {}

  RopeMode mode() const { return mode_; }
  Rotation& rotation() const { return *rotation_; }  // unless the mode is kNone
  bool TakesLongFactors(int64_t num_tokens) const {
    return rotation_ != nullptr && rotation_->TakesLongFactors(num_tokens);
  }

  // Computed once for each step, and shared by its layers.
  TokenRope ForStep(uint64_t step, std::span<const int32_t> positions);
  // For keys with an index below `length`; none unless the mode is kInline.
  KeyRope ForKeys(int64_t length);

 private:
  RopeMode mode_ = RopeMode::kNone;
  std::unique_ptr<Rotation> rotation_;
  uint64_t step_ = 0;
  std::vector<float> step_table_;
  int64_t num_positions_ = 0;
  std::vector<float> key_table_;
};

}  // namespace kvffi
