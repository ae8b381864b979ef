// A CRC is the remainder of a polynomial division, and so linear: the whole is the XOR of each
// piece's remainder, multiplied by x to the number of bits that follow the piece.
#include "support/crc32c.h"

#include <array>
#include <cstring>

#if defined(__x86_64__)
#include <nmmintrin.h>
#endif

namespace kvffi {
namespace {

// Polynomials are bit-reversed: the top bit is the constant term.
constexpr uint32_t TimesX(uint32_t a) { return a >> 1 ^ ((a & 1) * 0x82F63B78); }

constexpr uint32_t Multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a != 0; a <<= 1, b = TimesX(b)) product ^= (a >> 31) * b;
  return product;
}

// x^(8 * 2^i)
constexpr auto kPowers = [] {
  std::array<uint32_t, 64> powers = {1U << 23};
  for (size_t i = 1; i < powers.size(); ++i) powers[i] = Multiply(powers[i - 1], powers[i - 1]);
  return powers;
}();

constexpr uint32_t Shift(uint32_t crc, int64_t bytes) {
  for (size_t i = 0; bytes != 0; ++i, bytes >>= 1) {
    if ((bytes & 1) != 0) crc = Multiply(crc, kPowers[i]);
  }
  return crc;
}

// [i][b]: the remainder of byte b followed by i zero bytes.
constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables = {};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = TimesX(crc);
      table[byte] = crc;
    }
  }
  return tables;
}();

uint64_t Word(const std::byte* data) {
  uint64_t word;
  std::memcpy(&word, data, sizeof(word));
  return word;
}

uint32_t ByTables(uint32_t crc, std::span<const std::byte> data) {
  for (; data.size() >= 8; data = data.subspan(8)) {
    const uint64_t word = Word(data.data()) ^ crc;
    crc = 0;
    for (size_t i = 0; i < 8; ++i) crc ^= kTables[7 - i][word >> 8 * i & 0xFF];
  }
  for (const std::byte byte : data)
    crc = crc >> 8 ^ kTables[0][(crc ^ static_cast<uint32_t>(byte)) & 0xFF];
  return crc;
}

#if defined(__x86_64__)
// The instruction takes three cycles but can start on every one, so three thirds run side by side.
[[gnu::target("sse4.2")]] uint32_t ByInstruction(std::span<const std::byte> data) {
  const size_t third = data.size() / 24 * 8;
  uint64_t a = 0;
  uint64_t b = 0;
  uint64_t c = 0;
  for (const std::byte* at = data.data(); at < data.data() + third; at += 8) {
    a = _mm_crc32_u64(a, Word(at));
    b = _mm_crc32_u64(b, Word(at + third));
    c = _mm_crc32_u64(c, Word(at + 2 * third));
  }
  const uint32_t step = Shift(1U << 31, static_cast<int64_t>(third));
  return ByTables(Multiply(Multiply(a, step) ^ b, step) ^ c, data.subspan(3 * third));
}
#endif

uint32_t Remainder(std::span<const std::byte> data) {
#if defined(__x86_64__)
  if (data.size() >= 1024 && __builtin_cpu_supports("sse4.2")) return ByInstruction(data);
#endif
  return ByTables(0, data);
}

}  // namespace

Crc32c::Crc32c(int64_t total_bytes) : total_(total_bytes), sum_(Shift(~0U, total_bytes)) {}

void Crc32c::Add(int64_t offset, std::span<const std::byte> piece) {
  sum_ ^= Shift(Remainder(piece), total_ - offset - std::ssize(piece));
  added_ += std::ssize(piece);
}

}  // namespace kvffi
