// Names of element types.
#pragma once

#include <string_view>

#include "support/numbers.h"

namespace kvffi {

const char* DtypeName(Dtype type);

// Both accept the usual other spellings, and name `argument` in their errors.
Dtype ParseFloatType(std::string_view argument, std::string_view name);
Dtype ParseStorageType(std::string_view argument, std::string_view name);

}  // namespace kvffi
