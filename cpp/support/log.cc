#include "support/log.h"

#include <tvm/ffi/function.h>

namespace kvffi {

void Log(LogLevel level, const std::string& message) {
  if (const auto sink = tvm::ffi::Function::GetGlobal("kvffi._log")) {
    (*sink)(static_cast<int>(level), message);
  }
}

}  // namespace kvffi
