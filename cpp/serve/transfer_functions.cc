// Registers kvffi.transfer.*, which a host that carries parts calls, and TVM's two functions for
// disaggregation, which call that host.
//
// A sequence argument is an id or a held sequence.
#include <tvm/ffi/container/tuple.h>
#include <tvm/ffi/reflection/registry.h>

#include "cache/functions.h"
#include "serve/held_sequence.h"
#include "serve/transfer.h"
#include "support/device.h"

namespace kvffi {
namespace {

using Cache = const PagedKVCache&;
using ffi::Tensor;
using Callback = const ffi::Optional<ffi::Function>&;
using Fields = ffi::Map<ffi::String, ffi::String>;
using Named = ffi::Map<ffi::String, Tensor>;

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
  const auto bytes = TensorArg("data", data).OnCpu().Type(kUInt8).Shape({kAnySize}).Contiguous();
  const MemorySource source({bytes.data(), static_cast<size_t>(bytes.size(0))});
  SnapshotReader reader(source, name);
  return use(reader);
}

// Sequences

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
      .def("kvffi.transfer.describe", Describe)
      .def("kvffi.transfer.hold", Hold)
      .def("kvffi.transfer.empty", [](const HeldSequence& held) { held->Empty(); })
      .def("kvffi.transfer.cache_of", [](const HeldSequence& held) { return held->cache(); })
      .def("kvffi.transfer.encode_identity",
           [](Cache cache, ffi::AnyView sequence) {
             return cache->Encode(IdOf(cache, sequence), {.range = {{0, 0}}});
           })
      .def("kvffi.transfer.check_identity",
           [](Cache cache, ffi::TensorView data, const std::string& name) {
             Reading(data, name, [&](SnapshotReader& reader) {
               SnapshotHeader::Read(reader, cache->identity());
             });
           })
      .def("kvffi.transfer.encode_whole",
           [](Cache cache, ffi::AnyView sequence) {
             return cache->Encode(IdOf(cache, sequence), {});
           })
      .def("kvffi.transfer.decode_whole",
           [](Cache cache, ffi::AnyView sequence, ffi::TensorView data, const std::string& name) {
             Reading(data, name, [&](SnapshotReader& reader) {
               cache->LoadMore(IdOf(cache, sequence), reader, std::nullopt, "");
             });
           })
      .def("kvffi.transfer.importance",
           [](Cache cache, ffi::AnyView sequence) {
             return ffi::Any(cache->Importance(IdOf(cache, sequence)));
           })
      .def("kvffi.transfer.set_importance",
           [](Cache cache, ffi::AnyView sequence, ffi::TensorView values) {
             cache->SetImportance(IdOf(cache, sequence), TensorArg("importance", values));
           });
}

void RegisterPorts() {
  ffi::reflection::ObjectDef<PortObj>();  // NOLINT(bugprone-unused-raii)
  ffi::reflection::GlobalDef()
      .def("kvffi.transfer.open_outbox", OpenOutbox)
      .def("kvffi.transfer.open_inbox", OpenInbox)
      .def("kvffi.transfer.set_callbacks",
           [](Port port, Callback on_step, Callback on_unlink) {
             port->link->SetCallbacks(AsOptional(on_step), AsOptional(on_unlink));
           })
      .def("kvffi.transfer.unlink",
           [](Cache cache, Port port) { cache->Unlink(port->id, port->link.get()); })
      .def("kvffi.transfer.next_part",
           [](Port port) { return ffi::Any(port->As<Outbox>().Next().value_or(Tensor())); })
      .def("kvffi.transfer.close_outbox", [](Port port) { port->As<Outbox>().Close(); })
      .def("kvffi.transfer.remaining_part",
           [](Cache cache, Port port) {
             return ffi::Any(port->As<Outbox>().Rest(cache, port->id).value_or(Tensor()));
           })
      .def("kvffi.transfer.restart",
           [](Cache cache, Port port) { port->As<Inbox>().Restart(cache, port->id); })
      .def("kvffi.transfer.add_part",
           [](Cache cache, Port port, ffi::TensorView data, const std::string& name) {
             Reading(data, name, [&](SnapshotReader& reader) {
               port->As<Inbox>().Add(cache, port->id, reader);
             });
           })
      .def("kvffi.transfer.check_complete",
           [](Cache cache, Port port) { port->As<Inbox>().CheckComplete(cache, port->id); })
      .def("kvffi.transfer.finish_inbox",
           [](Cache cache, Port port) { port->As<Inbox>().Finish(cache, port->id); });
}

// Plain tensors

constexpr std::pair<std::string_view, DLDataType> kTypes[] = {
    {"BOOL", {kDLBool, 8, 1}},  {"U8", {kDLUInt, 8, 1}},      {"I8", {kDLInt, 8, 1}},
    {"U16", {kDLUInt, 16, 1}},  {"I16", {kDLInt, 16, 1}},     {"U32", {kDLUInt, 32, 1}},
    {"I32", {kDLInt, 32, 1}},   {"U64", {kDLUInt, 64, 1}},    {"I64", {kDLInt, 64, 1}},
    {"F16", {kDLFloat, 16, 1}}, {"BF16", {kDLBfloat, 16, 1}}, {"F32", {kDLFloat, 32, 1}},
    {"F64", {kDLFloat, 64, 1}}};

