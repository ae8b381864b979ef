#include "snapshot/snapshot.h"

#include "cache/contents.h"
#include "cache/functions.h"
#include "cache/held_sequence.h"
#include "support/options.h"
#include "support/registry.h"

namespace kvffi {
namespace {

using MaybeTokens = const ffi::Optional<ffi::Shape>&;

// Records the ids of the tokens that the snapshot has seen, dropped ones included.
void NameTokens(SnapshotHeader& header, std::optional<Ints> tokens, std::string_view salt) {
  if (!tokens) return;
  const int64_t seen = header.end - header.begin + header.window.dropped;
  header.tokens.emplace(tokens->begin(), tokens->begin() + std::min(seen, std::ssize(*tokens)));
  header.salt = salt;
}

void Write(const Lease& lease, const SnapshotHeader& header, SnapshotWriter& writer, Sink& sink) {
  WriteTensors(lease, header, writer, sink);
  writer.WriteHeader(sink);
}

// Adds a snapshot's tokens to the leased sequence.
void Append(Lease& lease, const SnapshotHeader& header, SnapshotReader& reader,
            LoadedState loaded) {
  const Sequence& seq = lease.sequence();
  if (header.layer_end - header.layer_begin != lease.config().num_layers) {
    reader.Refuse("holds only some of the layers");
  }
  if (header.begin != seq.length || seq.window.dropped > 0) {
    reader.Refuse("starts at token ", header.begin, ", but the sequence has seen ",
                  seq.length + seq.window.dropped);
  }
  lease.Grow(header.num_slots());
  const std::vector<float> importance = ReadTensors(lease, header, reader);
  loaded.exact_length = header.exact_length;
  loaded.importance = importance;
  loaded.window = header.window;
  lease.Keep(loaded);
}

void SaveFile(Cache cache, int64_t id, Text path, MaybeTokens tokens, Text salt, bool durable) {
  AtomicFile file(path);
  {
    const Lease lease(cache->state(), id, Lease::kIdle);
    CheckCommitted(id, lease.sequence());
    SnapshotHeader header = WholeHeader(lease);
    NameTokens(header, AsInts(tokens), salt);
    SnapshotWriter writer(header.ToManifest(lease.identity()));
    file.Reserve(writer.total_bytes());
    Write(lease, header, writer, file);
  }
  file.Commit(durable);
}

void LoadFile(Cache cache, int64_t id, Text path) {
  const InputFile file(path);
  SnapshotReader reader(file, Quote(path));
  Load(cache->state(), id, reader);
}

// Tokens [begin, end), or with no end the whole sequence.
ffi::Tensor EncodeEntry(Cache cache, ffi::AnyView sequence, int64_t begin,
                        ffi::Optional<int64_t> end, MaybeTokens tokens, Text salt) {
  const SeqId id = IdOf(cache, sequence);
  const Lease lease(cache->state(), id, Lease::kIdle);
  const int64_t stop = CheckTokenRange(lease, begin, AsOptional(end));
  if (stop > lease.sequence().committed()) CheckCommitted(id, lease.sequence());
  if (tokens.has_value() && stop > lease.exact_length()) {
    Fail(Error::kValue, "these tokens are not exact, so no store may offer them");
  }
  SnapshotHeader header = end.has_value() ? RangeHeader(lease, begin, stop) : WholeHeader(lease);
  NameTokens(header, AsInts(tokens), salt);
  return Encode(lease, header);
}

// The entry must start where the sequence ends, and hold `tokens` if they are given.
void AppendEntry(Cache cache, ffi::AnyView sequence, ffi::TensorView data, MaybeTokens tokens,
                 Text salt, Text name) {
  const MemorySource source(ByteArg("data", data));
  SnapshotReader reader(source, name);
  Lease lease(cache->state(), IdOf(cache, sequence), Lease::kIdle);
  const SnapshotHeader header = SnapshotHeader::Read(reader, lease.identity());
  const std::optional<Ints> asked = AsInts(tokens);
  if (asked &&
      (!header.tokens || !std::ranges::equal(*header.tokens, *asked) || header.salt != salt)) {
    reader.Refuse("holds other tokens or another salt than those asked for");
  }
  Append(lease, header, reader, {});
}

void CheckFit(Cache cache, ffi::TensorView data, Text name) {
  const MemorySource source(ByteArg("data", data));
  SnapshotHeader::Read(SnapshotReader(source, name), cache->identity());
}

OptionMap DescribeFile(Text path) {
  const InputFile file(path);
  SnapshotReader reader(file, Quote(path));
  reader.ReadAndDiscardAll();
  reader.Verify();
  OptionMap metadata;
  for (const auto& [field, value] : reader.manifest().metadata) metadata.Set(field, value);
  OptionMap tensors;
  for (const TensorEntry& tensor : reader.manifest().tensors) {
    tensors.Set(tensor.name,
                OptionMap{{"dtype", tensor.dtype}, {"shape", ffi::Shape(tensor.shape)}});
  }
  return {{"bytes", file.size()}, {"metadata", metadata}, {"tensors", tensors}};
}

PagedKVCache CacheFor(Text path) {
  const InputFile file(path);
  const SnapshotReader reader(file, Quote(path));
  PagedKVCache cache = MakeCache(ConfigFor(reader));
  cache->set_model_id(reader.Text("model_id"));
  return cache;
}

}  // namespace

SnapshotHeader WholeHeader(const Lease& lease) {
  const Sequence& seq = lease.sequence();
  SnapshotHeader header = RangeHeader(lease, 0, 0);
  header.end = seq.length;
  header.has_importance = !seq.retrieval.importance.empty();
  Window& window = header.window = seq.window;
  const int64_t empty_tiles =
      (window.sinks + window.gap) / kTileTokens - CeilDiv(window.sinks, kTileTokens);
  window.gap -= std::max<int64_t>(0, empty_tiles) * kTileTokens;
  if (!header.storage.quantized()) window.gap = 0;
  return header;
}

SnapshotHeader RangeHeader(const Lease& lease, int64_t begin, int64_t end) {
  const CacheConfig& config = lease.config();
  const Window& window = lease.sequence().window;
  if (window.dropped > 0 && end > window.sinks) {
    Fail(Error::kValue, "the window has dropped tokens from this range; save the whole sequence");
  }
  if (config.quantized() && begin % kTileTokens != 0) {
    Fail(Error::kValue, "a range of quantized tokens must start at a multiple of 16, not at ",
         begin);
  }
  return {.begin = begin,
          .end = end,
          .layer_end = config.num_layers,
          .storage = config.storage,
          .exact_length = lease.exact_length()};
}

ffi::Tensor Encode(const Lease& lease, const SnapshotHeader& header) {
  SnapshotWriter writer(header.ToManifest(lease.identity()));
  ffi::Tensor data = EmptyTensor({writer.total_bytes()}, kUInt8);
  MemorySink sink(static_cast<std::byte*>(data.data_ptr()));
  Write(lease, header, writer, sink);
  return data;
}

void Load(CacheState& cache, SeqId id, SnapshotReader& reader) {
  Lease lease(cache, id, Lease::kNew);
  CacheIdentity identity = lease.identity();
  LoadedState loaded;
  // While the cache only assumes the default layer window, the snapshot's is the better guess.
  if (identity.late_window > 0 && !identity.window_told &&
      identity.DefaultWindowHoldsFor() == kNoLimit && LayerWindowOf(reader) > 0) {
    loaded.late_window = identity.late_window = LayerWindowOf(reader);
  }
  const SnapshotHeader header = SnapshotHeader::Read(reader, identity);
  if (header.tokens) loaded.tokens = *header.tokens;
  loaded.salt = header.salt;
  Append(lease, header, reader, loaded);
}

TVM_FFI_STATIC_INIT_BLOCK() {
  GlobalDef()
      .def("kvffi.cache.save", SaveFile)
      .def("kvffi.cache.load", LoadFile)
      .def("kvffi._snapshot.encode", EncodeEntry)
      .def("kvffi._snapshot.append", AppendEntry)
      .def("kvffi._snapshot.check_fit", CheckFit)
      .def("kvffi._snapshot.describe", DescribeFile)
      .def("kvffi._snapshot.cache_for", CacheFor)
      .def("kvffi._snapshot.identity", [](Cache cache) { return IdentityText(cache->identity()); })
      .def("kvffi._snapshot.late_window", [](Cache cache) {
        const CacheIdentity identity = cache->identity();
        return ffi::Shape{identity.late_window, identity.DefaultWindowHoldsFor()};
      });
}

}  // namespace kvffi
