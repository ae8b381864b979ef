// A PagedKVCache in the place of TVM's own.
#pragma once

#include <tvm/ffi/function.h>

#include "cache/paged_kv_cache.h"

namespace kvffi {

// What TVM's constructor was told that the cache itself has no use for.
struct TvmSettings {
  double rope_scale = 1;
  double rope_theta = 10000;
  bool has_rope_factors = false;
  int64_t max_sequences = 1;
  int64_t prefill_chunk = 1;
  bool sliding_window = false;

  // For a cache that was not made through TVM, the nearest equivalents.
  static TvmSettings Of(const PagedKVCache& cache);
};

// Given the arguments of vm.builtin.paged_attention_kv_cache_create. Nothing unless kvffi is
// installed and can serve the model.
std::optional<PagedKVCache> CreateDropIn(ffi::PackedArgs args);

}  // namespace kvffi
