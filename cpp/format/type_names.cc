#include "format/type_names.h"

#include <string>

#include "support/error.h"

namespace kvffi {
namespace {

constexpr uint8_t kNumTypes = [] {
  uint8_t count = 0;
  while (Describe(Dtype{count}).name != nullptr) ++count;
  return count;
}();

[[noreturn]] void Refuse(std::string_view argument, std::string_view name, bool with_quantized) {
  std::string names;
  for (uint8_t row = 0; row < kNumTypes; ++row) {
    if (with_quantized || !IsQuantized(Dtype{row})) names += Concat(", ", DtypeName(Dtype{row}));
  }
  names.replace(names.rfind(','), 1, " or");
  Fail(Error::kValue, argument, " must be ", names.substr(2), ", but is ", Quote(name));
}

}  // namespace

std::optional<Dtype> FindStorageType(std::string_view name) {
  const std::string word = " " + PlainWord(name) + " ";
  if (word == "  ") return std::nullopt;
  for (uint8_t row = 0; row < kNumTypes; ++row) {
    const StorageType type = Describe(Dtype{row});
    if (Concat(" ", type.name, " ", type.synonyms, " ").find(word) != word.npos) return Dtype{row};
  }
  return std::nullopt;
}

Dtype ParseFloatType(std::string_view argument, std::string_view name) {
  const std::optional<Dtype> type = FindStorageType(name);
  if (type && !IsQuantized(*type)) return *type;
  Refuse(argument, name, /*with_quantized=*/false);
}

Dtype ParseStorageType(std::string_view argument, std::string_view name) {
  if (const std::optional<Dtype> type = FindStorageType(name)) return *type;
  Refuse(argument, name, /*with_quantized=*/true);
}

}  // namespace kvffi
