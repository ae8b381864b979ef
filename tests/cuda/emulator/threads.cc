// Runs a grid on one processor thread, with a fiber for each CUDA thread.
//
// The schedule is the least forgiving one: a lane runs until it has to wait for its warp, and a
// warp until it has to wait for its block. The order reverses from one block to the next.
#include <ucontext.h>

#include <algorithm>

#include "emulator.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

alignas(64) char stacks[1024][kStackBytes];

namespace {

enum class Stop { kCollective, kWarpBarrier, kBlockBarrier, kEnd };

using JumpBuffer = void* [5];
using Operation = void (*)(void* const* lanes);

struct Fiber {
  JumpBuffer resume;
  dim3 index;
  bool started;
  Stop stop;
  Operation operation;
};

Fiber fibers[1024];
void* operands[1024];
unsigned running;
unsigned num_threads;
JumpBuffer scheduler;
const std::function<void()>* kernel;
bool backwards = false;

// The built-in jumps make no system call, as swapcontext does, and are many times faster.
[[gnu::noinline]] void Jump(JumpBuffer target) { __builtin_longjmp(target, 1); }

[[gnu::noinline]] void Yield(Stop stop) {
  fibers[running].stop = stop;
  if (__builtin_setjmp(fibers[running].resume) == 0) Jump(scheduler);
}

void RunKernels() {
  for (;;) {
    (*kernel)();
    CheckNoCopyIsPending();
    Yield(Stop::kEnd);
  }
}

[[gnu::noinline]] void Start() {
  static ucontext_t context;
  fibers[running].started = true;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[running];
  context.uc_stack.ss_size = kStackBytes - running % 64 * 64;  // spreads them over the cache
  makecontext(&context, RunKernels, 0);
  setcontext(&context);
}

[[gnu::noinline]] Stop RunThread(unsigned thread) {
  running = thread;
  threadIdx = fibers[thread].index;
  if (__builtin_setjmp(scheduler) == 0)
    fibers[running].started ? Jump(fibers[running].resume) : Start();
  return fibers[running].stop;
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
  const unsigned first = warp * kWarpSize;
  const unsigned lanes = std::min(kWarpSize, num_threads - first);
  for (;;) {
    const Stop stop = RunTogether(lanes, [=](unsigned lane) { return RunThread(first + lane); });
    if (stop == Stop::kBlockBarrier || stop == Stop::kEnd) return stop;
    if (stop == Stop::kWarpBarrier) {
      NoteWarpBarrier(warp);
      continue;
    }
    const auto differs = [&](const Fiber& own) { return own.operation != fibers[first].operation; };
    if (lanes < kWarpSize || std::any_of(fibers + first, fibers + first + lanes, differs)) {
      Die("not every lane reached the same instruction");
    }
    fibers[first].operation(operands + first);
  }
}

dim3 Unravel(uint64_t index, dim3 size) {
  return dim3(index % size.x, index / size.x % size.y, index / size.x / size.y);
}

}  // namespace

unsigned ThreadInBlock() { return running; }

void Collective(Operation operation, void* own) {
  fibers[running].operation = operation;
  operands[running] = own;
  Yield(Stop::kCollective);
}

void RunGrid(int device, const std::function<void()>& thread, dim3 grid, dim3 block,
             size_t shared_bytes) {
  kernel = &thread;
  gridDim = grid;
  blockDim = block;
  num_threads = block.x * block.y * block.z;
  for (unsigned i = 0; i < num_threads; ++i) fibers[i].index = Unravel(i, block);
  for (uint64_t i = 0; i < uint64_t{grid.x} * grid.y * grid.z; ++i) {
    blockIdx = Unravel(i, grid);
    backwards = !backwards;
    BeginBlock(device, shared_bytes);
    while (RunTogether((num_threads + kWarpSize - 1) / kWarpSize, RunWarp) != Stop::kEnd)
      NoteBlockBarrier();
  }
}

}  // namespace emulator

void __syncthreads() { emulator::Yield(emulator::Stop::kBlockBarrier); }
void __syncwarp() { emulator::Yield(emulator::Stop::kWarpBarrier); }
