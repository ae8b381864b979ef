// Chooses the kernels for this processor.
#pragma once

#include <string_view>
#include <vector>

#include "backend/cpu/kernels.h"

namespace kvffi {

// The builds that this processor can run, best first.
const std::vector<const Kernels*>& UsableKernels();

// The best usable build, unless KVFFI_ISA or ChooseKernels named another.
const Kernels& ActiveKernels();

void ChooseKernels(std::string_view name);

}  // namespace kvffi