std::span<std::byte> BytesOf(const Tensor& tensor) {
  if (!tensor.defined()) Fail(Error::kType, "an array is needed, but got None");
  return {TensorArg("each array", tensor).Contiguous().data(),
          static_cast<size_t>(TensorBytes(tensor.shape(), tensor.dtype()))};
}

// The bytes [begin, end) of each piece, one after another, on `device`.
using Piece = ffi::Tuple<Tensor, int64_t, ffi::Optional<int64_t>>;
Tensor Join(const ffi::Array<Piece>& pieces, DLDevice device) {
  std::vector<std::pair<std::span<std::byte>, DLDevice>> sources;
  int64_t size = 0;
  for (const auto& [tensor, begin, end] : pieces) {
    const std::span<std::byte> all = BytesOf(tensor);
    const int64_t stop = CheckRange("end", end.value_or(std::ssize(all)), 0, std::ssize(all));
    sources.emplace_back(all.first(stop).subspan(CheckRange("start", begin, 0, stop)),
                         tensor.device());
    size += stop - begin;
  }
  Tensor joined = EmptyTensorOn({size}, kUInt8, device);
  auto* target = static_cast<std::byte*>(joined.data_ptr());
  for (const auto& [bytes, from] : sources) {
    CopyBytes(target, device, bytes.data(), from, std::ssize(bytes));
    target += bytes.size();
  }
  return joined;
}

Tensor Pack(const Fields& fields, const Named& tensors) {
  Manifest manifest;
  for (const auto& [field, value] : fields) manifest.metadata[field] = value;
  for (const auto& [name, tensor] : tensors) {
    BytesOf(tensor);
    const auto* type = std::ranges::find_if(
        kTypes, [dtype = tensor.dtype()](const auto& known) { return known.second == dtype; });
    if (type == std::end(kTypes) || !IsUtf8(std::string(name))) {
      Fail(Error::kType, "safetensors cannot hold the name or type of ", Quote(std::string(name)));
    }
    manifest.AddTensor(name, std::string(type->first),
                       {tensor.shape().begin(), tensor.shape().end()});
  }
  SnapshotWriter writer(std::move(manifest));
  Tensor packed = EmptyTensor({writer.total_bytes()}, kUInt8);
  MemorySink sink(static_cast<std::byte*>(packed.data_ptr()));
  for (const TensorEntry& entry : writer.manifest().tensors) {
    Tensor tensor = tensors[entry.name];
    if (!IsHost(tensor.device())) tensor = Join({Piece(tensor, 0, entry.bytes)}, kCpu);
    if (entry.bytes > 0) writer.Write(sink, entry, 0, BytesOf(tensor));
  }
  writer.WriteHeader(sink);
  return packed;
}

ffi::Tuple<Fields, Named> Unpack(ffi::TensorView data, const std::string& name) {
  return Reading(data, name, [](SnapshotReader& reader) {
    Fields fields;
    for (const auto& [field, value] : reader.manifest().metadata) fields.Set(field, value);
    Named tensors;
    for (const TensorEntry& entry : reader.manifest().tensors) {
      const auto* type = std::ranges::find_if(
          kTypes, [&](const auto& known) { return known.first == entry.dtype; });
      if (type == std::end(kTypes)) reader.Refuse("holds a tensor of type ", entry.dtype);
      const Tensor tensor = EmptyTensor({entry.shape.data(), entry.shape.size()}, type->second);
      if (entry.bytes > 0) reader.Read(entry, 0, BytesOf(tensor));
      tensors.Set(entry.name, tensor);
    }
    reader.Verify();
    return ffi::Tuple<Fields, Named>(fields, tensors);
  });
}

// TVM's functions

void Attach(Cache cache, const ffi::Function& prepare_recv, const ffi::Function& mark_send) {
  cache->set_attachment("disagg", ffi::Array<ffi::Function>{prepare_recv, mark_send});
}

// The count is kept with the cache, so that attaching again repeats no position.
int64_t TakePositions(Cache cache, int64_t count) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  int64_t first = cache->attachment("disagg position").try_cast<int64_t>().value_or(0);
  if (CheckRange("the length to receive", count, 1, kMaxTokens) > INT32_MAX - first) first = 0;
  cache->set_attachment("disagg position", first + count);
  return first;
}

ffi::Function Attached(Cache cache, int64_t which) {
  const ffi::Any functions = cache->attachment("disagg");
  if (functions != nullptr) return functions.cast<ffi::Array<ffi::Function>>()[which];
  Fail(Error::kRuntime, "this cache has no store to send and receive through; first call ",
       "kvffi.Transfer(store).attach(cache, rank=...)");
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  RegisterSequences();
  RegisterPorts();
  ffi::reflection::GlobalDef()
      .def("kvffi.transfer.join", Join)
      .def("kvffi.transfer.pack", Pack)
      .def("kvffi.transfer.unpack", Unpack)
      .def("kvffi.transfer.attach", Attach)
      .def("kvffi.transfer.take_positions", TakePositions)
      .def("kvffi.builtin.kv_cache_disagg_prepare_recv",
           [](Cache cache, int64_t id, int64_t length) {
             return Attached(cache, 0)(cache, id, length).cast<ffi::Shape>();
           })
      .def("kvffi.builtin.kv_cache_disagg_mark_send",
           [](Cache cache, int64_t id, int64_t begin, const ffi::Shape& positions, int64_t rank) {
             Attached(cache, 1)(cache, id, begin, positions, rank);
           });
}

}  // namespace kvffi
