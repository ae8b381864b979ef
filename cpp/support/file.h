// Bytes in a file or in memory, which several threads read or write at given offsets.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace kvffi {

class Source {
 public:
  virtual ~Source() = default;
  virtual int64_t size() const = 0;
  // Returns false if the bytes end too early.
  virtual bool Read(int64_t offset, std::span<std::byte> target) const = 0;
};

class Sink {
 public:
  virtual ~Sink() = default;
  virtual void Write(int64_t offset, std::span<const std::byte> bytes) = 0;
};

class MemorySource final : public Source {
 public:
  explicit MemorySource(std::span<const std::byte> bytes) : bytes_(bytes) {}
  int64_t size() const override { return std::ssize(bytes_); }
  bool Read(int64_t offset, std::span<std::byte> target) const override;

 private:
  std::span<const std::byte> bytes_;
};

class MemorySink final : public Sink {
 public:
  explicit MemorySink(std::byte* data) : data_(data) {}
  void Write(int64_t offset, std::span<const std::byte> bytes) override;

 private:
  std::byte* data_;
};

// Closes a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  int number = -1;
};

class InputFile final : public Source {
 public:
  explicit InputFile(const std::string& path);
  int64_t size() const override { return size_; }
  bool Read(int64_t offset, std::span<std::byte> target) const override;

 private:
  std::string path_;
  Descriptor file_;
  int64_t size_;
};

// A file that only its owner can read, and that takes the place of `path` whole or not at all.
class AtomicFile final : public Sink {
 public:
  explicit AtomicFile(const std::string& path);
  ~AtomicFile() override;

  void Write(int64_t offset, std::span<const std::byte> bytes) override;
  // Optional. It makes writing quicker, and finds a full disk early.
  void Reserve(int64_t bytes);
  // With `durable`, it is on the disk when this returns.
  void Commit(bool durable);

 private:
  [[noreturn]] void FailWithErrno() const;

  std::string path_;
  std::string name_;       // within the folder
  std::string temporary_;  // empty while the file has no name
  Descriptor folder_;
  Descriptor file_;
};

}  // namespace kvffi
