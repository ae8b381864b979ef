// Memory that is committed as it is used.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

namespace kvffi {

// Zeroed, page-aligned memory that costs nothing until it is written.
class LazyBuffer {
 public:
  LazyBuffer() = default;
  explicit LazyBuffer(int64_t bytes);
  LazyBuffer(LazyBuffer&& other) noexcept { *this = std::move(other); }
  LazyBuffer& operator=(LazyBuffer&& other) noexcept;
  ~LazyBuffer();

  std::byte* data() const { return data_; }
  int64_t size() const { return size_; }

  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data_);
  }

  // Gives the memory of a range back to the system. Its content is then unspecified.
  void Discard(int64_t offset, int64_t bytes) const;

 private:
  std::byte* data_ = nullptr;
  int64_t size_ = 0;
};

// A reusable buffer that only grows, so that steady work allocates nothing.
class Scratch {
 public:
  // The content is unspecified, and earlier results of Get are invalid.
  template <typename T>
  T* Get(int64_t count) {
    const int64_t bytes = count * static_cast<int64_t>(sizeof(T));
    if (bytes > buffer_.size()) buffer_ = LazyBuffer(bytes + bytes / 2);
    return buffer_.as<T>();
  }

 private:
  LazyBuffer buffer_;
};

}  // namespace kvffi
