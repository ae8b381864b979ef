// How many cores the system lets this process use.
#pragma once

#include <cstdint>
#include <optional>

namespace kvffi {

// The CPU quota of this process's control group, in cores and rounded up. A container's limit on
// CPUs is such a quota: all cores stay visible, and threads beyond it only get the process paused.
std::optional<int64_t> CpuQuota();

// The cores that the process may run on, or its quota if that is less.
int64_t UsableCores();

}  // namespace kvffi
