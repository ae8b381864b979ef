// In the place of the first part of the CUDA source that TVM writes.
#pragma once

#include <algorithm>
#include <string>
#include <tuple>

#include "cuda_fp16.h"
#include "cuda_runtime.h"

using half = __half;
using uint = unsigned;
using std::max;
using std::min;

#define VECTOR4(name, type)   \
  using name = Vector4<type>; \
  inline name make_##name(type x, type y, type z, type w) { return {x, y, z, w}; }
VECTOR4(half4, half)
VECTOR4(float4, float)
VECTOR4(int4, int)
VECTOR4(longlong4, int64_t)

#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN

inline unsigned __activemask() { return 0xFFFFFFFF; }
inline float __shfl_sync(unsigned lanes, float value, int source, int) {
  return emulator::Shuffle(lanes, value, source);
}
inline float __shfl_down_sync(unsigned lanes, float value, int distance, int) {
  const int own = emulator::Lane();
  return emulator::Shuffle(lanes, value, own + distance < 32 ? own + distance : own);
}

// A kernel with its parameters hidden.
struct TvmKernel {
  template <typename... Parameters>
  explicit TvmKernel(void (*own)(Parameters...)) : function(reinterpret_cast<void*>(own)) {
    using Packed = std::tuple<Parameters...>;
    pack = [](void** arguments) {
      const Packed packed{*static_cast<Parameters*>(*arguments++)...};
      return std::string(reinterpret_cast<const char*>(&packed), sizeof(packed));
    };
    enter = [](void* kernel, const void* packed) {
      std::apply(reinterpret_cast<void (*)(Parameters...)>(kernel),
                 *static_cast<const Packed*>(packed));
    };
  }

  void* function;
  std::string (*pack)(void** arguments);
  emulator::Entry enter;
};
