// The sines and cosines of a rotary embedding, as the kernels read them.
#pragma once

#include "backend/cpu/tile_stream.h"
#include "backend/rope.h"
#include "support/memory.h"

namespace kvffi {

class RopeTables {
 public:
  explicit RopeTables(Rope rope) : rope_(std::move(rope)) {}

  RopeMode mode() const { return rope_.mode; }
  Rotation& rotation() const { return *rope_.rotation; }

  // Computed once for each step, and shared by its layers.
  TokenRope ForStep(std::span<const int32_t> positions);
  void ForgetStep() noexcept {
    has_step_ = false;
    step_table_.FreeIfOver(int64_t{4} << 20);
  }
  // For keys with an index below `length`; none unless the mode is kInline.
  KeyRope ForKeys(int64_t length);

 private:
  Rope rope_;
  bool has_step_ = false;
  Scratch step_table_;
  int64_t num_positions_ = 0;
  std::vector<float> key_table_;
};

}  // namespace kvffi
