#include "support/error.h"

#include <tvm/ffi/error.h>

#include <array>
#include <locale>
#include <system_error>

namespace kvffi {
namespace {

// Bytes in the UTF-8 character that starts `text`, or 0 if none does.
size_t CharacterSize(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return 1;
  const size_t size = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
  if (lead < 0xC2 || lead > 0xF4 || size > text.size()) return 0;
  uint32_t code = lead & (0x7FU >> size);
  for (size_t i = 1; i < size; ++i) {
    const auto next = static_cast<unsigned char>(text[i]);
    if ((next & 0xC0) != 0x80) return 0;
    code = code << 6 | (next & 0x3FU);
  }
  const bool overlong = (size == 3 && code < 0x800) || (size == 4 && code < 0x10000);
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  return overlong || surrogate || code > 0x10FFFF ? 0 : size;
}

}  // namespace

// No backtrace: taking one costs milliseconds, and a full cache is an everyday event.
void Throw(Error kind, const std::string& message) {
  constexpr std::array kNames = {"ValueError",    "TypeError",    "KeyError",
                                 "MemoryError",   "RuntimeError", "CacheFullError",
                                 "SnapshotError", "InternalError"};  // as in Error
  static_assert(kNames.size() == static_cast<size_t>(Error::kInternal) + 1);
  throw tvm::ffi::Error(kNames[static_cast<size_t>(kind)], message, "");
}

void ThrowOSError(int error_number, const std::string& what) {
  const std::string reason = std::generic_category().message(error_number);
  throw tvm::ffi::Error("kvffi.OSError", Concat("[Errno ", error_number, "] ", what, ": ", reason),
                        "");
}

std::string Quote(std::string_view text) {
  std::string quoted = "\"";
  while (!text.empty()) {
    const auto lead = static_cast<unsigned char>(text[0]);
    const size_t size = CharacterSize(text);
    const bool c1_control = size == 2 && lead == 0xC2 && static_cast<unsigned char>(text[1]) < 0xA0;
    if (size == 0 || lead < 0x20 || lead == 0x7F || c1_control) {
      constexpr std::string_view kDigits = "0123456789abcdef";
      quoted += {'\\', 'x', kDigits[lead >> 4], kDigits[lead & 15]};
      text.remove_prefix(1);
    } else {
      quoted += text.substr(0, size);
      text.remove_prefix(size);
    }
  }
  return quoted + '"';
}

std::string PlainWord(std::string_view text) {
  std::string word;
  for (const char c : text) {
    if (std::isspace(c, std::locale::classic())) continue;
    word += std::tolower(c, std::locale::classic());
  }
  return word;
}

bool IsUtf8(std::string_view text) {
  while (!text.empty()) {
    const size_t size = CharacterSize(text);
    if (size == 0) return false;
    text.remove_prefix(size);
  }
  return true;
}

int64_t CheckRange(std::string_view name, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return value;
  if (high == INT64_MAX) Fail(Error::kValue, name, " must be at least ", low, ", but is ", value);
  Fail(Error::kValue, name, " must be from ", low, " to ", high, ", but is ", value);
}

int64_t CheckedProduct(std::initializer_list<int64_t> sizes) {
  int64_t product = 1;
  for (const int64_t size : sizes) {
    if (__builtin_mul_overflow(product, size, &product)) {
      Fail(Error::kMemory, "the requested size does not fit in 64 bits; ask for less");
    }
  }
  return product;
}

}  // namespace kvffi
