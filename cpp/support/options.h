// Named options that arrive as a map, so that adding one never moves another.
#pragma once

#include <tvm/ffi/any.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/string.h>

#include <optional>
#include <set>
#include <string>

#include "support/error.h"

namespace kvffi {

namespace ffi = tvm::ffi;

using OptionMap = ffi::Map<ffi::String, ffi::Any>;

class Options {
 public:
  explicit Options(OptionMap map) : map_(std::move(map)) {}

  bool Has(const char* name) const { return map_.count(name) > 0; }  // even as None

  // An option set to None counts as absent.
  template <typename T>
  std::optional<T> Find(const char* name) {
    known_.insert(name);
    const ffi::Any value = map_.Get(name).value_or(ffi::Any());
    if (value == nullptr) return std::nullopt;
    if (std::optional<T> typed = value.try_cast<T>()) return typed;
    Fail(Error::kType, name, " must be ", ffi::TypeTraits<T>::TypeStr(), ", but is ",
         value.GetTypeKey());
  }

  template <typename T>
  T Get(const char* name, T fallback) {
    return Find<T>(name).value_or(std::move(fallback));
  }

  template <typename T>
  T Require(const char* name) {
    if (std::optional<T> value = Find<T>(name)) return *std::move(value);
    Fail(Error::kType, name, " is required");
  }

  // Call last: a misspelt option must not pass for a default.
  void RefuseUnknown() const {
    for (const auto& [name, value] : map_) {
      if (!known_.contains(name)) Fail(Error::kType, "unknown option ", Quote(std::string(name)));
    }
  }

 private:
  OptionMap map_;
  std::set<std::string> known_;
};

}  // namespace kvffi
