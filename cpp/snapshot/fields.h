// Numbers, lists and types as the text fields of a snapshot's metadata.
#pragma once

#include <array>
#include <charconv>

#include "format/type_names.h"
#include "snapshot/container.h"

namespace kvffi {

// The shortest text that reads back as the same number, whatever the locale.
template <typename Number>
std::string NumberText(Number value) {
  std::array<char, 32> text;
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

template <typename Number>
std::string ListText(const std::vector<Number>& values) {
  std::string text;
  for (const Number value : values) text += (text.empty() ? "" : ",") + NumberText(value);
  return "[" + text + "]";
}

template <typename Number>
std::vector<Number> ParseNumbers(const SnapshotReader& reader, const std::string& field,
                                 std::string_view text) {
  std::vector<Number> values;
  const char* end = text.data() + text.size();
  for (const char* at = text.data(); at != end;) {
    const bool separated = values.empty() || *at++ == ',';
    const auto [next, error] = std::from_chars(at, end, values.emplace_back());
    if (!separated || error != std::errc())
      reader.Refuse("is damaged: its ", field, " are not numbers");
    at = next;
  }
  return values;
}

template <typename Number>
std::vector<Number> ReadList(const SnapshotReader& reader, const std::string& field) {
  const std::string_view text = reader.Text(field);
  if (!text.starts_with('[') || !text.ends_with(']'))
    reader.Refuse("is damaged: its ", field, " are no list");
  return ParseNumbers<Number>(reader, field, text.substr(1, text.size() - 2));
}

inline Dtype ReadType(const SnapshotReader& reader, const std::string& field,
                      bool may_be_quantized = true) {
  const std::string& name = reader.Text(field);
  const std::optional<Dtype> type = FindStorageType(name);
  if (type && name == DtypeName(*type) && (may_be_quantized || !IsQuantized(*type))) return *type;
  reader.Refuse("has the unknown ", field, " ", Quote(name));
}

}  // namespace kvffi
