// The limits of the machine that this is compiled on: reading memory, and multiplying and adding.
#include <cstdint>
#include <thread>
#include <vector>

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif
#ifdef __AMX_BF16__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kChains = 24;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32, kChains = 12;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kChains = 24;
#else
constexpr int kVectorBytes = 16, kChains = 12;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Words = uint64_t __attribute__((vector_size(kVectorBytes), aligned(1)));

template <typename Work>
void OnThreads(int64_t count, Work work) {
  std::vector<std::jthread> others;
  for (int64_t i = 1; i < count; ++i) others.emplace_back(work, i);
  work(0);
}

template <typename Vector>
void Keep(Vector value) {
  [[maybe_unused]] volatile Vector kept = value;
}

// Runs many independent chains of `step`, and returns how many lanes it computed.
template <typename Step>
int64_t Repeat(int64_t threads, Step step) {
  constexpr int64_t kRounds = 4'000'000;
  OnThreads(threads, [step](int64_t thread) {
    const Floats factor = Floats{} + 1.0F / static_cast<float>(thread + 2);
    Floats chains[kChains];
    for (int i = 0; i < kChains; ++i) chains[i] = factor * static_cast<float>(i);
    for (int64_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 24
      for (Floats& chain : chains) chain = step(chain, factor);
    }
    for (const Floats chain : chains) Keep(chain);
  });
  return threads * kRounds * kChains * (kVectorBytes / 4);
}

#ifdef __AMX_BF16__
// Returns the number of floating-point operations, or 0 if Linux does not permit AMX.
int64_t MultiplyMatrices(int64_t threads) {
  constexpr int64_t kRounds = 400'000;
  if (syscall(SYS_arch_prctl, 0x1023, 18) != 0) return 0;
  OnThreads(threads, [](int64_t) {
    // Palette 1, with six registers of 16 rows of 64 bytes.
    static constexpr struct {
      uint8_t palette[16] = {1};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16};
    } kShapes;
    _tile_loadconfig(&kShapes);
    for (int64_t round = 0; round < kRounds; ++round) {
      _tile_dpbf16ps(0, 4, 5);
      _tile_dpbf16ps(1, 4, 5);
      _tile_dpbf16ps(2, 4, 5);
      _tile_dpbf16ps(3, 4, 5);
    }
    _tile_release();
  });
  return threads * kRounds * 4 * (2 * 16 * 16 * 32);
}
#endif

}  // namespace

// Each thread reads its share as several streams, which keeps more loads in flight than one does.
extern "C" int64_t ReadBytes(int64_t threads, const Words* data, int64_t bytes) {
  constexpr int64_t kStreams = 4;
  // An odd length, or all streams would compete for the same cache sets.
  const int64_t length = bytes / kVectorBytes / threads / kStreams - 1031;
  OnThreads(threads, [=](int64_t thread) {
    const Words* share = data + thread * kStreams * length;
    Words sum = {};
    for (int64_t i = 0; i < length; ++i) {
      for (int64_t stream = 0; stream < kStreams; ++stream) sum ^= share[stream * length + i];
    }
    Keep(sum);
  });
  return threads * kStreams * length * kVectorBytes;
}

// Returns the number of floating-point operations.
extern "C" int64_t MultiplyAndAdd(int64_t threads, [[maybe_unused]] int in_bfloat16) {
#ifdef __AMX_BF16__
  if (const int64_t done = in_bfloat16 != 0 ? MultiplyMatrices(threads) : 0) return done;
#endif
#ifdef __AVX512BF16__
  if (in_bfloat16 != 0) {
    return 4 * Repeat(threads, [](Floats sum, Floats x) {
             return _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(x));
           });
  }
#endif
  return 2 * Repeat(threads, [](Floats sum, Floats x) { return sum * x + x; });
}
