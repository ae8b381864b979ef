// Errors that cross the FFI as the Python exception of the same name.
#pragma once

#include <cstdint>
#include <sstream>
#include <string>
#include <string_view>

namespace kvffi {

enum class Error {
  kValue,
  kType,
  kKey,
  kMemory,
  kRuntime,  // a call out of order
  kCacheFull,
  kSnapshot,
  kInternal,  // our bug
};

[[noreturn]] void Throw(Error kind, const std::string& message);

// Raises the OSError subclass that fits `error_number`.
[[noreturn]] void ThrowOSError(int error_number, const std::string& what);

template <typename... Parts>
std::string Concat(const Parts&... parts) {
  std::ostringstream text;
  text.exceptions(std::ios::badbit);  // or a failed allocation would silently cut the text short
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Fail(Error kind, const Parts&... parts) {
  Throw(kind, Concat(parts...));
}

// A user's text in quotes, with control characters and invalid UTF-8 escaped.
std::string Quote(std::string_view text);

bool IsUtf8(std::string_view text);

// A name that a user typed, in lower case and without white space.
std::string PlainWord(std::string_view text);

// Returns `value`, or raises ValueError unless low <= value <= high.
int64_t CheckRange(std::string_view name, int64_t value, int64_t low, int64_t high);

// The product of non-negative sizes; raises MemoryError on overflow.
int64_t CheckedProduct(std::initializer_list<int64_t> sizes);

}  // namespace kvffi
