// Checks each load and store of a kernel. With -fsanitize=kernel-address the compiler announces
// them to the functions at the end of this file.
#include <cstring>

#include "emulator.h"

float4 kvffi_shared_memory[2 * emulator::kMostSharedBytes / sizeof(float4)];

// The linker's bounds of this library, whose constants a kernel may read.
extern "C" [[gnu::visibility("hidden")]] char __ehdr_start[], _end[];

namespace emulator {
namespace {

// The last write and read of two bytes of shared memory. Time counts barriers.
struct History {
  struct Access {
    uint64_t time : 48;
    uint64_t accessor : 16;
  } write, read;
};

History histories[kMostSharedBytes / 2];
uint64_t now = 1;
uint64_t block_barrier_time;
uint64_t warp_barrier_times[1024 / kWarpSize];
size_t shared_size;
int own_device;

bool Within(const void* data, const void* begin, size_t bytes) {
  return reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(begin) < bytes;
}

bool Precedes(History::Access earlier, unsigned accessor) {
  if (earlier.time < block_barrier_time || earlier.accessor == accessor) return true;
  const unsigned warp = accessor % kWholeWarp / kWarpSize;
  return earlier.accessor % kWholeWarp / kWarpSize == warp &&
         earlier.time < warp_barrier_times[warp];
}

void Access(const void* data, size_t bytes, bool write) {
  if (Within(data, stacks, sizeof(stacks))) return;
  if (!Within(__builtin_frame_address(0), stacks, sizeof(stacks))) return;  // this is host code
  if (Within(data, kvffi_shared_memory, sizeof(kvffi_shared_memory))) {
    return AccessShared(data, bytes, write, ThreadInBlock());
  }
  if (write || !Within(data, __ehdr_start, _end - __ehdr_start)) AccessGlobal(data, bytes);
}

}  // namespace

void BeginBlock(int device, size_t shared_bytes) {
  own_device = device;
  shared_size = shared_bytes;
  std::memset(kvffi_shared_memory, 0xFF, shared_bytes);
  NoteBlockBarrier();
}

void NoteBlockBarrier() { block_barrier_time = ++now; }
void NoteWarpBarrier(unsigned warp) { warp_barrier_times[warp] = ++now; }

void AccessShared(const void* data, size_t bytes, bool write, unsigned accessor) {
  const size_t offset =
      static_cast<const char*>(data) - reinterpret_cast<char*>(kvffi_shared_memory);
  if (offset > shared_size || offset + bytes > shared_size) Die("an access leaves shared memory");
  for (size_t i = offset / 2; i < (offset + bytes + 1) / 2; ++i) {
    History& history = histories[i];
    if (!Precedes(history.write, accessor) || (write && !Precedes(history.read, accessor))) {
      Die("two threads race for shared memory");
    }
    (write ? history.write : history.read) = {now, accessor};
  }
}

void AccessGlobal(const void* data, size_t bytes) {
  if (!IsOnDevice(data, bytes, own_device)) Die("an access leaves this GPU's allocations");
}

}  // namespace emulator

#define ANNOUNCE(name, ...) \
  extern "C" [[gnu::visibility("hidden")]] void __asan_##name##_noabort(__VA_ARGS__)
#define ANNOUNCE_SIZE(bytes)                                                  \
  ANNOUNCE(load##bytes, void* data) { emulator::Access(data, bytes, false); } \
  ANNOUNCE(store##bytes, void* data) { emulator::Access(data, bytes, true); }

ANNOUNCE_SIZE(1)
ANNOUNCE_SIZE(2)
ANNOUNCE_SIZE(4)
ANNOUNCE_SIZE(8)
ANNOUNCE_SIZE(16)
ANNOUNCE(loadN, void* data, size_t bytes) { emulator::Access(data, bytes, false); }
ANNOUNCE(storeN, void* data, size_t bytes) { emulator::Access(data, bytes, true); }
extern "C" [[gnu::visibility("hidden")]] void __asan_handle_no_return() {}
