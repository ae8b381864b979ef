// Registers the kvffi._transfer.* functions that a host calls to carry a sequence's parts.
//
// A sequence argument is an id or a held sequence.
#include <tvm/ffi/reflection/registry.h>

#include "cache/functions.h"
#include "serve/held_sequence.h"
#include "serve/transfer.h"

namespace kvffi {
namespace {

using ffi::Tensor;
using Callback = const ffi::Optional<ffi::Function>&;

// One end of a transfer. It has no reference to the cache, which refers to the host's callbacks.
struct PortObj : ffi::Object {
  PortObj(SeqId own_id, std::shared_ptr<HostLink> own_link)
      : id(own_id), link(std::move(own_link)) {}

  template <typename End>
  End& As() const {
    if (auto* end = dynamic_cast<End*>(link.get())) return *end;
    Fail(Error::kType, "this is the other end of a transfer");
  }

  const SeqId id;
  const std::shared_ptr<HostLink> link;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("kvffi._Port", PortObj, ffi::Object);
};

struct PortRef : ffi::ObjectRef {
  explicit PortRef(ffi::ObjectPtr<PortObj> object) : ObjectRef(std::move(object)) {}
  TVM_FFI_DEFINE_OBJECT_REF_METHODS_NOTNULLABLE(PortRef, ffi::ObjectRef, PortObj);
};

using Port = const PortRef&;

SeqId IdOf(Cache cache, ffi::AnyView sequence) {
  const auto* held = sequence.as<HeldSequenceObj>();
  if (held == nullptr) return sequence.cast<int64_t>();
  if (!held->cache().same_as(cache)) Fail(Error::kValue, "the key's pages are in another cache");
  return held->id();
}

// Calls use(reader) on a stored entry.
template <typename Use>
auto Reading(ffi::TensorView data, const std::string& name, const Use& use) {
  const MemorySource source(ByteArg("data", data));
  SnapshotReader reader(source, name);
  return use(reader);
}

PortRef Open(Cache cache, SeqId id, std::shared_ptr<HostLink> link) {
  cache->Link(id, link);
  return PortRef(ffi::make_object<PortObj>(id, std::move(link)));
}

PortRef OpenOutbox(Cache cache, ffi::AnyView sequence, int64_t start, int64_t end) {
  CheckRange("start", start, 0, CheckRange("length", end, 0, kMaxTokens));
  return Open(cache, IdOf(cache, sequence),
              std::make_shared<Outbox>(cache->identity(), start, end));
}

PortRef OpenInbox(Cache cache, ffi::AnyView sequence, int64_t count, int64_t again) {
  const SeqId id = IdOf(cache, sequence);
  cache->BeginFill(id, count, again);
  return Open(cache, id, std::make_shared<Inbox>());
}

ffi::Map<ffi::String, int64_t> Describe(Cache cache, ffi::AnyView sequence) {
  ffi::Map<ffi::String, int64_t> facts;
  cache->Inspect(IdOf(cache, sequence), 0, 0, [&](const Pages& /*pages*/, const Sequence& seq) {
    facts = {{"length", seq.length},
             {"window", seq.window.size},
             {"dropped", seq.window.dropped},
             {"group", cache->config().quantized() ? int64_t{kTileTokens} : 1}};
  });
  return facts;
}

HeldSequence Hold(Cache cache, ffi::AnyView parent, ffi::Optional<int64_t> length) {
  return HeldSequence(parent == nullptr ? ffi::make_object<HeldSequenceObj>(cache)
                                        : ffi::make_object<HeldSequenceObj>(
                                              cache, IdOf(cache, parent), AsOptional(length)));
}

void RegisterSequences() {
  ffi::reflection::GlobalDef()
      .def("kvffi._transfer.describe", Describe)
      .def("kvffi._transfer.hold", Hold)
      .def("kvffi._transfer.empty", [](const HeldSequence& held) { held->Empty(); })
      .def("kvffi._transfer.cache_of", [](const HeldSequence& held) { return held->cache(); })
      .def("kvffi._transfer.encode_identity",
           [](Cache cache, ffi::AnyView sequence) {
             return cache->Encode(IdOf(cache, sequence), {.range = {{0, 0}}});
           })
      .def("kvffi._transfer.check_identity",
           [](Cache cache, ffi::TensorView data, const std::string& name) {
             Reading(data, name, [&](SnapshotReader& reader) {
               SnapshotHeader::Read(reader, cache->identity());
             });
           })
      .def("kvffi._transfer.encode_whole",
           [](Cache cache, ffi::AnyView sequence) {
             return cache->Encode(IdOf(cache, sequence), {});
           })
      .def("kvffi._transfer.decode_whole",
           [](Cache cache, ffi::AnyView sequence, ffi::TensorView data, const std::string& name) {
             Reading(data, name, [&](SnapshotReader& reader) {
               cache->LoadMore(IdOf(cache, sequence), reader, std::nullopt, "");
             });
           })
      .def("kvffi._transfer.importance",
           [](Cache cache, ffi::AnyView sequence) {
             return ffi::Any(cache->Importance(IdOf(cache, sequence)));
           })
      .def("kvffi._transfer.set_importance",
           [](Cache cache, ffi::AnyView sequence, ffi::TensorView values) {
             cache->SetImportance(IdOf(cache, sequence), TensorArg("importance", values));
           });
}

void RegisterPorts() {
  ffi::reflection::ObjectDef<PortObj>();  // NOLINT(bugprone-unused-raii)
  ffi::reflection::GlobalDef()
      .def("kvffi._transfer.open_outbox", OpenOutbox)
      .def("kvffi._transfer.open_inbox", OpenInbox)
      .def("kvffi._transfer.set_callbacks",
           [](Port port, Callback on_step, Callback on_unlink) {
             port->link->SetCallbacks(AsOptional(on_step), AsOptional(on_unlink));
           })
      .def("kvffi._transfer.unlink",
           [](Cache cache, Port port) { cache->Unlink(port->id, port->link.get()); })
      .def("kvffi._transfer.next_part",
           [](Port port) { return ffi::Any(port->As<Outbox>().Next().value_or(Tensor())); })
      .def("kvffi._transfer.close_outbox", [](Port port) { port->As<Outbox>().Close(); })
      .def("kvffi._transfer.remaining_part",
           [](Cache cache, Port port) {
             return ffi::Any(port->As<Outbox>().Rest(cache, port->id).value_or(Tensor()));
           })
      .def("kvffi._transfer.restart",
           [](Cache cache, Port port) { port->As<Inbox>().Restart(cache, port->id); })
      .def("kvffi._transfer.add_part",
           [](Cache cache, Port port, ffi::TensorView data, const std::string& name) {
             Reading(data, name, [&](SnapshotReader& reader) {
               port->As<Inbox>().Add(cache, port->id, reader);
             });
           })
      .def("kvffi._transfer.check_complete",
           [](Cache cache, Port port) { port->As<Inbox>().CheckComplete(cache, port->id); })
      .def("kvffi._transfer.finish_inbox",
           [](Cache cache, Port port) { port->As<Inbox>().Finish(cache, port->id); });
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  RegisterSequences();
  RegisterPorts();
}

}  // namespace kvffi
