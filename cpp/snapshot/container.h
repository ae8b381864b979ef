// The container of everything that kvffi stores: safetensors, with a format version and checksums
// over every byte. docs/formats.md specifies it.
#pragma once

#include <dlpack/dlpack.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "support/crc32c.h"
#include "support/error.h"
#include "support/file.h"

namespace kvffi {

inline constexpr int64_t kFormatVersion = 3;  // the latest that can be read
inline constexpr int64_t kMaxHeaderBytes = int64_t{32} << 20;

// The types of safetensors that kvffi reads and writes, by their names there.
struct TensorType {
  std::string_view name;
  DLDataType type;
};
inline constexpr TensorType kTensorTypes[] = {
    {"BOOL", {kDLBool, 8, 1}},  {"U8", {kDLUInt, 8, 1}},      {"I8", {kDLInt, 8, 1}},
    {"U16", {kDLUInt, 16, 1}},  {"I16", {kDLInt, 16, 1}},     {"U32", {kDLUInt, 32, 1}},
    {"I32", {kDLInt, 32, 1}},   {"U64", {kDLUInt, 64, 1}},    {"I64", {kDLInt, 64, 1}},
    {"F16", {kDLFloat, 16, 1}}, {"BF16", {kDLBfloat, 16, 1}}, {"F32", {kDLFloat, 32, 1}},
    {"F64", {kDLFloat, 64, 1}}};

struct TensorEntry {
  std::string name;
  std::string dtype;  // as safetensors names it: "F16", "U8", ...
  std::vector<int64_t> shape;
  int64_t offset;  // within the data
  int64_t bytes;
};

struct Manifest {
  std::map<std::string, std::string> metadata;
  std::vector<TensorEntry> tensors;  // in the order of their data
  int format_version = 1;            // to write: the oldest that has all these fields

  int64_t data_bytes() const {
    return tensors.empty() ? 0 : tensors.back().offset + tensors.back().bytes;
  }
  bool HasFieldStarting(const std::string& start) const {
    const auto first = metadata.lower_bound(start);
    return first != metadata.end() && first->first.starts_with(start);
  }
  // Raises TypeError if safetensors has no such name or type.
  void AddTensor(std::string name, DLDataType dtype, std::vector<int64_t> shape);
  const TensorEntry* FindTensor(std::string_view name) const;
};

class SnapshotWriter {
 public:
  explicit SnapshotWriter(Manifest manifest);

  const Manifest& manifest() const { return manifest_; }
  int64_t total_bytes() const { return std::ssize(header_) + manifest_.data_bytes(); }

  // From any thread. Each byte of each tensor must be written once, and then the header.
  void Write(Sink& sink, const TensorEntry& tensor, int64_t offset,
             std::span<const std::byte> bytes);
  void WriteHeader(Sink& sink);

 private:
  Manifest manifest_;
  std::string header_;
  Crc32c crc_;
};

class SnapshotReader {
 public:
  // Checks the header, and that its tensors cover the rest exactly. `name` is for errors.
  SnapshotReader(const Source& source, std::string name);

  const Manifest& manifest() const { return manifest_; }

  bool Has(const std::string& field) const { return manifest_.metadata.contains(field); }
  std::string_view TextOr(const std::string& field, std::string_view fallback) const {
    return Has(field) ? Text(field) : fallback;
  }
  // These raise SnapshotError if the field is missing, or not such a number.
  const std::string& Text(const std::string& field) const;
  int64_t Integer(const std::string& field, int64_t low, int64_t high) const;

  // From any thread. Nothing read may be trusted until Verify has passed, which needs each byte of
  // each tensor to have been read once.
  void Read(const TensorEntry& tensor, int64_t offset, std::span<std::byte> target);
  void ReadAndDiscardAll();
  void Verify() const;

  template <typename... Parts>
  [[noreturn]] void Refuse(const Parts&... parts) const {
    Fail(Error::kSnapshot, name_, " ", parts...);
  }

 private:
  std::string ReadHeader() const;
  Manifest Parse(const std::string& header) const;
  void CheckHeader(std::string header) const;

  const Source& source_;
  const std::string name_;
  Manifest manifest_;
  int64_t data_start_;
  std::unique_ptr<Crc32c> crc_;
};

}  // namespace kvffi
