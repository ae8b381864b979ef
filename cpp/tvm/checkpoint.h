// TVM's checkpoint protocol: a sequence as JSON metadata and one tensor of pages for each layer.
// Checkpoints pass between TVM's cache and kvffi's in both directions.
#pragma once

#include "cache/paged_kv_cache.h"

namespace kvffi::checkpoint {

std::string LayoutHash(const PagedKVCache& cache);
std::string Metadata(const PagedKVCache& cache, int64_t id);
void ExportGroup(const PagedKVCache& cache, int64_t id, int64_t group, ffi::TensorView pages);

// As in TVM, this clears the whole cache, once the metadata has been found to fit.
void PrepareImport(const PagedKVCache& cache, int64_t id, const ffi::String& metadata);
void ImportGroup(const PagedKVCache& cache, int64_t id, int64_t group, ffi::TensorView pages);

}  // namespace kvffi::checkpoint
