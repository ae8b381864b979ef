// The attention kernels for bfloat16. Each type has a file, so that they compile side by side.
#include "backend/cuda/kernels/attention.cuh"

namespace kvffi::cuda {

template Status PrepareAttention<BFloat16>(Geometry geometry, bool rotate_keys, int* blocks);
template Status Attend<BFloat16>(const AttentionJob& job, Stream stream);

}  // namespace kvffi::cuda
