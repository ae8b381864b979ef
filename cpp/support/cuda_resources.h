// CUDA's memory, events and streams as objects that own them. Each is made on the current GPU.
#pragma once

#include <algorithm>
#include <memory>

#include "support/cuda.h"

namespace kvffi::cuda {

// Lets go on the GPU that made the resource, whichever is current by then.
struct Release {
  Status (*Api::*release)(void*) = nullptr;
  int device = 0;

  void operator()(void* resource) const noexcept;
};

using Resource = std::unique_ptr<void, Release>;

Resource NewEvent();
Resource NewStream();

enum class Memory : uint8_t { kDevice, kPinned };

Resource Allocate(Memory memory, int64_t bytes);

// Its content is unspecified. Destroying one waits for the work that is queued on the GPU.
template <Memory kMemory>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t bytes) : data_(Allocate(kMemory, bytes)), size_(bytes) {}

  std::byte* data() const { return static_cast<std::byte*>(data_.get()); }
  int64_t size() const { return size_; }

  // Growing loses the content. It leaves room to spare, so that steady work allocates nothing.
  void Reserve(int64_t bytes) {
    if (bytes > size_) *this = Buffer(std::max(bytes, size_ + size_ / 2));
  }

 private:
  Resource data_;
  int64_t size_ = 0;
};

using DeviceBuffer = Buffer<Memory::kDevice>;
using PinnedBuffer = Buffer<Memory::kPinned>;

}  // namespace kvffi::cuda
