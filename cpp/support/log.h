// Messages for the user. The library prints nothing itself: they go to the function that the host
// has registered as kvffi._log, which in Python is the `kvffi` logger.
#pragma once

#include <string>

#include "support/error.h"

namespace kvffi {

// The numbers are Python's.
enum class LogLevel : uint8_t { kInfo = 20, kWarning = 30 };

// Hold no lock: a Python host needs its own.
void Log(LogLevel level, const std::string& message);

template <typename... Parts>
void Warn(const Parts&... parts) {
  Log(LogLevel::kWarning, Concat(parts...));
}

}  // namespace kvffi
