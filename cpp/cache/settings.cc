#include "cache/settings.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/variant.h>

#include <algorithm>

#include "format/type_names.h"
#include "support/device.h"

namespace kvffi {
namespace {

// "q8", or the keys' and the values' types with a comma between them.
TileFormat ParseFormat(std::string_view text) {
  const size_t comma = text.find(',');
  const Dtype k = ParseStorageType("kv_dtype", text.substr(0, comma));
  const Dtype v = comma == text.npos ? k : ParseStorageType("kv_dtype", text.substr(comma + 1));
  CheckStorage({k, v});
  return {k, v};
}

template <typename Enum>
Enum ReadChoice(Options& options, const char* name, Enum fallback,
                std::initializer_list<std::string_view> choices) {
  const std::optional<std::string> given = options.Find<std::string>(name);
  if (!given) return fallback;
  std::string plain = PlainWord(*given);
  std::ranges::replace(plain, '-', '_');
  const auto* found = std::ranges::find(choices, plain);
  if (found != choices.end()) return static_cast<Enum>(found - choices.begin());
  std::string names;
  for (const std::string_view choice : choices) names += Concat(names.empty() ? "" : ", ", choice);
  Fail(Error::kValue, name, " must be one of ", names, ", but is ", Quote(*given));
}

// JSON has no devices, so there it is "cpu", "cuda" or "cuda:1".
DLDevice ReadDevice(Options& options) {
  const auto text = options.Get("device", ffi::Variant<DLDevice, ffi::String>(kCpu));
  if (const auto device = text.as<DLDevice>()) return *device;
  return ParseDevice("device", std::string(text.get<ffi::String>()));
}

RetrievalConfig ReadRetrieval(Options options) {
  RetrievalConfig config;
  const auto read = [&](const char* name, auto& field) { field = options.Get(name, field); };
  read("budget", config.budget);
  read("first", config.first);
  read("latest", config.latest);
  read("dense_layers", config.dense_layers);
  read("anchor_tokens", config.anchor_tokens);
  read("accumulate", config.accumulate);
  read("measure", config.measure);
  read("token_step", config.token_step);
  read("layer_step", config.layer_step);
  config.anchor =
      ReadChoice(options, "anchor", config.anchor, {"mean", "max", "quest", "stride", "important"});
  config.selection =
      ReadChoice(options, "selection", config.selection, {"layer", "kv_head", "query_head"});
  options.RefuseUnknown();
  config.Check(/*page_size=*/1);  // what is wrong for any cache, before a model has been loaded
  return config;
}

}  // namespace

void StorageSettings::ApplyTo(LayerShape& shape, CacheConfig& config) const {
  shape.storage = storage.value_or(TileFormat{shape.dtype, shape.dtype});
  config.retrieval = retrieval;
}

StorageSettings ReadStorageSettings(Options& options) {
  StorageSettings settings;
  if (const auto text = options.Find<std::string>("kv_dtype"))
    settings.storage = ParseFormat(*text);
  if (const auto map = options.Find<OptionMap>("retrieval")) {
    settings.retrieval = ReadRetrieval(Options(*map));
  }
  return settings;
}

CacheConfig ReadCacheConfig(Options& options) {
  CacheConfig config;
  LayerShape shape;
  const auto num_layers = options.Require<int64_t>("num_layers");
  shape.num_qo_heads = options.Require<int64_t>("num_qo_heads");
  shape.num_kv_heads = options.Require<int64_t>("num_kv_heads");
  shape.head_dim = options.Require<int64_t>("head_dim");
  shape.latent_dim = options.Get<int64_t>("latent_dim", 0);
  shape.dtype = ParseFloatType("dtype", options.Get<std::string>("dtype", "float16"));
  const auto windows = options.Get("layer_windows", ffi::Shape(std::vector<int64_t>()));
  config.device = CheckDevice(ReadDevice(options));
  config.constant_prefix_hash = options.Get("_constant_prefix_hash", false);
  config.test_partitions = options.Get("_num_groups", config.test_partitions);
  ReadStorageSettings(options).ApplyTo(shape, config);
  config.page_size = options.Get("page_size", shape.record_tokens());
  config.num_pages = PagesFor(options.Require<int64_t>("max_tokens"), config.page_size);
  config.SetLayers(num_layers, shape, {windows.data(), windows.size()});
  if (const auto tokens = options.Find<int64_t>("window_tokens")) {
    config.window_pages =
        CeilDiv(CheckRange("window_tokens", *tokens, 1, kMaxTokens), config.page_size);
  }
  ReadLayers(options, config);
  return config;
}

std::vector<StateShape> ReadStateShapes(Options& options) {
  std::vector<StateShape> shapes;
  for (const OptionMap& given : options.Get("states", ffi::Array<OptionMap>())) {
    Options state(given);
    const auto shape = state.Require<ffi::Shape>("shape");
    shapes.push_back({{shape.begin(), shape.end()},
                      ParseFloatType(Concat("the dtype of state ", shapes.size()),
                                     state.Get<std::string>("dtype", "float32"))});
    state.RefuseUnknown();
  }
  return shapes;
}

Rope ReadRope(const std::optional<OptionMap>& options, int64_t head_dim) {
  if (!options) return {};
  Options rope(*options);
  const auto given = rope.Get("frequencies", ffi::Array<double>());
  const int64_t dim = given.empty() ? head_dim : 2 * static_cast<int64_t>(given.size());
  const RopeShape shape = {rope.Get("dim", dim), rope.Get("interleaved", false)};
  const RopeMode mode = rope.Get("inline", false) ? RopeMode::kInline : RopeMode::kNormal;
  auto rotation = MakeRotation(head_dim, shape, rope.Get("theta", 10000.0), rope.Get("scale", 1.0),
                               {given.begin(), given.end()});
  rope.RefuseUnknown();
  return {mode, std::move(rotation)};
}

}  // namespace kvffi
