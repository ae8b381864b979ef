// Runs a grid on one processor thread, with a fiber for each CUDA thread.
//
// The schedule is the least forgiving one: a lane runs until it has to wait for its warp, and a
// warp until it has to wait for its block. The order reverses from one block to the next, and
// shared memory starts as NaN. So a missing barrier gives a wrong result every time, unless it
// stands next to a shuffle, which here orders the warp's memory too.
//
// This file is built without sanitizers, which would take switching stacks for a fault.
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim;
float4 kvffi_shared_memory[2 * emulator::kMostSharedBytes / sizeof(float4)];

namespace emulator {
namespace {

constexpr unsigned kWarpSize = 32;
constexpr size_t kStackBytes = 256 << 10;

enum class Stop { kShuffle, kWarpBarrier, kBlockBarrier, kEnd };

using JumpBuffer = void* [5];

struct Fiber {
  JumpBuffer resume;
  bool started;
  Stop stop;
  unsigned shuffles;
  float offered[2];  // a lane may make its next offer before all have taken the last
};

Fiber fibers[1024];
JumpBuffer scheduler;
const std::function<void()>* kernel;
bool backwards = false;

[[noreturn]] void Die(const char* reason) {
  std::fprintf(stderr, "CUDA emulator: %s\n", reason);
  std::abort();
}

// The built-in jumps make no system call, as swapcontext does, and are many times faster.
[[gnu::noinline]] void Jump(JumpBuffer target) { __builtin_longjmp(target, 1); }

[[gnu::noinline]] void Yield(Stop stop) {
  fibers[threadIdx.x].stop = stop;
  if (__builtin_setjmp(fibers[threadIdx.x].resume) == 0) Jump(scheduler);
}

void RunKernels() {
  for (;;) {
    (*kernel)();
    Yield(Stop::kEnd);
  }
}

[[gnu::noinline]] void Start(Fiber& fiber) {
  static ucontext_t context;
  fiber.started = true;
  getcontext(&context);
  context.uc_stack.ss_sp = std::malloc(kStackBytes);
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, RunKernels, 0);
  setcontext(&context);
}

[[gnu::noinline]] Stop RunThread(unsigned thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler) == 0) {
    fibers[thread].started ? Jump(fibers[thread].resume) : Start(fibers[thread]);
  }
  return fibers[threadIdx.x].stop;
}

// Runs each of `count` members to its next stop, which must be the same for all.
template <typename Run>
Stop RunTogether(unsigned count, Run run) {
  const Stop stop = run(backwards ? count - 1 : 0);
  for (unsigned i = 1; i < count; ++i) {
    if (run(backwards ? count - 1 - i : i) != stop) Die("not every thread reached a barrier");
  }
  return stop;
}

Stop RunWarp(unsigned warp) {
  const auto run_lane = [=](unsigned lane) { return RunThread(warp * kWarpSize + lane); };
  for (;;) {
    const Stop stop = RunTogether(kWarpSize, run_lane);
    if (stop == Stop::kBlockBarrier || stop == Stop::kEnd) return stop;
  }
}

}  // namespace

void RunGrid(const std::function<void()>& thread, dim3 grid, dim3 block, size_t shared_bytes) {
  if (block.x % kWarpSize != 0 || block.y != 1) Die("a block must be one row of whole warps");
  kernel = &thread;
  blockDim = block;
  __asan_poison_memory_region(kvffi_shared_memory, sizeof(kvffi_shared_memory));
  __asan_unpoison_memory_region(kvffi_shared_memory, shared_bytes);
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
      backwards = !backwards;
      std::memset(kvffi_shared_memory, 0xFF, shared_bytes);
      while (RunTogether(block.x / kWarpSize, RunWarp) != Stop::kEnd) continue;
    }
  }
}

}  // namespace emulator

void __syncthreads() { emulator::Yield(emulator::Stop::kBlockBarrier); }
void __syncwarp() { emulator::Yield(emulator::Stop::kWarpBarrier); }

float __shfl_xor_sync(unsigned lanes, float value, int flipped_bits) {
  using emulator::fibers;
  if (lanes != 0xFFFFFFFF || flipped_bits >= 32) emulator::Die("a shuffle must span its warp");
  const unsigned turn = fibers[threadIdx.x].shuffles++ % 2;
  fibers[threadIdx.x].offered[turn] = value;
  emulator::Yield(emulator::Stop::kShuffle);
  return fibers[threadIdx.x ^ flipped_bits].offered[turn];
}
