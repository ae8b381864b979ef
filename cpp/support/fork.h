// Keeps objects that several threads use sound in the child of a fork, which has only one thread.
#pragma once

#include <functional>
#include <list>
#include <mutex>

namespace kvffi {

// While it lives, a fork waits for `mutex`, so that the child never sees a change half made. There
// `in_child` then runs, to forget the other threads. Declare it after all that `in_child` uses.
//
// Whoever holds `mutex` must not wait for Python's lock, for another guarded mutex, or to make or
// destroy a guard.
class ForkGuard {
 public:
  explicit ForkGuard(std::mutex& mutex, std::function<void()> in_child = [] {});
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();

 private:
  struct Registry;

  std::mutex& mutex_;
  std::function<void()> in_child_;
  std::list<ForkGuard*>::iterator place_;
};

}  // namespace kvffi
