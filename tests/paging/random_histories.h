// What the programs that run random histories on Paging share. Include it once in each program.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <map>
#include <stdexcept>
#include <string>

#include "support/error.h"
#include "toy_store.h"

namespace kvffi {

// The library defines this with the FFI's errors. Here only a full pool is expected.
void Throw(Error kind, const std::string& message) {
  REQUIRE(kind == Error::kCacheFull);
  throw std::length_error(message);
}

inline std::map<std::string, int64_t> seen;  // how often the histories reached each case

// A token's number depends on all before it, as its keys would. It is never 0.
inline int64_t After(int64_t number, int64_t id) {
  return (number * 1000003 + id + 1) % 2147483647 + 1;
}

// Runs a history for each seed below `count`, and prints `seen`.
template <typename History>
void RunHistories(int count) {
  for (; current_seed < count; ++current_seed) History(current_seed).Run();
  for (const auto& [name, times] : seen) std::printf("%s: %ld\n", name.c_str(), times);
}

}  // namespace kvffi
