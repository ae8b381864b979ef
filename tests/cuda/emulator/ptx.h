// The PTX instructions that instructions.cc emulates.
#pragma once

#include <cstdint>

namespace emulator {

enum class Half { kFloat16, kBFloat16 };

void MmaM16N8K16(Half type, float* c, const uint32_t* a, const uint32_t* b);
void LdmatrixX4(bool transposed, uint32_t* registers, const void* row);
void CpAsync16(void* target, const void* source, int source_bytes);
void CpAsyncCommitGroup();
void CpAsyncWaitGroup(int most_pending);
uint32_t FmaX2(Half type, uint32_t a, uint32_t b, uint32_t c);
uint32_t CvtX2(Half type, float upper, float lower);

}  // namespace emulator
