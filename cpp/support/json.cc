#include "support/json.h"

namespace kvffi {
namespace {

// The parser recurses, so this is checked before it runs.
bool TooDeep(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size() && depth <= kMaxJsonDepth; ++i) {
    const char c = text[i];
    if (c == '"') in_string = !in_string;
    if (in_string && c == '\\') ++i;
    if (!in_string && (c == '{' || c == '[')) ++depth;
    if (!in_string && (c == '}' || c == ']') && depth > 0) --depth;
  }
  return depth > kMaxJsonDepth;
}

}  // namespace

json::Object ParseJsonObject(std::string_view text, Error error, std::string_view what) {
  if (!IsUtf8(text)) Fail(error, what, " is not UTF-8");
  if (TooDeep(text)) Fail(error, what, " nests deeper than ", kMaxJsonDepth, " levels");
  tvm::ffi::String problem;
  const json::Value value = json::Parse(tvm::ffi::String(text.data(), text.size()), &problem);
  const auto object = value.as<json::Object>();
  if (!problem.empty()) Fail(error, what, " is not valid JSON: ", Quote(std::string(problem)));
  if (!object) Fail(error, what, " is not a JSON object");
  return *object;
}

JsonObject::JsonObject(std::string source, const json::Value& value) : source_(std::move(source)) {
  const auto fields = value.as<json::Object>();
  if (!fields) Fail(Error::kValue, source_, " has something else where a JSON object belongs");
  fields_ = *fields;
}

JsonObject JsonObject::Parse(std::string source, std::string_view text) {
  const json::Object fields = ParseJsonObject(text, Error::kValue, source);
  return {std::move(source), fields};
}

std::string JsonString(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    constexpr std::string_view kDigits = "0123456789abcdef";
    if (static_cast<unsigned char>(c) < 0x20) {
      quoted += {'\\', 'u', '0', '0', kDigits[c >> 4], kDigits[c & 15]};
      continue;
    }
    if (c == '"' || c == '\\') quoted += '\\';
    quoted += c;
  }
  return quoted + '"';
}

}  // namespace kvffi
