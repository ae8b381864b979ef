// Parsing JSON that may be damaged or hostile.
#pragma once

#include <tvm/ffi/extra/json.h>

#include <string_view>

#include "support/error.h"

namespace kvffi {

namespace json = tvm::ffi::json;

inline constexpr int kMaxJsonDepth = 16;

// Raises `error`, naming `what`, unless `text` is an object of at most kMaxJsonDepth levels.
json::Object ParseJsonObject(std::string_view text, Error error, std::string_view what);

// A JSON object whose errors say where it came from.
class JsonObject {
 public:
  JsonObject(std::string source, const json::Value& value);
  static JsonObject Parse(std::string source, std::string_view text);

  template <typename T>
  T Get(const char* key) const {
    const auto value = fields_.Get(tvm::ffi::String(key));
    const auto result = value ? value->try_cast<T>() : std::nullopt;
    if (!result) Fail(Error::kValue, source_, " lacks a valid \"", key, "\"");
    return *result;
  }

  template <typename T>
  T Get(const char* key, T fallback) const {
    const auto value = fields_.Get(tvm::ffi::String(key));
    return !value || *value == nullptr ? fallback : Get<T>(key);
  }

 private:
  std::string source_;
  json::Object fields_;
};

// `text` as a JSON string, quotes included.
std::string JsonString(std::string_view text);

}  // namespace kvffi
