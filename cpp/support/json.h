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

// `text` as a JSON string, quotes included.
std::string JsonString(std::string_view text);

}  // namespace kvffi
