// Preloaded into a process, this fails kvffi's allocations on demand. Other libraries' go through.
#include <execinfo.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <new>

extern "C" void* __libc_malloc(size_t size);
extern "C" void* __libc_memalign(size_t alignment, size_t size);

namespace {

struct Code {
  const char* name;
  uintptr_t begin = 0;
  uintptr_t end = 0;

  bool Has(void* address) const {
    return begin <= reinterpret_cast<uintptr_t>(address) &&
           reinterpret_cast<uintptr_t>(address) < end;
  }
};

Code libraries[] = {{"libkvffi.so"}, {"libstdc++.so"}};
const auto& [kvffi, standard] = libraries;
std::atomic<bool> armed = false;
std::atomic<long> countdown = 0;
std::atomic<long> failures = 0;
std::atomic<bool> persistent = false;

// The standard library allocates strings and streams on its caller's behalf.
void* PastStandardLibrary(void* caller) {
  if (!standard.Has(caller)) return caller;
  void* frames[16];
  void** end = frames + backtrace(frames, 16);
  void** first = std::find_if_not(std::find(frames, end, caller), end,
                                  [](void* frame) { return standard.Has(frame); });
  return first == end ? nullptr : *first;
}

bool Fails(void* caller) {
  if (!armed || !kvffi.Has(caller)) return false;
  const long left = countdown--;
  if (left > 0 || (left < 0 && !persistent)) return false;
  ++failures;
  errno = ENOMEM;
  return true;
}

int NoteCode(dl_phdr_info* info, size_t /*size*/, void* /*data*/) {
  for (Code& code : libraries) {
    for (int i = 0; i < info->dlpi_phnum && std::strstr(info->dlpi_name, code.name); ++i) {
      if (info->dlpi_phdr[i].p_type != PT_LOAD || !(info->dlpi_phdr[i].p_flags & PF_X)) continue;
      code.begin = info->dlpi_addr + info->dlpi_phdr[i].p_vaddr;
      code.end = code.begin + info->dlpi_phdr[i].p_memsz;
    }
  }
  return 0;
}

}  // namespace

// Lets `count` allocations through and fails the next; with `persist`, all that follow it too.
extern "C" void fail_after(long count, bool persist) {
  if (libraries[0].end == 0) dl_iterate_phdr(NoteCode, nullptr);
  countdown = count;
  persistent = persist;
  failures = 0;
  armed = true;
}

// Returns how many have failed.
extern "C" long stop_failing() {
  armed = false;
  return failures;
}

extern "C" void* malloc(size_t size) {
  return Fails(__builtin_return_address(0)) ? nullptr : __libc_malloc(size);
}

extern "C" int posix_memalign(void** result, size_t alignment, size_t size) {
  *result = Fails(__builtin_return_address(0)) ? nullptr : __libc_memalign(alignment, size);
  return *result != nullptr ? 0 : ENOMEM;
}

extern "C" void* aligned_alloc(size_t alignment, size_t size) {
  return Fails(__builtin_return_address(0)) ? nullptr : __libc_memalign(alignment, size);
}

extern "C" void* mmap(void* at, size_t size, int protection, int flags, int file, off_t offset) {
  if (Fails(__builtin_return_address(0))) return MAP_FAILED;
  return reinterpret_cast<void*>(syscall(SYS_mmap, at, size, protection, flags, file, offset));
}

void* operator new(size_t size) {
  const bool fails = armed && Fails(PastStandardLibrary(__builtin_return_address(0)));
  void* data = fails ? nullptr : __libc_malloc(size);
  if (data == nullptr) throw std::bad_alloc();
  return data;
}
