// Sends plans to the GPU through a ring of pinned buffers, so that the host can run ahead of it.
#pragma once

#include <array>

#include "support/cuda_resources.h"

namespace kvffi::cuda {

class Uploader {
 public:
  explicit Uploader(int64_t usual_bytes) {
    for (Slot& slot : slots_) slot = {PinnedBuffer(usual_bytes), NewEvent()};
  }

  // fill(data) writes the bytes. The host waits only if all the ring's uploads are still queued.
  template <typename Fill>
  void Send(const Scope& gpu, std::byte* target, int64_t bytes, const Fill& fill) {
    auto& [buffer, sent] = slots_[next_++ % slots_.size()];
    bool pending = false;
    gpu.Check(gpu.api().is_pending(sent.get(), &pending));
    if (pending) gpu.Check(gpu.api().wait_event(sent.get()));
    buffer.Reserve(bytes);
    fill(buffer.data());
    gpu.Queue(&Api::copy, target, buffer.data(), bytes);
    gpu.Queue(&Api::record, sent.get());
  }

 private:
  struct Slot {
    PinnedBuffer buffer;
    Resource sent;
  };

  std::array<Slot, 16> slots_;
  size_t next_ = 0;
};

}  // namespace kvffi::cuda
