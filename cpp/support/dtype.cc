#include "support/dtype.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include "support/error.h"

namespace kvffi {
namespace {

// In the order of Dtype; the first spelling is the name.
constexpr std::array<std::array<const char*, 4>, 5> kSpellings = {{
    {"float16", "fp16", "f16", "half"},
    {"bfloat16", "bf16", "bfloat", "b16"},
    {"float32", "fp32", "f32", "single"},
    {"q8", "q8_0", "int8", "i8"},
    {"q4", "q4_0", "int4", "i4"},
}};

std::optional<Dtype> Find(std::string_view name) {
  std::string plain;
  for (const char c : name) {
    if (c != ' ') plain += c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  }
  for (size_t i = 0; i < kSpellings.size(); ++i) {
    if (std::ranges::find(kSpellings[i], plain) != kSpellings[i].end()) {
      return static_cast<Dtype>(i);
    }
  }
  return std::nullopt;
}

}  // namespace

const char* DtypeName(Dtype type) { return kSpellings[static_cast<size_t>(type)][0]; }

Dtype ParseFloatType(std::string_view argument, std::string_view name) {
  const std::optional<Dtype> type = Find(name);
  if (type && !IsQuantized(*type)) return *type;
  Fail(Error::kValue, argument, " must be float16, bfloat16 or float32, but is ", Quote(name));
}

Dtype ParseStorageType(std::string_view argument, std::string_view name) {
  if (const std::optional<Dtype> type = Find(name)) return *type;
  Fail(Error::kValue, argument, " must be float16, bfloat16, float32, q8 or q4, but is ",
       Quote(name));
}

}  // namespace kvffi
