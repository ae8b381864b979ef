// A PagedKVCache in the place of TVM's own.
#pragma once

#include <tvm/ffi/function.h>

#include "cache/paged_kv_cache.h"

namespace kvffi {

// Given the arguments of vm.builtin.paged_attention_kv_cache_create. Nothing unless kvffi is
// installed and can serve the model.
std::optional<PagedKVCache> CreateDropIn(ffi::PackedArgs args);

}  // namespace kvffi
