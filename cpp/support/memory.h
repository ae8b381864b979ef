// Memory that is committed as it is used.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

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

// An array of plain data in a LazyBuffer. Its elements start as zeros and never move.
template <typename T>
class LazyArray {
 public:
  explicit LazyArray(int64_t count) : bytes_(count * static_cast<int64_t>(sizeof(T))) {}

  T* data() const { return bytes_.as<T>(); }
  T& operator[](int64_t index) const { return data()[index]; }
  void Discard() const { bytes_.Discard(0, bytes_.size()); }

 private:
  LazyBuffer bytes_;
};

// Makes room, so that growing to `size` cannot fail. Like push_back, it doubles.
template <typename T>
void ReserveFor(std::vector<T>& values, size_t size) {
  if (size > values.capacity()) values.reserve(std::max(size, 2 * values.capacity()));
}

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

  void FreeIfOver(int64_t bytes) {
    if (buffer_.size() > bytes) buffer_ = {};
  }

 private:
  LazyBuffer buffer_;
};

}  // namespace kvffi
