// Includes isa/KVFFI_ISA.h. Each such file has the few operations on one hardware vector that
// compilers do not derive well from plain vector expressions. No other file knows an instruction
// set.
//
//   kFloatRows, kIntRows  how many query rows keep their accumulators in registers at once
//   Max                   Max(a, NaN) is NaN
//   Sqrt                  only AVX2 and AVX-512 have it, for attention in 16-bit integers
//   FromHalf, ToHalf      float16 to float32 and back
//   Widen, Narrow         16-bit integers to 32-bit ones, and back for those that fit unsigned
//   MulPairs              multiplies 16-bit lanes and adds neighbours
//   MulQ15                the rounded product of fractions of 2^15
//   Pin                   stops the compiler from regrouping integer sums, which would spill
//   RoundBoth             the nearest 16-bit integers of two vectors, one after the other
//   AddNeighbours         the sums of neighbouring lanes: those of `a`, then those of `b`
//   Repeat<kCount>        fills a vector with 4 or 8 floats, over and over
//   Fold                  combines the lanes, in the order of a tree
//   Octets, LoadOctets    rows of eight 16-bit entries, two side by side if registers are that wide
//   ZipLow, ZipHigh       interleave the first and the last halves of two such rows
//   LoadBytes             a byte for each lane, which StoreLowBytes stores again
//   LookUp                for each byte below 16, that byte of a table of 16 that fills a vector
//   MulBytePairs          multiplies unsigned bytes by signed ones, and adds neighbours that fit
//
// One that defines KVFFI_INTEGER_DOT_PRODUCTS also has:
//
//   AddPairs              adds what MulPairs gives, in one instruction, which can also broadcast
//                         a pair from memory
//   AddQuads              adds the four products of unsigned and signed bytes in each lane
//
// One that defines KVFFI_BFLOAT_DOT_PRODUCTS:
//
//   AddBFloatPairs        as AddPairs, for pairs of bfloat16 and sums in float32
//
// One that defines KVFFI_MATRIX_REGISTERS has eight matrix registers, with rows of 64 bytes:
//
//   ShapeMatrices         sets how many rows each has, until ReleaseMatrices
//   ClearMatrix, LoadMatrix, StoreMatrix
//   StreamMatrix          loads one that is not worth keeping in the first cache
//   AddMatrixProduct      adds the product of two matrices of bfloat16 pairs to one of float32
//   AnyAbove              whether a lane of a vector is above a limit
//   Fraction              x - floor(x), and 0 for an infinity
//   TimesPowerOfTwo       x * 2^floor(power), and 0 for a power below -126
#pragma once

#define KVFFI_QUOTE(text) #text
#define KVFFI_TEXT(text) KVFFI_QUOTE(text)

// clang-format off
#include KVFFI_TEXT(backend/cpu/kernels/isa/KVFFI_ISA.h)  // NOLINT
// clang-format on
