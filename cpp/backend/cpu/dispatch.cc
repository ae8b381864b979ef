#include "backend/cpu/dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstdlib>
#include <string>

#include "support/error.h"

namespace kvffi {

// Weak, since a build for one processor leaves the others out.
#define KVFFI_DECLARE_KERNELS(isa)             \
  namespace isa {                              \
  [[gnu::weak]] extern const Kernels kKernels; \
  }
KVFFI_DECLARE_KERNELS(portable)
KVFFI_DECLARE_KERNELS(avx2)
KVFFI_DECLARE_KERNELS(avx512)
KVFFI_DECLARE_KERNELS(avx512vnni)
KVFFI_DECLARE_KERNELS(avx512bf16)
KVFFI_DECLARE_KERNELS(amx)
KVFFI_DECLARE_KERNELS(neon)

namespace {

std::atomic<const Kernels*> active = nullptr;

std::string_view ForcedName() {
  const char* name = std::getenv("KVFFI_ISA");
  return name != nullptr ? name : "";
}

std::string PlainName(std::string_view name) {
  std::string plain = PlainWord(name);
  std::erase_if(plain, [](unsigned char c) { return std::isalnum(c) == 0; });
  return plain;
}

#if defined(__x86_64__)
bool HasAmx() {
  constexpr unsigned kAmxBFloat = 1U << 22;
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return (features & kAmxBFloat) != 0;
}

// Linux lets a process use AMX's registers only after it has asked, as signal frames grow by them.
bool AskForAmx() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which old headers lack
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<const Kernels*> Detect() {
  std::vector<const Kernels*> usable;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also converts float16.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      usable.push_back(&avx512vnni::kKernels);
      // Intel's vector dot products of bfloat16 are slower than its float32 multiply-adds.
      if (__builtin_cpu_supports("avx512bf16"))
        usable.insert(usable.end() - (__builtin_cpu_is("intel") ? 0 : 1), &avx512bf16::kKernels);
    }
    usable.push_back(&avx512::kKernels);
  }
  if (has_avx2) usable.push_back(&avx2::kKernels);
#else
  usable.push_back(&neon::kKernels);
#endif
  usable.push_back(&portable::kKernels);
  std::erase(usable, nullptr);
#if defined(__x86_64__)
  // The permission lasts, so do not ask for it if other kernels are forced.
  const std::string forced = PlainName(ForcedName());
  const auto is_forced = [&](const Kernels* kernels) { return forced == kernels->name; };
  if (&amx::kKernels != nullptr && __builtin_cpu_supports("avx512vnni") && HasAmx() &&
      std::ranges::none_of(usable, is_forced) && AskForAmx())
    usable.insert(usable.begin(), &amx::kKernels);
#endif
  if (usable.empty())
    Fail(Error::kRuntime, "kvffi was built for another processor; build it again");
  return usable;
}

}  // namespace

const std::vector<const Kernels*>& UsableKernels() {
  static const std::vector<const Kernels*> usable = Detect();
  return usable;
}

void ChooseKernels(std::string_view name) {
  const std::string plain = PlainName(name);
  std::string names;
  for (const Kernels* kernels : UsableKernels()) {
    if (plain == kernels->name) {
      active = kernels;
      return;
    }
    names += Concat(names.empty() ? "" : ", ", kernels->name);
  }
  Fail(Error::kValue, "KVFFI_ISA is ", Quote(name), ", but this processor runs only: ", names);
}

const Kernels& ActiveKernels() {
  if (active == nullptr)
    ChooseKernels(ForcedName().empty() ? UsableKernels().front()->name : ForcedName());
  return *active;
}

}  // namespace kvffi
