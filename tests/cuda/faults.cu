// Kernels that each break one of CUDA's rules, beside one that breaks none.
#include "backend/cuda/kernels/instructions.cuh"

using namespace kvffi::cuda;

struct Job {
  int kind;
  int* data;  // 64 of them
  int* host;
};

enum {
  kNone,
  kRace,
  kEarlyRead,
  kPastEnd,
  kPastShared,
  kMisaligned,
  kHostMemory,
  kLoneBarrier,
  kHostReads,
  kTooShared
};

void Kernel(Job job) {
  int* shared = SharedAt<int>(0);
  const int own = threadIdx.x;
  if (own < 16)
    CopyAsync(SharedAt<std::byte>(16 * own), reinterpret_cast<std::byte*>(job.data + 4 * own),
              true);
  CommitCopies();
  if (job.kind != kEarlyRead) AwaitCopies<0>();
  if (job.kind != kRace && (job.kind != kLoneBarrier || own != 5)) __syncthreads();
  const int other = shared[63 - own + (job.kind == kPastShared ? 1 : 0)];
  __syncthreads();
  AwaitCopies<0>();
  job.data[own + (job.kind == kPastEnd ? 1 : 0)] = other;
  if (job.kind == kMisaligned) *reinterpret_cast<uint4*>(job.data + 1) = {};
  if (job.kind == kHostMemory) *job.host = 0;
}

// Returns whether the kernel reversed its data.
extern "C" bool RunFault(int kind) {
  int numbers[64];
  for (int i = 0; i < 64; ++i) numbers[i] = i;
  void* data = nullptr;
  cudaMalloc(&data, sizeof(numbers));
  cudaMemcpyAsync(data, numbers, sizeof(numbers), cudaMemcpyDefault, nullptr);
  Launch(Kernel, {kind, static_cast<int*>(data), numbers}, 1, 64,
         kind == kTooShared ? 49 << 10 : 256, nullptr);
  cudaMemcpyAsync(numbers, data, sizeof(numbers), cudaMemcpyDefault, nullptr);
  return (kind == kHostReads ? *static_cast<int*>(data) : numbers[0]) == 63;
}
