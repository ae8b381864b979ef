// All that the library asks of CUDA, as one table. Only cpp/cuda/ sees CUDA's headers, so the rest
// builds the same way with or without them.
#pragma once

#include <cstddef>

namespace kvffi::cuda {

struct TokenCopy;
struct BlockCopy;
struct Attention;

using Status = int;  // a cudaError_t; 0 is success
using Stream = void*;

inline constexpr Status kOutOfMemory = 2;

// Calls that take a stream only queue their work, on the current device.
struct Api {
  int runtime_version;   // 1000 * major + 10 * minor, as is the driver's
  int least_capability;  // that the kernels run on, as 10 * major + minor

  const char* (*describe)(Status status);
  Status (*driver_version)(int* version);  // 0 if there is no driver
  Status (*count_devices)(int* count);
  Status (*capability)(int device, int* capability);
  Status (*get_device)(int* device);
  Status (*set_device)(int device);

  Status (*allocate)(void** data, size_t bytes);
  Status (*free)(void* data);
  Status (*zero)(void* data, size_t bytes, Stream stream);
  Status (*copy)(void* target, const void* source, size_t bytes, Stream stream);
  Status (*wait)(Stream stream);

  Status (*write_tokens)(const TokenCopy& job, Stream stream);
  Status (*read_tokens)(const TokenCopy& job, Stream stream);
  Status (*copy_blocks)(const BlockCopy& job, Stream stream);
  Status (*attend)(const Attention& job, Stream stream);
};

}  // namespace kvffi::cuda

// Null in a build without CUDA. It is exported so that the tests can preload their emulator's.
extern "C" [[gnu::visibility("default")]] const kvffi::cuda::Api* KvffiCudaApi();
