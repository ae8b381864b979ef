// The attention kernels for float16. Each type has a file, so that they compile side by side.
#include "backend/cuda/kernels/attention.cuh"

namespace kvffi::cuda {

template Status PrepareAttention<Float16>(Geometry geometry, bool rotate_keys, int* blocks);
template Status Attend<Float16>(const AttentionJob& job, Stream stream);

}  // namespace kvffi::cuda
