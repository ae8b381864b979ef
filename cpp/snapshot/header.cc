#include "snapshot/header.h"

#include <map>

#include "snapshot/fields.h"
#include "support/tensor.h"

namespace kvffi {
namespace {

// A window changes nothing until a sequence outgrows it.
void CheckLateWindow(const SnapshotReader& reader, int64_t tokens, int64_t window) {
  const int64_t saved = LayerWindowOf(reader);
  if (saved == 0 || tokens <= LayerWindows::AgreeFor(saved, window)) return;
  reader.Refuse("holds wrong keys for this model: its ", tokens, " tokens were computed with ",
                "layer_windows of ", saved, ", but the model's window is ", window,
                "; compute them again");
}

void AddTensors(const SnapshotHeader& header, const CacheIdentity& identity, Manifest& manifest) {
  const CacheConfig& config = *identity.config;
  // Wider elements come first, so that every tensor is aligned.
  using Tensor = std::tuple<std::string, DLDataType, std::vector<int64_t>>;
  std::multimap<int, Tensor, std::greater<>> by_width;
  const auto add = [&](std::string name, DLDataType type, std::vector<int64_t> shape) {
    by_width.emplace(type.bits, Tensor(std::move(name), type, std::move(shape)));
  };
  if (header.has_importance) {
    add("importance", kFloat32,
        {header.layer_end - header.layer_begin, header.end - header.begin, config.most_qo_heads});
  }
  for (const Section& section : header.Sections()) {
    const LayerShape& shape = config.shape(section.layer);
    for (const Side side : shape.stored_sides()) {
      add(section.TensorName(side, false), ToDLDataType(header.RowType(config, side)),
          {section.num_layers, section.num_rows, shape.num_kv_heads, shape.dim(side)});
      if (section.HasFirstTile(header.storage)) {
        add(section.FirstTileName(side), ToDLDataType(config.dtype),
            {section.num_layers, kTileTokens, shape.num_kv_heads, shape.dim(side)});
      }
      if (!header.storage.quantized()) continue;
      add(section.TensorName(side, true), kUInt8,
          {section.num_layers, section.num_records, shape.num_kv_heads,
           shape.RecordSize(side, header.storage.of(side))});
    }
  }
  for (int64_t i = 0; !header.state_lengths.empty() && i < identity.states->size(); ++i) {
    auto [shape, type] = identity.states->shapes[i];
    shape.insert(shape.begin(), std::ssize(header.state_lengths));
    add(StateTensorName(i), ToDLDataType(type), std::move(shape));
  }
  for (auto& [bits, tensor] : by_width) {
    auto& [name, type, shape] = tensor;
    manifest.AddTensor(std::move(name), type, std::move(shape));
  }
}

Window ReadWindow(const SnapshotReader& reader, const SnapshotHeader& header) {
  if (!reader.Has("window_size")) return {};
  Window window;
  window.size = reader.Integer("window_size", 1, kMaxTokens);
  window.sinks = reader.Integer("window_sinks", 0, window.size);
  window.dropped =
      reader.Integer("window_dropped", 0, header.end < window.sinks ? 0 : kMaxTokens - header.end);
  window.gap = reader.Integer(
      "window_gap", 0,
      header.storage.quantized() ? std::min<int64_t>(window.dropped, 2 * header.record_tokens() - 2)
                                 : 0);
  if (header.begin != 0) reader.Refuse("is damaged: it has a window, but not its first tokens");
  return window;
}

std::vector<int64_t> ReadFirsts(const SnapshotReader& reader, const SnapshotHeader& header,
                                int64_t num_layers) {
  if (!reader.Has("layer_starts")) return {};
  std::vector<int64_t> firsts = ReadList<int64_t>(reader, "layer_starts");
  const auto fits = [&](int64_t first) {
    return first == header.begin || first == header.end ||
           (first % header.record_tokens() == 0 && header.begin < first && first < header.end);
  };
  if (!header.by_layer || std::ssize(firsts) != num_layers || header.window.size > 0 ||
      !std::ranges::all_of(firsts, fits)) {
    reader.Refuse("is damaged: its layer_starts do not fit its tokens");
  }
  return firsts;
}

std::vector<Span> ReadSpans(const SnapshotReader& reader, const SnapshotHeader& header) {
  if (!reader.Has("bidirectional")) return {};
  auto spans = Unflatten(ReadList<int64_t>(reader, "bidirectional"), header.begin, header.end);
  if (spans && !spans->empty()) return *std::move(spans);
  reader.Refuse("is damaged: its bidirectional spans do not fit its tokens");
}

std::vector<int64_t> ReadStateLengths(const SnapshotReader& reader, const SnapshotHeader& header,
                                      const CacheIdentity& identity) {
  if (identity.states != nullptr && (!header.by_layer || header.window.size > 0)) {
    reader.Refuse("is damaged: it has states, and a sliding window or an earlier format");
  }
  if (!reader.Has("state_lengths")) return {};
  std::vector<int64_t> lengths = ReadList<int64_t>(reader, "state_lengths");
  if (identity.states == nullptr || lengths.empty() || lengths.front() <= header.begin ||
      lengths.back() != header.end ||
      std::ranges::adjacent_find(lengths, std::greater_equal()) != lengths.end()) {
    reader.Refuse("is damaged: its state_lengths do not fit its tokens");
  }
  return lengths;
}

}  // namespace

std::string Section::TensorName(Side side, bool records) const {
  return Concat(side == Side::kKey ? "k" : "v", records ? "_groups" : "", suffix);
}

std::string Section::FirstTileName(Side side) const {
  return Concat(side == Side::kKey ? "k" : "v", "_first", suffix);
}

std::vector<Section> SnapshotHeader::Sections() const {
  const auto make = [&](int64_t layer, int64_t count, std::string suffix) {
    const int64_t slots = end - first(layer) + window.gap;
    const int64_t records = storage.quantized() ? slots / record_tokens() : 0;
    const int64_t sealed = (records - (has_tail && records > 0 ? 1 : 0)) * record_tokens();
    return Section{layer,
                   count,
                   first(layer),
                   records,
                   slots - sealed,
                   first(layer) + sealed,
                   std::move(suffix)};
  };
  if (!by_layer) return {make(layer_begin, layer_end - layer_begin, "")};
  std::vector<Section> sections;
  for (int64_t layer = layer_begin; layer < layer_end; ++layer) {
    if (first(layer) < end + window.gap) sections.push_back(make(layer, 1, Concat(".", layer)));
  }
  return sections;
}

Manifest SnapshotHeader::ToManifest(const CacheIdentity& identity) {
  Manifest manifest;
  manifest.format_version =
      std::max({Describe(storage.k).format_version, Describe(storage.v).format_version,
                firsts.empty() && spans.empty() ? 1 : 2});
  const bool by_default = end + window.dropped <= identity.windows.ConfiguredHoldsFor();
  WriteIdentity(identity, by_default ? 0 : identity.windows.size(), manifest);
  by_layer = manifest.format_version >= 2;
  auto& fields = manifest.metadata;
  fields["k_dtype"] = DtypeName(storage.k);
  fields["v_dtype"] = DtypeName(storage.v);
  fields["start"] = NumberText(begin);
  fields["length"] = NumberText(end - begin);
  fields["layer_begin"] = NumberText(layer_begin);
  fields["layer_end"] = NumberText(layer_end);
  if (window.size > 0) {
    fields["window_size"] = NumberText(window.size);
    fields["window_sinks"] = NumberText(window.sinks);
    fields["window_dropped"] = NumberText(window.dropped);
    fields["window_gap"] = NumberText(window.gap);
  }
  if (has_tail) fields["tail"] = NumberText(rotated::kTokens);
  if (exact_length < end) fields["exact_length"] = NumberText(exact_length);
  if (!firsts.empty()) fields["layer_starts"] = ListText(firsts);
  if (!spans.empty()) fields["bidirectional"] = ListText(Flatten(spans));
  if (!state_lengths.empty()) fields["state_lengths"] = ListText(state_lengths);
  if (tokens) {
    fields["tokens"] = ListText(*tokens);
    fields["salt"] = salt;
  }
  AddTensors(*this, identity, manifest);
  return manifest;
}

SnapshotHeader SnapshotHeader::Read(const SnapshotReader& reader, const CacheIdentity& identity) {
  CheckIdentity(reader, identity);
  const CacheConfig& config = *identity.config;
  SnapshotHeader header;
  header.storage = {ReadType(reader, "k_dtype"), ReadType(reader, "v_dtype")};
  const TileFormat storage = config.shape(0).storage;  // a file has one for all its layers
  if (header.storage.quantized() && header.storage != storage) {
    reader.Refuse("does not fit this cache: its kv_dtype is (", DtypeName(header.storage.k), ", ",
                  DtypeName(header.storage.v), "), but the cache's is (", DtypeName(storage.k),
                  ", ", DtypeName(storage.v), "); only a float snapshot loads into other storage");
  }
  header.begin = reader.Integer("start", 0, kMaxTokens);
  header.end = header.begin + reader.Integer("length", 0, kMaxTokens - header.begin);
  if (header.storage.quantized() && header.begin % header.record_tokens() != 0)
    reader.Refuse("is damaged: it starts inside a record");
  header.layer_begin = reader.Integer("layer_begin", 0, config.num_layers - 1);
  header.layer_end = reader.Integer("layer_end", header.layer_begin + 1, config.num_layers);
  header.window = ReadWindow(reader, header);
  header.by_layer = reader.Integer("format_version", 1, kFormatVersion) >= 2;
  if (!header.by_layer && !config.HasOneShape())
    reader.Refuse("is damaged: format 1 cannot have layers of different shapes");
  header.has_tail = reader.Has("tail");
  if (header.has_tail &&
      (!header.MayHaveTail() || reader.Text("tail") != NumberText(rotated::kTokens))) {
    reader.Refuse("is damaged: its tail does not fit its tokens");
  }
  header.firsts = ReadFirsts(reader, header, config.num_layers);
  header.spans = ReadSpans(reader, header);
  header.state_lengths = ReadStateLengths(reader, header, identity);
  if (identity.windows.is_late()) {
    CheckLateWindow(reader, header.end + header.window.dropped, identity.windows.size());
  }
  if (reader.Has("exact_length")) {
    header.exact_length = reader.Integer("exact_length", 0, header.end);
  }
  // A span that was dropped or cut is no longer listed, but has left its mark on the keys.
  if (!header.spans.empty() || header.window.dropped > 0 || header.exact_length < header.end) {
    CheckCausalLayers(reader, config);
  }
  header.has_importance = reader.manifest().FindTensor("importance") != nullptr;
  if (reader.Has("tokens")) {
    header.tokens = ReadList<int64_t>(reader, "tokens");
    header.salt = reader.Text("salt");
  }
  Manifest expected;
  AddTensors(header, identity, expected);
  const auto present = [&](const TensorEntry& tensor) {
    const TensorEntry* found = reader.manifest().FindTensor(tensor.name);
    return found != nullptr && found->dtype == tensor.dtype && found->shape == tensor.shape;
  };
  if (expected.tensors.size() != reader.manifest().tensors.size() ||
      !std::ranges::all_of(expected.tensors, present)) {
    reader.Refuse("is damaged: its tensors are not those that its metadata describes");
  }
  return header;
}

}  // namespace kvffi
