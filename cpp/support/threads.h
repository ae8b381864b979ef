// Parallel loops. They run on one small pool that the whole process shares, except on a thread
// where a compiled model has started TVM's pool: its workers spin, so loops run there instead.
#pragma once

#include <cstdint>

namespace kvffi {

// How many threads a ParallelFor from this thread would use.
int64_t NumThreads();

// From now on, notices when a model that is loaded later starts TVM's pool. TVM must be loaded.
void WatchTvmThreadPool();

// Until it is called with 0, this thread's loops run on that many of PyTorch's OpenMP threads, if
// it has any. Those spin between its operations, as TVM's do.
void BorrowTorchThreads(int64_t count);

// While it lives, this thread's loops wake no other. For small work between waits, after each piece
// of which TVM's workers would spin on cores that someone else could use.
class OnThisThread {
 public:
  OnThisThread();
  OnThisThread(const OnThisThread&) = delete;
  OnThisThread& operator=(const OnThisThread&) = delete;
  ~OnThisThread();

 private:
  bool before_;
};

void RunInParallel(int64_t count, void (*body)(const void* context, int64_t index),
                   const void* context);

// Calls body(0) to body(count - 1), handing out indices in order as threads come free, so that one
// delayed thread does not hold up the rest. Rethrows the first exception. Loops may nest.
template <typename Body>
void ParallelFor(int64_t count, const Body& body) {
  RunInParallel(
      count, [](const void* context, int64_t i) { (*static_cast<const Body*>(context))(i); },
      &body);
}

// Calls body(begin, end) over pieces of [0, count) that are `grain` long.
template <typename Body>
void ParallelRanges(int64_t count, int64_t grain, const Body& body) {
  ParallelFor((count + grain - 1) / grain, [&](int64_t i) {
    body(i * grain, count - i * grain < grain ? count : (i + 1) * grain);
  });
}

}  // namespace kvffi
