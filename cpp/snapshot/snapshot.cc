#include "snapshot/snapshot.h"

#include <deque>

#include "cache/contents.h"
#include "cache/functions.h"
#include "cache/held_sequence.h"
#include "cache/spilling.h"
#include "support/options.h"
#include "support/registry.h"

namespace kvffi {
namespace {

using MaybeTokens = const ffi::Optional<ffi::Shape>&;

void Write(const Lease& lease, const SnapshotHeader& header, SnapshotWriter& writer, Sink& sink) {
  WriteTensors(lease, header, writer, sink);
  writer.WriteHeader(sink);
}

// A snapshot whose header has been read.
struct OpenSnapshot {
  SnapshotReader* reader;
  SnapshotHeader header;
};

// For each layer, the first token that any of the pieces has.
std::vector<int64_t> FirstsOf(const Lease& lease, std::span<const OpenSnapshot> pieces) {
  const CacheConfig& config = lease.config();
  const auto& [reader, header] = pieces.front();
  std::vector<int64_t> firsts(config.num_layers, header.end);
  for (int64_t layer = 0; layer < config.num_layers; ++layer) {
    int64_t& first = firsts[layer];
    for (const OpenSnapshot& piece : pieces) first = std::min(first, piece.header.first(layer));
    if (first == header.begin) continue;
    if (const auto start = lease.StartAfterSkip(layer, first); start && *start <= header.end) {
      first = *start;
      continue;
    }
    reader->Refuse(
        "does not fit this cache: layer ", layer, " lacks its tokens before ", first,
        ", which this cache keeps; give that layer its window in `layers`, or use free_windows");
  }
  return firsts;
}

// Records the ids of the tokens that the snapshot has seen, dropped ones included.
void NameTokens(SnapshotHeader& header, std::optional<Ints> tokens, std::string_view salt) {
  if (!tokens) return;
  const int64_t seen = header.end - header.begin + header.window.dropped;
  header.tokens.emplace(tokens->begin(), tokens->begin() + std::min(seen, std::ssize(*tokens)));
  header.salt = salt;
}

// Adds tokens to the leased sequence, from one snapshot or from several that each have some layers.
void Append(Lease& lease, std::span<const OpenSnapshot> pieces, LoadedState loaded = {}) {
  const Sequence& seq = lease.sequence();
  const SnapshotHeader& first = pieces.front().header;
  loaded.arrival = first.arrival();
  for (const auto& [reader, header] : pieces) {
    if (header.layer_end - header.layer_begin != lease.config().num_layers) {
      reader->Refuse("holds only some of the layers");
    }
    if (header.begin != seq.length || seq.window.dropped > 0) {
      reader->Refuse("starts at token ", header.begin, ", but the sequence has seen ",
                     seq.length + seq.window.dropped);
    }
    if (header.end != first.end || (pieces.size() > 1 && header.window.size > 0) ||
        (header.has_tail != first.has_tail))
      reader->Refuse("does not match the other parts");
    if (seq.spans.AnyIn(0, seq.length)) CheckCausalLayers(*reader, lease.config());
    loaded.arrival = std::min(loaded.arrival, header.arrival());
    loaded.exact_length = std::min(loaded.exact_length, header.exact_length);
  }
  const auto has_states = [](const OpenSnapshot& own) { return !own.header.state_lengths.empty(); };
  if (std::ranges::count_if(pieces, has_states) > 1) {
    pieces.back().reader->Refuse("has states in more than one part");
  }
  const std::vector<int64_t> firsts = FirstsOf(lease, pieces);
  loaded.firsts = firsts;
  loaded.window = first.window;
  loaded.spans = first.spans;
  lease.Grow(first.num_slots(), &loaded);
  std::vector<float> importance;
  for (const auto& [reader, header] : pieces) importance = ReadTensors(lease, header, *reader);
  loaded.importance = importance;
  lease.Keep(loaded);
}

// Fills in what follows from the header's range of tokens.
void DescribeTokens(const Lease& lease, SnapshotHeader& header) {
  header.spans = lease.sequence().spans.List(header.begin, header.end);
  for (int64_t layer = 0; layer < lease.config().num_layers; ++layer) {
    const int64_t first = lease.FirstToSave(layer, header.begin, header.end);
    if (first == header.begin) continue;
    header.firsts.resize(lease.config().num_layers, header.begin);
    header.firsts[layer] = first;
  }
}

void SaveFile(Cache cache, int64_t id, Text path, MaybeTokens tokens, Text salt, bool durable) {
  AtomicFile file(path);
  {
    Lease lease(cache->state(), id, Lease::kIdle);
    CheckCommitted(id, lease.sequence());
    SnapshotHeader header = WholeHeader(lease, /*with_checkpoints=*/tokens.has_value());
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
  if (reader.Has("tokens") && reader.Text("model_id").empty() &&
      cache->identity().model_id.empty()) {
    cache->WarnOnce(Withheld::kAnonymousSnapshot);
  }
  Load(cache->state(), id, reader);
}

ffi::Tensor EncodeLeased(Lease& lease, int64_t begin, ffi::Optional<int64_t> end,
                         MaybeTokens tokens, Text salt, const ffi::Optional<ffi::Shape>& layers) {
  const int64_t stop = CheckTokenRange(lease, begin, AsOptional(end));
  if (tokens.has_value() && stop > lease.exact_length()) {
    Fail(Error::kValue, "these tokens are not exact, so no store may offer them");
  }
  const bool states_only =
      lease.identity().states != nullptr &&
      std::ranges::equal(AsInts(layers).value_or(Ints()), std::array{kStatesLayer});
  SnapshotHeader header = states_only       ? StatesHeader(lease, begin, stop)
                          : end.has_value() ? RangeHeader(lease, begin, stop)
                                            : WholeHeader(lease);
  if (layers.has_value() && !states_only) {
    std::vector<int64_t> firsts(lease.config().num_layers, stop);
    for (const int64_t layer : layers.value()) {
      firsts[CheckRange("a layer", layer, 0, std::ssize(firsts) - 1)] = begin;
      if (header.first(layer) > begin)
        Fail(Error::kValue, "layer ", layer, " has freed these tokens");
    }
    header.firsts = std::move(firsts);
  }
  NameTokens(header, AsInts(tokens), salt);
  return Encode(lease, header);
}

// Tokens [begin, end), or with no end the whole sequence; of some `layers`, or of all. In place of
// a sequence it takes a prefix from a backlog.
ffi::Tensor EncodeEntry(Cache cache, ffi::AnyView sequence, int64_t begin,
                        ffi::Optional<int64_t> end, MaybeTokens tokens, Text salt,
                        const ffi::Optional<ffi::Shape>& layers) {
  if (const auto* taken = sequence.as<TakenPrefixObj>()) {
    if (!taken->cache.same_as(cache)) Fail(Error::kValue, "the prefix is in another cache");
    const int64_t stop = end.value_or(std::ssize(taken->prefix.tokens));
    const OnThisThread in_background;  // the workers are for steps
    Lease lease(cache->state(), taken->prefix, begin, stop);
    return EncodeLeased(lease, begin, stop, tokens, salt, layers);
  }
  const SeqId id = IdOf(cache, sequence);
  Lease lease(cache->state(), id, Lease::kIdle);
  if (CheckTokenRange(lease, begin, AsOptional(end)) > lease.sequence().committed()) {
    CheckCommitted(id, lease.sequence());
  }
  return EncodeLeased(lease, begin, end, tokens, salt, layers);
}

// The entries must start where the sequence ends, and hold `tokens` if they are given.
void AppendEntries(Cache cache, ffi::AnyView sequence, const ffi::Array<ffi::Tensor>& entries,
                   MaybeTokens tokens, Text salt, Text name) {
  std::deque<MemorySource> sources;
  std::deque<SnapshotReader> readers;
  for (const ffi::Tensor& data : entries) {
    readers.emplace_back(sources.emplace_back(ByteArg({"data", data})), name);
  }
  CheckRange("the number of entries", std::ssize(readers), 1, kNoLimit);
  Lease lease(cache->state(), IdOf(cache, sequence), Lease::kIdle);
  const std::optional<Ints> asked = AsInts(tokens);
  std::vector<OpenSnapshot> pieces;
  for (SnapshotReader& reader : readers) {
    const SnapshotHeader& header =
        pieces.emplace_back(OpenSnapshot{&reader, SnapshotHeader::Read(reader, lease.identity())})
            .header;
    if (asked &&
        (!header.tokens || !std::ranges::equal(*header.tokens, *asked) || header.salt != salt)) {
      reader.Refuse("holds other tokens or another salt than those asked for");
    }
  }
  Append(lease, pieces);
}

void CheckFit(Cache cache, ffi::TensorView data, Text name) {
  const MemorySource source(ByteArg({"data", data}));
  const SnapshotReader reader(source, name);
  SnapshotHeader::Read(reader, cache->identity());
  CheckCausalLayers(reader, cache->config());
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

// python/kvffi/_snapshot.py explains the fields.
OptionMap DescribeIdentity(Cache cache) {
  const CacheIdentity identity = cache->identity();
  const CacheConfig& config = cache->config();
  std::vector<int64_t> groups;
  groups.reserve(config.places.size());
  for (const LayerPlace place : config.places) {
    groups.push_back(config.groups[place.group].frees_pages() ? place.group : -1);
  }
  return {{"text", IdentityText(identity)},
          {"late_window", identity.windows.late_size()},
          {"window_matters_after", identity.windows.ConfiguredHoldsFor()},
          {"entry_tokens", EntryTokens(config.record_tokens)},
          {"groups", ffi::Shape(groups)},
          {"has_states", identity.states != nullptr},
          {"has_one_shape", config.HasOneShape() && config.shape(0).v_head_dim == 0}};
}

}  // namespace

SnapshotHeader WholeHeader(Lease& lease, bool with_checkpoints) {
  const Sequence& seq = lease.sequence();
  SnapshotHeader header = RangeHeader(lease, 0, 0);
  header.end = seq.length;
  DescribeTokens(lease, header);
  header.has_importance = !seq.retrieval.importance.empty();
  if (lease.identity().states != nullptr) {
    header.state_lengths = lease.BorrowStates(seq.length, with_checkpoints);
  }
  Window& window = header.window = seq.window;
  const int64_t record = header.record_tokens();
  const int64_t empty =
      RoundDown(window.sinks + window.gap, record) - RoundUp(window.sinks, record);
  window.gap -= std::max<int64_t>(0, empty);
  if (!header.storage.quantized()) window.gap = 0;
  header.has_tail = HasTail(lease, header, 0);
  return header;
}

bool HasTail(const Lease& lease, const SnapshotHeader& header, int64_t layer) {
  if (!header.MayHaveTail()) return false;
  const PageTable table = lease.Tokens(layer, 0, 0).table;
  const int64_t last = RoundDown(header.end + table.gap, rotated::kTokens) - 1;
  return last >= table.first && table.Locate(table.Slot(last) / kTileTokens) < 0;
}

SnapshotHeader RangeHeader(const Lease& lease, int64_t begin, int64_t end) {
  const CacheConfig& config = lease.config();
  const Window& window = lease.sequence().window;
  if (window.dropped > 0 && end > window.sinks) {
    Fail(Error::kValue, "the window has dropped tokens from this range; save the whole sequence");
  }
  if (begin % config.alignment != 0) {
    Fail(Error::kValue, "a range of quantized tokens must start at a multiple of ",
         config.alignment, ", not at ", begin);
  }
  SnapshotHeader header = {.begin = begin,
                           .end = end,
                           .layer_end = config.num_layers,
                           .storage = config.shape(0).storage,
                           .exact_length = lease.exact_length()};
  DescribeTokens(lease, header);
  return header;
}

SnapshotHeader StatesHeader(Lease& lease, int64_t begin, int64_t end) {
  SnapshotHeader header = RangeHeader(lease, begin, end);
  header.firsts.assign(lease.config().num_layers, end);
  header.state_lengths = lease.BorrowStates(CheckRange("end", end, begin + 1, kMaxTokens));
  return header;
}

ffi::Tensor Encode(const Lease& lease, SnapshotHeader header) {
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
  // Until the host tells the layer window, the snapshot's is more likely right than the default.
  if (identity.windows.is_guess() && identity.windows.ConfiguredHoldsFor() == kNoLimit) {
    loaded.late_window = LayerWindowOf(reader);
    if (loaded.late_window > 0) identity.windows.Assume(loaded.late_window);
  }
  const OpenSnapshot snapshot = {&reader, SnapshotHeader::Read(reader, identity)};
  for (int64_t layer = 0; layer < lease.config().num_layers; ++layer) {
    const int64_t first = snapshot.header.first(layer);
    if (first <= snapshot.header.begin) continue;
    if (identity.ReachOf(layer).limited() && identity.HasEnough(layer, first, snapshot.header.end))
      continue;
    reader.Refuse("lacks tokens that layer ", layer, " needs, as a store's entry does");
  }
  if (identity.states != nullptr && snapshot.header.end > 0 &&
      snapshot.header.state_lengths.empty()) {
    reader.Refuse("lacks the recurrent states after its tokens, as a store's entry does");
  }
  if (snapshot.header.tokens) loaded.tokens = *snapshot.header.tokens;
  loaded.salt = snapshot.header.salt;
  Append(lease, {&snapshot, 1}, loaded);
}

TVM_FFI_STATIC_INIT_BLOCK() {
  GlobalDef()
      .def("kvffi.cache.save", SaveFile)
      .def("kvffi.cache.load", LoadFile)
      .def("kvffi._snapshot.encode", EncodeEntry)
      .def("kvffi._snapshot.append", AppendEntries)
      .def("kvffi._snapshot.check_fit", CheckFit)
      .def("kvffi._snapshot.describe", DescribeFile)
      .def("kvffi._snapshot.identity", DescribeIdentity);
}

}  // namespace kvffi
