// Registers kvffi.KvCacheManager, and its methods as kvffi.manager.*.
//
// The FFI has no unsigned integers, so ids travel as their bit patterns. A key is three arguments:
// its kind (0 request, 1 prefix, 2 decoder cache), its id and its model.
#include <tvm/ffi/reflection/registry.h>

#include "cache/functions.h"
#include "serve/request_cache.h"
#include "support/options.h"

namespace kvffi {
namespace {

struct ManagerObj : ffi::Object {
  // The expiry thread may hold the registry a little longer, but nothing that was in it.
  ~ManagerObj() { cache->Clear(); }

  const std::shared_ptr<RequestCache> cache = std::make_shared<RequestCache>();
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("kvffi.KvCacheManager", ManagerObj, ffi::Object);
};

struct ManagerRef : ffi::ObjectRef {
  explicit ManagerRef(ffi::ObjectPtr<ManagerObj> object) : ObjectRef(std::move(object)) {}
  TVM_FFI_DEFINE_OBJECT_REF_METHODS_NOTNULLABLE(ManagerRef, ffi::ObjectRef, ManagerObj);
};

using Manager = const ManagerRef&;

RequestKey Key(int64_t kind, int64_t id, int64_t model) {
  return {static_cast<RequestKey::Kind>(CheckRange("a key's kind", kind, 0, RequestKey::kDecoder)),
          static_cast<uint64_t>(id), static_cast<uint64_t>(model)};
}

// A method that takes a key, as a function that takes the manager and the key's three numbers.
template <typename Result, typename... Args>
auto ByKey(Result (RequestCache::*method)(RequestKey, Args...)) {
  return [method](Manager manager, int64_t kind, int64_t id, int64_t model, Args... args) {
    return (*manager->cache.*method)(Key(kind, id, model), args...);
  };
}

template <typename Result, typename... Args>
auto Plain(Result (RequestCache::*method)(Args...)) {
  return [method](Manager manager, Args... args) { return (*manager->cache.*method)(args...); };
}

void SetLimits(Manager manager, ffi::Optional<int64_t> max_bytes, ffi::Optional<double> ttl) {
  manager->cache->SetLimits({AsOptional(max_bytes), AsOptional(ttl)});
}

ManagerRef Create() { return ManagerRef(ffi::make_object<ManagerObj>()); }

// Never destroyed: at exit, whatever owns its tensors may have gone first.
ManagerRef Default() {
  static const ManagerRef& manager = *new ManagerRef(Create());
  return manager;
}

OptionMap Stats(Manager manager) {
  const RequestStats stats = manager->cache->Stats();
  return {{"requests", stats.requests},
          {"prefixes", stats.prefixes},
          {"decoder_caches", stats.decoder_caches},
          {"batches", stats.batches},
          {"occupied_slots", stats.occupied_slots},
          {"bytes", stats.bytes},
          {"expired", stats.expired}};
}

void SetReservedBuffers(Manager manager, const ffi::Map<int64_t, ffi::Tensor>& buffers) {
  RequestCache::ByModel shelf;
  for (const auto& [model, buffer] : buffers) shelf[model] = {buffer};
  manager->cache->SetShelf(RequestCache::kReserved, std::move(shelf));
}

void RegisterDecodeSide() {
  ffi::reflection::GlobalDef()
      .def("kvffi.manager.clear_decoder_caches", Plain(&RequestCache::ClearDecoderCaches))
      .def("kvffi.manager.set_reserved_buffers", SetReservedBuffers)
      .def("kvffi.manager.reserved_buffer",
           [](Manager manager, int64_t model) {
             return manager->cache->FromShelf(RequestCache::kReserved, model)[0];
           })
      .def("kvffi.manager.add_block_tensors",
           [](Manager manager, int64_t model, const Tensors& tensors) {
             manager->cache->AddToShelf(RequestCache::kBlocks, model, tensors);
           })
      .def("kvffi.manager.block_tensors",
           [](Manager manager, int64_t model) {
             return manager->cache->FromShelf(RequestCache::kBlocks, model);
           })
      .def("kvffi.manager.clear_block_tensors",
           [](Manager manager) { manager->cache->SetShelf(RequestCache::kBlocks, {}); });
}

void RegisterHeldSequences() {
  ffi::reflection::ObjectDef<HeldSequenceObj>();  // NOLINT(bugprone-unused-raii)
  ffi::reflection::GlobalDef()
      .def("kvffi.held.create",
           [](const PagedKVCache& cache, int64_t parent, ffi::Optional<int64_t> length) {
             return HeldSequence(
                 ffi::make_object<HeldSequenceObj>(cache, parent, AsOptional(length)));
           })
      .def("kvffi.held.fork", [](const HeldSequence& held, int64_t child) {
        held->cache()->Fork(held->id(), child, std::nullopt);
        return held->cache()->Length(held->id());
      });
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::ObjectDef<ManagerObj>();  // NOLINT(bugprone-unused-raii)
  ffi::reflection::GlobalDef()
      .def("kvffi.manager.create", Create)
      .def("kvffi.manager.default", Default)
      .def("kvffi.manager.set_limits", SetLimits)
      .def("kvffi.manager.stats", Stats)
      .def("kvffi.manager.add_batch", Plain(&RequestCache::AddBatch))
      .def("kvffi.manager.release_batch", Plain(&RequestCache::ReleaseBatch))
      .def("kvffi.manager.bind", ByKey(&RequestCache::Bind))
      .def("kvffi.manager.put", ByKey(&RequestCache::Put))
      .def("kvffi.manager.query", ByKey(&RequestCache::Query))
      .def("kvffi.manager.contains", ByKey(&RequestCache::Contains))
      .def("kvffi.manager.release", ByKey(&RequestCache::Release))
      .def("kvffi.manager.shrink", ByKey(&RequestCache::Shrink))
      .def("kvffi.manager.release_request",
           [](Manager manager, int64_t id) { return manager->cache->ReleaseRequest(id); })
      .def("kvffi.manager.clear_prompts", Plain(&RequestCache::ClearPrompts))
      .def("kvffi.manager.clear", Plain(&RequestCache::Clear))
      .def("kvffi.manager.stop_expiring", RequestCache::StopExpiring);
  RegisterDecodeSide();
  RegisterHeldSequences();
}

}  // namespace kvffi
