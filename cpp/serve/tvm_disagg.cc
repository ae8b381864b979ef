// TVM's two functions for disaggregation, which call the host that is attached to the cache.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/reflection/registry.h>

#include "cache/functions.h"

namespace kvffi {
namespace {

void Attach(Cache cache, const ffi::Function& prepare_recv, const ffi::Function& mark_send) {
  if (!prepare_recv.defined() || !mark_send.defined())
    Fail(Error::kType, "expected two functions, not None");
  cache->set_attachment("disagg", ffi::Array<ffi::Function>{prepare_recv, mark_send});
}

// The count is kept with the cache, so that attaching again repeats no position.
int64_t TakePositions(Cache cache, int64_t count) {
  return cache->TakeNumbers(CheckRange("the length to receive", count, 1, kMaxTokens), INT32_MAX);
}

ffi::Function Attached(Cache cache, int64_t which) {
  const ffi::Any functions = cache->attachment("disagg");
  if (functions != nullptr) return functions.cast<ffi::Array<ffi::Function>>()[which];
  Fail(Error::kRuntime, "this cache has no store to send and receive through; first call ",
       "kvffi.Transfer(store).attach(cache, rank=...)");
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef()
      .def("kvffi._transfer.attach", Attach)
      .def("kvffi._transfer.take_positions", TakePositions)
      .def("kvffi._builtin.kv_cache_disagg_prepare_recv",
           [](Cache cache, int64_t id, int64_t length) {
             return Attached(cache, 0)(cache, id, length).cast<ffi::Shape>();
           })
      .def("kvffi._builtin.kv_cache_disagg_mark_send",
           [](Cache cache, int64_t id, int64_t begin, const ffi::Shape& positions, int64_t rank) {
             Attached(cache, 1)(cache, id, begin, positions, rank);
           });
}

}  // namespace kvffi
