#include "snapshot/container.h"

#include <tvm/ffi/dtype.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <iomanip>

#include "support/json.h"
#include "support/memory.h"
#include "support/numbers.h"
#include "support/per_thread.h"
#include "support/threads.h"

namespace kvffi {
namespace {

static_assert(std::endian::native == std::endian::little, "snapshots are little-endian");

constexpr int64_t kLengthBytes = 8;
constexpr std::string_view kBlankCrc = "00000000";

// 0 for a type that safetensors does not have.
int64_t BytesOfType(std::string_view dtype) {
  // A model's weights may have these two. Such a file is no snapshot, but is not damaged either.
  if (dtype == "F8_E4M3" || dtype == "F8_E5M2") return 1;
  const auto* found = std::ranges::find(kTensorTypes, dtype, &TensorType::name);
  return found == std::end(kTensorTypes) ? 0 : found->type.bits / 8;
}

// -1 if the type is unknown, or a size is negative or too large.
int64_t BytesOf(const TensorEntry& tensor) {
  int64_t bytes = BytesOfType(tensor.dtype);
  if (bytes == 0) return -1;
  for (const int64_t size : tensor.shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) return -1;
  }
  return bytes;
}

std::string Hex(uint32_t value) { return Concat(std::hex, std::setw(8), std::setfill('0'), value); }

std::string CrcOf(const std::string& text) {
  Crc32c crc(std::ssize(text));
  crc.Add(0, std::as_bytes(std::span(text)));
  return Hex(crc.value());
}

// Replaces a checksum's digits, and returns the old ones. The checksums lead the header, so no text
// of a user's can be mistaken for them.
std::string SwapDigits(std::string& header, std::string_view field, std::string_view digits) {
  const std::string key = Concat('"', field, "\":\"");
  const size_t at = header.find(key, kLengthBytes);
  if (at == std::string::npos || at + key.size() + digits.size() > header.size()) return "";
  std::string old = header.substr(at + key.size(), digits.size());
  header.replace(at + key.size(), digits.size(), digits);
  return old;
}

std::string HeaderOf(const Manifest& manifest) {
  std::string text =
      Concat(std::string(kLengthBytes, '\0'), R"({"__metadata__":{"header_crc32c":")", kBlankCrc,
             R"(","data_crc32c":")", kBlankCrc, R"(","format":"kvffi","format_version":")",
             manifest.format_version, '"');
  for (const auto& [field, value] : manifest.metadata) {
    if (!IsUtf8(value)) Fail(Error::kValue, field, " must be UTF-8 text, but is ", Quote(value));
    text += "," + JsonString(field) + ":" + JsonString(value);
  }
  text += '}';
  for (const TensorEntry& tensor : manifest.tensors) {
    std::string shape;
    for (const int64_t size : tensor.shape) shape += Concat(shape.empty() ? "" : ",", size);
    text += Concat(",", JsonString(tensor.name), R"(:{"dtype":")", tensor.dtype, R"(","shape":[)",
                   shape, R"(],"data_offsets":[)", tensor.offset, ",", tensor.offset + tensor.bytes,
                   "]}");
  }
  text += '}';
  text.resize(RoundUp(std::ssize(text), 64), ' ');
  const int64_t length = std::ssize(text) - kLengthBytes;
  if (length > kMaxHeaderBytes) {
    Fail(Error::kValue, "the snapshot's header would take ", length, " bytes, but the limit is ",
         kMaxHeaderBytes, "; pass fewer tokens");
  }
  std::memcpy(text.data(), &length, kLengthBytes);
  return text;
}

std::optional<std::vector<int64_t>> Integers(const json::Object& object, const char* field) {
  const auto array = object.Get(field).value_or(json::Value()).as<json::Array>();
  if (!array) return std::nullopt;
  std::vector<int64_t> values;
  for (const json::Value& value : *array) {
    values.push_back(value.as<int64_t>().value_or(-1));
    if (values.back() < 0) return std::nullopt;
  }
  return values;
}

std::optional<TensorEntry> ParseTensor(std::string name, const json::Value& value) {
  const auto object = value.as<json::Object>();
  if (!object) return std::nullopt;
  const auto dtype = object->Get("dtype").value_or(json::Value()).as<tvm::ffi::String>();
  const auto shape = Integers(*object, "shape");
  const auto range = Integers(*object, "data_offsets");
  if (!dtype || !shape || !range || range->size() != 2) return std::nullopt;
  TensorEntry tensor = {std::move(name), *dtype, *shape, (*range)[0], (*range)[1] - (*range)[0]};
  if (tensor.bytes < 0 || BytesOf(tensor) != tensor.bytes) return std::nullopt;
  return tensor;
}

}  // namespace

void Manifest::AddTensor(std::string name, DLDataType dtype, std::vector<int64_t> shape) {
  const auto* type =
      std::ranges::find_if(kTensorTypes, [&](const auto& known) { return known.type == dtype; });
  if (type == std::end(kTensorTypes) || !IsUtf8(name)) {
    Fail(Error::kType, "safetensors cannot hold the name or type of ", Quote(name));
  }
  TensorEntry tensor = {std::move(name), std::string(type->name), std::move(shape), data_bytes(),
                        0};
  tensor.bytes = BytesOf(tensor);
  if (tensor.bytes < 0 || tensor.bytes > INT64_MAX / 2 - tensor.offset) {
    Fail(Error::kSnapshot, "a snapshot cannot hold tensor ", Quote(tensor.name), " of type ",
         tensor.dtype);
  }
  tensors.push_back(std::move(tensor));
}

