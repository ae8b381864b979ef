// CRC-32C (Castagnoli) of bytes that arrive in pieces, in any order and from any thread.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

namespace kvffi {

class Crc32c {
 public:
  explicit Crc32c(int64_t total_bytes);

  void Add(int64_t offset, std::span<const std::byte> piece);

  // Meaningful once every byte has been added exactly once.
  uint32_t value() const { return ~sum_; }
  bool complete() const { return added_ == total_; }

 private:
  const int64_t total_;
  std::atomic<uint32_t> sum_;
  std::atomic<int64_t> added_ = 0;
};

}  // namespace kvffi
