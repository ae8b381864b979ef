// The seven functions, as kvffi.vllm.*. They take TVM's names once TVM has loaded.

#include <cstdlib>
#include <string_view>

#include "backend/config.h"
#include "format/type_names.h"
#include "support/cuda.h"
#include "support/device.h"
#include "support/registry.h"
#include "tvm/vllm/backend.h"

namespace kvffi::vllm {
namespace {

using ffi::Tensor;
using ffi::TensorView;

const Backend& BackendFor(DLDevice device) { return IsGpu(device) ? kCudaBackend : kCpuBackend; }

DLDevice DefaultDevice() {
  const char* variable = std::getenv("KVFFI_DEVICE");
  const std::string name = PlainWord(variable == nullptr ? "" : variable);
  if (name.empty()) return cuda::UsableDevice().value_or(kCpu);
  const DLDevice named = ParseDevice("KVFFI_DEVICE", variable);
  return name == "cuda" ? cuda::UsableDevice().value_or(named) : named;
}

ffi::Array<Tensor> AllocateOn(int64_t head_size, int64_t num_layers, int64_t num_heads,
                              int64_t block_size, int64_t num_blocks, const std::string& dtype,
                              ffi::Optional<DLDevice> chosen_device) {
  const Dtype type = ParseFloatType("dtype", dtype);
  const int64_t x = KeyChunk(type);
  CheckHeadSize(head_size, type);
  CheckRange("num_layers", num_layers, 1, kMaxLayers);
  CheckRange("num_heads", num_heads, 1, INT64_MAX);
  CheckRange("block_size", block_size, 1, INT32_MAX);
  CheckRange("num_blocks", num_blocks, 0, INT64_MAX);
  const DLDevice device = chosen_device.has_value() ? chosen_device.value() : DefaultDevice();
  BackendFor(device).check_type(type);
  const auto zeros = [&](std::initializer_list<int64_t> shape) {
    return ZerosTensorOn(shape, ToDLDataType(type), device);
  };
  ffi::Array<Tensor> caches;
  for (int64_t layer = 0; layer < num_layers; ++layer) {
    caches.push_back(zeros({num_blocks, num_heads, head_size / x, block_size, x}));
    caches.push_back(zeros({num_blocks, num_heads, head_size, block_size}));
  }
  return caches;
}

ffi::Array<Tensor> Allocate(int64_t head_size, int64_t num_layers, int64_t num_heads,
                            int64_t block_size, int64_t num_blocks) {
  return AllocateOn(head_size, num_layers, num_heads, block_size, num_blocks, "float16", {});
}

ffi::Array<Tensor> ReshapeAndCache(TensorView key, TensorView value, const Tensor& key_cache,
                                   const Tensor& value_cache, TensorView slot_mapping) {
  if (!key_cache.defined() || !value_cache.defined()) {
    Fail(Error::kType, "key_cache and value_cache must be tensors, but one is None");
  }
  const Cache cache = CheckCache(key_cache, value_cache);
  BackendFor(cache.device).write(CheckTransfer(cache, key, value, CheckSlots(cache, slot_mapping)));
  return {key_cache, value_cache};
}

ffi::Array<Tensor> ReconstructFromCache(TensorView key_cache, TensorView value_cache,
                                        TensorView slot_mapping) {
  const Cache cache = CheckCache(key_cache, value_cache);
  const TensorArg slots = CheckSlots(cache, slot_mapping);
  const Backend& backend = BackendFor(cache.device);
  const ffi::Shape shape = {slots.size(0), cache.num_heads, cache.head_size};
  const Tensor key = ZerosTensorOn(shape, key_cache.dtype(), cache.device);
  const Tensor value = ZerosTensorOn(shape, key_cache.dtype(), cache.device);
  backend.read(CheckTransfer(cache, key, value, slots));
  return {key, value};
}

void CopyBlocks(const ffi::Array<ffi::Any>& caches, TensorView block_mapping) {
  const BlockCopies copies = CheckBlockCopies(caches, block_mapping);
  if (!copies.layers.empty()) BackendFor(copies.layers.front().device).copy_blocks(copies);
}

void AttentionV1(TensorView query, TensorView key_cache, TensorView value_cache,
                 TensorView block_tables, TensorView context_lens, int64_t block_size,
                 TensorView max_context_len, TensorView out) {
  const Decode decode = CheckDecode(query, CheckCache(key_cache, value_cache), block_tables,
                                    context_lens, block_size, max_context_len, out);
  BackendFor(decode.cache.device).decode(decode, nullptr);
}

void AttentionV2(TensorView query, TensorView key_cache, TensorView value_cache,
                 TensorView block_tables, TensorView context_lens, int64_t block_size,
                 TensorView max_context_len, TensorView exp_sums, TensorView max_logits,
                 TensorView tmp_out, TensorView out) {
  const Decode decode = CheckDecode(query, CheckCache(key_cache, value_cache), block_tables,
                                    context_lens, block_size, max_context_len, out);
  const Partitions scratch = CheckPartitions(decode, exp_sums, max_logits, tmp_out, query, out);
  BackendFor(decode.cache.device).decode(decode, &scratch);
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  GlobalDef()
      .def("kvffi.vllm.allocate_kv_cache", Allocate)
      .def("kvffi.vllm.allocate_kv_cache_on", AllocateOn)
      .def("kvffi.vllm.reshape_and_cache", ReshapeAndCache)
      .def("kvffi.vllm.reconstruct_from_cache", ReconstructFromCache)
      .def("kvffi.vllm.copy_blocks", CopyBlocks)
      .def("kvffi.vllm.single_query_cached_kv_attention_v1", AttentionV1)
      .def("kvffi.vllm.single_query_cached_kv_attention_v2", AttentionV2)
      // A back end decides for itself whether to split a context, so this is v2.
      .def("kvffi.vllm.single_query_cached_kv_attention", AttentionV2);
}

}  // namespace kvffi::vllm
