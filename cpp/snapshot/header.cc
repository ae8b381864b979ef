#include "snapshot/header.h"

#include <array>
#include <charconv>
#include <cmath>

#include "format/type_names.h"
#include "support/json.h"

namespace kvffi {
namespace {

using Fields = std::vector<std::pair<std::string, std::string>>;

// The shortest text that reads back as the same number, whatever the locale.
template <typename Number>
std::string NumberText(Number value) {
  std::array<char, 32> text;
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

template <typename Number>
std::string ListText(const std::vector<Number>& values) {
  std::string text;
  for (const Number value : values) text += (text.empty() ? "" : ",") + NumberText(value);
  return "[" + text + "]";
}

template <typename Number>
std::vector<Number> ParseNumbers(const SnapshotReader& reader, const char* field,
                                 std::string_view text) {
  std::vector<Number> values;
  const char* end = text.data() + text.size();
  for (const char* at = text.data(); at != end;) {
    const bool separated = values.empty() || *at++ == ',';
    const auto [next, error] = std::from_chars(at, end, values.emplace_back());
    if (!separated || error != std::errc())
      reader.Refuse("is damaged: its ", field, " are not numbers");
    at = next;
  }
  return values;
}

template <typename Number>
std::vector<Number> ReadList(const SnapshotReader& reader, const char* field) {
  const std::string_view text = reader.Text(field);
  if (!text.starts_with('[') || !text.ends_with(']'))
    reader.Refuse("is damaged: its ", field, " are no list");
  return ParseNumbers<Number>(reader, field, text.substr(1, text.size() - 2));
}

Dtype ReadType(const SnapshotReader& reader, const char* field, bool may_be_quantized = true) {
  const std::string& name = reader.Text(field);
  const std::optional<Dtype> type = FindStorageType(name);
  if (type && name == DtypeName(*type) && (may_be_quantized || !IsQuantized(*type))) return *type;
  reader.Refuse("has the unknown ", field, " ", Quote(name));
}

// The fields that must be equal to the letter. A positive `window` replaces that of each layer.
Fields ExactFields(const CacheIdentity& identity, int64_t window = 0) {
  const CacheConfig& config = *identity.config;
  std::vector<int64_t> windows = config.layer_windows;
  for (int64_t& size : windows) size = size > 0 && window > 0 ? window : size;
  if (std::ranges::count(windows, 0) == std::ssize(windows)) windows.clear();
  Fields fields = {{"content", "sequence"},
                   {"model_id", identity.model_id},
                   {"num_layers", NumberText(config.num_layers)},
                   {"first_layer", NumberText(config.first_layer)},
                   {"num_qo_heads", NumberText(config.num_qo_heads)},
                   {"num_kv_heads", NumberText(config.num_kv_heads)},
                   {"head_dim", NumberText(config.head_dim)},
                   {"latent_dim", NumberText(config.latent_dim)},
                   {"layer_windows", ListText(windows)},
                   {"dtype", DtypeName(config.dtype)},
                   {"rope_mode", RopeModeName(identity.config->rope.mode)}};
  if (identity.config->rope.mode != RopeMode::kNone) {
    fields.emplace_back("rope_theta", NumberText(identity.config->rope.rotation->theta));
    fields.emplace_back("rope_scale", NumberText(identity.config->rope.rotation->scale));
  }
  return fields;
}

void CheckIdentity(const SnapshotReader& reader, const CacheIdentity& identity) {
  const int64_t window = identity.late_window > 0 ? LayerWindowOf(reader) : 0;
  for (const auto& [field, own] : ExactFields(identity, window)) {
    if (reader.Text(field) == own) continue;
    reader.Refuse("does not fit this cache: its ", field, " is ", Quote(reader.Text(field)),
                  ", but the cache's is ", Quote(own));
  }
  if (identity.config->rope.mode == RopeMode::kNone) return;
  // Not to the letter: machines differ in the last bits of a sine, and 16-bit models round it.
  const auto near = [](float a, float b) { return std::abs(a - b) <= 0.02F; };
  if (!std::ranges::equal(ReadList<float>(reader, "rope_signature"),
                          identity.config->rope.rotation->signature, near)) {
    reader.Refuse("does not fit this cache: its rope_signature differs, so its RoPE has other ",
                  "frequencies, scaling or pairing");
  }
}

// A window changes nothing until a sequence outgrows it.
void CheckLateWindow(const SnapshotReader& reader, int64_t tokens, int64_t window) {
  const int64_t saved = LayerWindowOf(reader);
  if (saved == 0 || saved == window || tokens <= std::min(saved, window)) return;
  reader.Refuse("holds wrong keys for this model: its ", tokens, " tokens were computed with ",
                "layer_windows of ", saved, ", but the model's window is ", window,
                "; compute them again");
}

void AddTensors(const SnapshotHeader& header, const CacheConfig& config, Manifest& manifest) {
  const int64_t layers = header.layer_end - header.layer_begin;
  // Wider elements first, so that every tensor is aligned.
  if (header.has_importance) {
    manifest.AddTensor("importance", "F32",
                       {layers, header.end - header.begin, config.num_qo_heads});
  }
  const bool values_first = header.RowType(config, Side::kValue) == Dtype::kFloat32 &&
                            header.RowType(config, Side::kKey) != Dtype::kFloat32;
  for (const bool keys : {!values_first, values_first}) {
    if (!keys && config.latent()) continue;
    manifest.AddTensor(
        keys ? "k" : "v",
        Describe(header.RowType(config, keys ? Side::kKey : Side::kValue)).safetensors_name,
        {layers, header.num_rows(), config.num_kv_heads, config.head_dim});
  }
  if (!header.storage.quantized()) return;
  const auto add_groups = [&](const char* name, Side side, Dtype type) {
    manifest.AddTensor(
        name, "U8",
        {layers, header.num_tiles(), config.num_kv_heads, config.RecordSize(side, type)});
  };
  add_groups("k_groups", Side::kKey, header.storage.k);
  if (!config.latent()) add_groups("v_groups", Side::kValue, header.storage.v);
}

Window ReadWindow(const SnapshotReader& reader, const SnapshotHeader& header) {
  if (!reader.manifest().metadata.contains("window_size")) return {};
  Window window;
  window.size = reader.Integer("window_size", 1, kMaxTokens);
  window.sinks = reader.Integer("window_sinks", 0, window.size);
  window.dropped =
      reader.Integer("window_dropped", 0, header.end < window.sinks ? 0 : kMaxTokens - header.end);
  window.gap = reader.Integer(
      "window_gap", 0, header.storage.quantized() ? std::min<int64_t>(window.dropped, 30) : 0);
  if (header.begin != 0) reader.Refuse("is damaged: it has a window, but not its first tokens");
  return window;
}

class RecordedRotation final : public Rotation {
  void Tabulate(std::span<const int32_t> /*positions*/, float* /*table*/) override {
    Fail(Error::kRuntime, "this cache was made to hold a snapshot, and cannot apply its RoPE");
  }
};

Rope RopeFor(const SnapshotReader& reader) {
  const std::string& mode = reader.Text("rope_mode");
  if (mode == RopeModeName(RopeMode::kNone)) return {};
  const auto number = [&](const char* field) {
    const auto values = ParseNumbers<double>(reader, field, reader.Text(field));
    return values.empty() ? 0 : values.front();
  };
  auto rotation = std::make_unique<RecordedRotation>();
  rotation->theta = number("rope_theta");
  rotation->scale = number("rope_scale");
  rotation->signature = ReadList<float>(reader, "rope_signature");
  return {mode == RopeModeName(RopeMode::kInline) ? RopeMode::kInline : RopeMode::kNormal,
          std::move(rotation)};
}

}  // namespace

int64_t LayerWindowOf(const SnapshotReader& reader) {
  const std::vector<int64_t> windows = ReadList<int64_t>(reader, "layer_windows");
  return windows.empty() ? 0 : std::clamp<int64_t>(std::ranges::max(windows), 0, kMaxTokens);
}

std::string IdentityText(const CacheIdentity& identity) {
  const CacheConfig& config = *identity.config;
  std::string text = Concat(DtypeName(config.storage.k), ",", DtypeName(config.storage.v));
  for (const auto& [field, value] : ExactFields(identity))
    text += Concat(";", field, "=", JsonString(value));
  if (config.rope.mode == RopeMode::kNone) return text;
  // Coarse, so that machines agree. Loading compares the signature more closely.
  std::vector<int64_t> coarse;
  for (const float value : config.rope.rotation->signature)
    coarse.push_back(std::lround(value * 2));
  return text + ";rope_signature=" + ListText(coarse);
}

Manifest SnapshotHeader::ToManifest(const CacheIdentity& identity) const {
  Manifest manifest;
  manifest.format_version =
      std::max(Describe(storage.k).format_version, Describe(storage.v).format_version);
  auto& fields = manifest.metadata;
  const bool by_default = end + window.dropped <= identity.DefaultWindowHoldsFor();
  for (const auto& [field, value] : ExactFields(identity, by_default ? 0 : identity.late_window)) {
    fields[field] = value;
  }
  if (identity.config->rope.mode != RopeMode::kNone) {
    fields["rope_signature"] = ListText(identity.config->rope.rotation->signature);
  }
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
  if (exact_length < end) fields["exact_length"] = NumberText(exact_length);
  if (tokens) {
    fields["tokens"] = ListText(*tokens);
    fields["salt"] = salt;
  }
  AddTensors(*this, *identity.config, manifest);
  return manifest;
}

SnapshotHeader SnapshotHeader::Read(const SnapshotReader& reader, const CacheIdentity& identity) {
  CheckIdentity(reader, identity);
  const CacheConfig& config = *identity.config;
  SnapshotHeader header;
  header.storage = {ReadType(reader, "k_dtype"), ReadType(reader, "v_dtype")};
  if (header.storage.quantized() &&
      (header.storage.k != config.storage.k || header.storage.v != config.storage.v)) {
    reader.Refuse("does not fit this cache: its kv_dtype is (", DtypeName(header.storage.k), ", ",
                  DtypeName(header.storage.v), "), but the cache's is (",
                  DtypeName(config.storage.k), ", ", DtypeName(config.storage.v),
                  "); only a float snapshot loads into other storage");
  }
  header.begin = reader.Integer("start", 0, kMaxTokens);
  header.end = header.begin + reader.Integer("length", 0, kMaxTokens - header.begin);
  if (header.storage.quantized() && header.begin % kTileTokens != 0)
    reader.Refuse("is damaged: it starts inside a group");
  header.layer_begin = reader.Integer("layer_begin", 0, config.num_layers - 1);
  header.layer_end = reader.Integer("layer_end", header.layer_begin + 1, config.num_layers);
  header.window = ReadWindow(reader, header);
  if (identity.late_window > 0) {
    CheckLateWindow(reader, header.end + header.window.dropped, identity.late_window);
  }
  if (reader.manifest().metadata.contains("exact_length")) {
    header.exact_length = reader.Integer("exact_length", 0, header.end);
  }
  header.has_importance = reader.manifest().FindTensor("importance") != nullptr;
  if (reader.manifest().metadata.contains("tokens")) {
    header.tokens = ReadList<int64_t>(reader, "tokens");
    header.salt = reader.Text("salt");
  }
  Manifest expected;
  AddTensors(header, config, expected);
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

CacheConfig ConfigFor(const SnapshotReader& reader) {
  CacheConfig config;
  config.num_layers = reader.Integer("num_layers", 1, 4096);
  config.first_layer = reader.Integer("first_layer", 0, 4096);
  config.num_qo_heads = reader.Integer("num_qo_heads", 1, 4096);
  config.num_kv_heads = reader.Integer("num_kv_heads", 1, config.num_qo_heads);
  config.head_dim = reader.Integer("head_dim", 1, kMaxDim);
  config.latent_dim = reader.Integer("latent_dim", 0, config.head_dim);
  config.layer_windows = ReadList<int64_t>(reader, "layer_windows");
  config.dtype = ReadType(reader, "dtype", /*may_be_quantized=*/false);
  config.storage = {ReadType(reader, "k_dtype"), ReadType(reader, "v_dtype")};
  config.rope = RopeFor(reader);
  // A token takes at least a byte, which bounds what a false length could make us reserve.
  const int64_t most = std::min(kMaxTokens, reader.manifest().data_bytes());
  config.num_pages = reader.Integer("length", 0, most) / config.page_size + 3;
  return config;
}

}  // namespace kvffi
