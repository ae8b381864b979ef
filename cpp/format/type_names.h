// Storage types by name.
#pragma once

#include <optional>
#include <string_view>

#include "format/storage_types.h"

namespace kvffi {

inline const char* DtypeName(Dtype type) { return Describe(type).name; }

// By its name or a synonym, in any case.
std::optional<Dtype> FindStorageType(std::string_view name);

// These name `argument` in their errors.
Dtype ParseFloatType(std::string_view argument, std::string_view name);
Dtype ParseStorageType(std::string_view argument, std::string_view name);

}  // namespace kvffi
