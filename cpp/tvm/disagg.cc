// TVM's two functions for disaggregation, which call the host that is attached to the cache.
#include "cache/functions.h"
#include "support/registry.h"

namespace kvffi {
namespace {

// A cache keeps its one endpoint, so that attaching again repeats no position.
struct EndpointObj : ffi::Object {
  ffi::Function prepare_recv;
  ffi::Function mark_send;
  int64_t next_position = 0;

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("kvffi._Endpoint", EndpointObj, ffi::Object);
};

// With the cache locked.
EndpointObj& EndpointOf(Cache cache) {
  if (const auto* endpoint = cache->endpoint.as<EndpointObj>()) {
    return const_cast<EndpointObj&>(*endpoint);
  }
  Fail(Error::kRuntime, "this cache has no store to send and receive through; first call ",
       "kvffi.Transfer(store).attach(cache, rank=...)");
}

void Attach(Cache cache, ffi::Function prepare_recv, ffi::Function mark_send) {
  if (!prepare_recv.defined() || !mark_send.defined()) {
    Fail(Error::kType, "expected two functions, not None");
  }
  const CacheLock lock = cache->state().Lock();
  if (!cache->endpoint.defined()) cache->endpoint = ffi::ObjectRef(ffi::make_object<EndpointObj>());
  std::swap(EndpointOf(cache).prepare_recv, prepare_recv);  // frees the old ones without the lock
  std::swap(EndpointOf(cache).mark_send, mark_send);
}

ffi::Shape PrepareRecv(Cache cache, int64_t id, int64_t length) {
  CacheLock lock = cache->state().Lock();
  EndpointObj& endpoint = EndpointOf(cache);
  CheckRange("the length to receive", length, 1, kMaxTokens);
  const int64_t first = length > INT32_MAX - endpoint.next_position ? 0 : endpoint.next_position;
  ffi::Shape positions = {1, first, length};
  endpoint.next_position = first + length;
  const ffi::Function prepare_recv = endpoint.prepare_recv;
  lock.unlock();
  prepare_recv(cache, id, first, length);
  return positions;
}

void MarkSend(Cache cache, int64_t id, int64_t begin, const ffi::Shape& positions, int64_t rank) {
  CacheLock lock = cache->state().Lock();
  const ffi::Function mark_send = EndpointOf(cache).mark_send;
  lock.unlock();
  mark_send(cache, id, begin, positions, rank);
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::ObjectDef<EndpointObj>();  // NOLINT(bugprone-unused-raii)
  GlobalDef()
      .def("kvffi._disagg.attach", Attach)
      .def("kvffi._builtin.kv_cache_disagg_prepare_recv", PrepareRecv)
      .def("kvffi._builtin.kv_cache_disagg_mark_send", MarkSend);
}

}  // namespace kvffi
