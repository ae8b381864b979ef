#include "support/fork.h"

#include <pthread.h>

#include <utility>

namespace kvffi {

struct ForkGuard::Registry {
  // Never destroyed, since guarded objects may outlive main.
  static Registry& Get() {
    static Registry& registry = *new Registry;
    return registry;
  }

  Registry() { pthread_atfork(LockAll, UnlockAll, InChild); }

  static void LockAll() {
    Get().mutex.lock();
    for (const ForkGuard* guard : Get().guards) guard->mutex_.lock();
  }

  static void UnlockAll() {
    for (const ForkGuard* guard : Get().guards) guard->mutex_.unlock();
    Get().mutex.unlock();
  }

  static void InChild() {
    for (const ForkGuard* guard : Get().guards) guard->in_child_();
    UnlockAll();
  }

  std::mutex mutex;
  std::list<ForkGuard*> guards;
};

ForkGuard::ForkGuard(std::mutex& mutex, std::function<void()> in_child)
    : mutex_(mutex), in_child_(std::move(in_child)) {
  Registry& registry = Registry::Get();
  const std::lock_guard lock(registry.mutex);
  place_ = registry.guards.insert(registry.guards.end(), this);
}

ForkGuard::~ForkGuard() {
  Registry& registry = Registry::Get();
  const std::lock_guard lock(registry.mutex);
  registry.guards.erase(place_);
}

}  // namespace kvffi