const TensorEntry* Manifest::FindTensor(std::string_view name) const {
  const auto found = std::ranges::find(tensors, name, &TensorEntry::name);
  return found == tensors.end() ? nullptr : &*found;
}

SnapshotWriter::SnapshotWriter(Manifest manifest)
    : manifest_(std::move(manifest)), header_(HeaderOf(manifest_)), crc_(manifest_.data_bytes()) {}

void SnapshotWriter::Write(Sink& sink, const TensorEntry& tensor, int64_t offset,
                           std::span<const std::byte> bytes) {
  crc_.Add(tensor.offset + offset, bytes);
  sink.Write(std::ssize(header_) + tensor.offset + offset, bytes);
}

void SnapshotWriter::WriteHeader(Sink& sink) {
  if (!crc_.complete()) Fail(Error::kInternal, "a snapshot's data was not all written");
  SwapDigits(header_, "data_crc32c", Hex(crc_.value()));
  SwapDigits(header_, "header_crc32c", CrcOf(header_));
  sink.Write(0, std::as_bytes(std::span(header_)));
}

SnapshotReader::SnapshotReader(const Source& source, std::string name)
    : source_(source), name_(std::move(name)) {
  std::string header = ReadHeader();
  data_start_ = std::ssize(header);
  manifest_ = Parse(header);
  CheckHeader(std::move(header));
  int64_t covered = 0;
  for (const TensorEntry& tensor : manifest_.tensors) {
    if (tensor.offset != covered) Refuse("is damaged: its tensors overlap or leave a gap");
    covered += tensor.bytes;
  }
  if (covered != source.size() - data_start_) {
    Refuse("is damaged: its header describes ", covered, " bytes of data, but it holds ",
           source.size() - data_start_);
  }
  crc_ = std::make_unique<Crc32c>(covered);
}

std::string SnapshotReader::ReadHeader() const {
  uint64_t length = 0;
  if (!source_.Read(0, std::as_writable_bytes(std::span(&length, 1)))) {
    Refuse("is too short to be a snapshot: it has ", source_.size(), " bytes");
  }
  if (length > kMaxHeaderBytes || static_cast<int64_t>(length) > source_.size() - kLengthBytes) {
    Refuse("is damaged or not a snapshot: it has ", source_.size(),
           " bytes and claims a header of ", length, ", where the limit is ", kMaxHeaderBytes);
  }
  std::string header(kLengthBytes + length, '\0');
  if (!source_.Read(0, std::as_writable_bytes(std::span(header)))) Refuse("was cut short");
  return header;
}

Manifest SnapshotReader::Parse(const std::string& header) const {
  const json::Object object =
      ParseJsonObject(std::string_view(header).substr(kLengthBytes), Error::kSnapshot,
                      name_ + " is damaged or not a snapshot: its header");
  Manifest manifest;
  for (const auto& [key, value] : object) {
    const auto name = key.cast<std::string>();
    if (const auto fields = value.as<json::Object>(); fields && name == "__metadata__") {
      for (const auto& [field, text] : *fields) {
        if (!text.as<tvm::ffi::String>()) Refuse("is damaged: its metadata is not all text");
        manifest.metadata[field.cast<std::string>()] = text.cast<std::string>();
      }
    } else if (std::optional<TensorEntry> tensor = ParseTensor(name, value)) {
      manifest.tensors.push_back(*std::move(tensor));
    } else {
      Refuse("is damaged: tensor ", Quote(name), " is not described properly");
    }
  }
  std::ranges::sort(manifest.tensors, {}, [](const TensorEntry& tensor) {
    return std::pair(tensor.offset, tensor.bytes);
  });
  return manifest;
}

// Checks the version first, since a later one may compute its checksums in another way.
void SnapshotReader::CheckHeader(std::string header) const {
  if (TextOr("format", "") != "kvffi") Refuse("is not a kvffi snapshot");
  if (const int64_t version = Integer("format_version", 1, INT64_MAX); version > kFormatVersion) {
    Refuse("has format version ", version, ", but this kvffi reads up to version ", kFormatVersion,
           "; upgrade kvffi");
  }
  const std::string claimed = SwapDigits(header, "header_crc32c", kBlankCrc);
  if (claimed != CrcOf(header)) Refuse("is damaged: its header does not match its checksum");
}

const std::string& SnapshotReader::Text(const std::string& field) const {
  const auto found = manifest_.metadata.find(field);
  if (found == manifest_.metadata.end()) Refuse("is damaged or of another kind: it has no ", field);
  return found->second;
}

int64_t SnapshotReader::Integer(const std::string& field, int64_t low, int64_t high) const {
  const std::string& text = Text(field);
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < low || value > high) {
    Refuse("is damaged: its ", field, " is ", Quote(text.substr(0, 40)));
  }
  return value;
}

void SnapshotReader::Read(const TensorEntry& tensor, int64_t offset, std::span<std::byte> target) {
  if (!source_.Read(data_start_ + tensor.offset + offset, target)) Refuse("was cut short");
  crc_->Add(tensor.offset + offset, target);
}

void SnapshotReader::ReadAndDiscardAll() {
  for (const TensorEntry& tensor : manifest_.tensors) {
    ParallelRanges(tensor.bytes, int64_t{256} << 10, [&](int64_t begin, int64_t end) {
      thread_local PerThread<Scratch> scratch;
      Read(tensor, begin, {scratch->Get<std::byte>(end - begin), static_cast<size_t>(end - begin)});
    });
  }
}

void SnapshotReader::Verify() const {
  if (!crc_->complete()) Fail(Error::kInternal, "a snapshot's data was not all read");
  if (Hex(crc_->value()) != Text("data_crc32c"))
    Refuse("is damaged: its data does not match its checksum");
}

}  // namespace kvffi
