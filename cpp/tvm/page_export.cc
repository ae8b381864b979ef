#include "tvm/page_export.h"

#include <iomanip>
#include <locale>

#include "cache/lease.h"
#include "format/type_names.h"
#include "snapshot/identity_fields.h"
#include "support/device.h"
#include "support/json.h"

namespace kvffi::page_export {
namespace {

using Fields = std::vector<std::pair<const char*, ffi::Any>>;

// The fields that TVM hashes, in its order.
Fields Layout(const PagedKVCache& cache) {
  const CacheConfig& config = cache->config();
  const TvmSettings& tvm = cache->tvm();
  if (config.latent() || config.largest_window > 0 || tvm.sliding_window || tvm.has_rope_factors) {
    Fail(Error::kValue, "TVM's checkpoints have no form for MLA, windows or longrope; use save");
  }
  if (cache->identity().states != nullptr) {
    Fail(Error::kValue, "TVM's checkpoints have no form for recurrent states; use save");
  }
  if (!IsPlain(config))
    Fail(Error::kValue, "TVM's checkpoints have no form for rules by layer; use save");
  return {{"format_version", 1},
          {"cache_type", "relax.vm.PagedAttentionKVCache"},
          {"page_size", config.page_size},
          {"num_layers", config.num_layers},
          {"layer_begin", config.first_layer},
          {"layer_end", config.first_layer + config.num_layers},
          {"num_qo_heads", config.shape(0).num_qo_heads},
          {"num_kv_heads", config.shape(0).num_kv_heads},
          {"qk_head_dim", config.shape(0).head_dim},
          {"v_head_dim", config.shape(0).head_dim},
          {"dtype", DtypeName(config.dtype)},
          {"rope_mode", RopeModeName(config.layers[0].rope.mode)},
          {"rotary_scale", tvm.rope_scale},
          {"rotary_theta", tvm.rope_theta},
          {"has_rope_ext_factors", false},
          {"support_sliding_window", false},
          {"support_layer_sliding_window", false},
          {"page_group_layout", "1,num_logical_pages,2,num_kv_heads,page_size,qk_head_dim"}};
}

std::string Text(const ffi::Any& value) {
  if (const auto text = value.as<ffi::String>()) return *text;
  const auto number = value.try_cast<double>();
  if (!number) return json::Stringify(value);
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::setprecision(17) << *number;
  return text.str();
}

// The fields that describe a sequence of `length` tokens.
Fields Contents(const CacheConfig& config, int64_t id, int64_t length) {
  const int64_t num_pages = CeilDiv(length, config.page_size);
  json::Array pages;
  for (int64_t i = 0; i < num_pages; ++i) {
    const int64_t start = i * config.page_size;
    pages.push_back(json::Object{{"logical_page_index", i},
                                 {"start_pos", start},
                                 {"length", std::min(config.page_size, length - start)}});
  }
  const ffi::Shape shape = {
      1, num_pages, 2, config.shape(0).num_kv_heads, config.page_size, config.shape(0).head_dim};
  json::Array groups;
  for (int64_t layer = 0; layer < config.num_layers; ++layer) {
    groups.push_back(json::Object{{"group_index", layer},
                                  {"layer_begin", config.first_layer + layer},
                                  {"layer_end", config.first_layer + layer + 1},
                                  {"num_logical_pages", num_pages},
                                  {"dtype", DtypeName(config.dtype)},
                                  {"shape", json::Array(shape.begin(), shape.end())},
                                  {"nbytes", shape.Product() * ElementBytes(config.dtype)}});
  }
  return {{"attn_kinds", json::Array(config.num_layers, ffi::Any("mha"))},
          {"seq_id", id},
          {"seq_length", length},
          {"logical_pages", pages},
          {"groups", groups}};
}

// Key order and the spelling of numbers do not matter.
bool Matches(const ffi::Any& found, const ffi::Any& expected) {
  if (const auto object = expected.as<json::Object>()) {
    const auto other = found.as<json::Object>();
    return other && std::all_of(object->begin(), object->end(), [&](const auto& field) {
             return Matches(other->Get(field.first).value_or(ffi::Any()), field.second);
           });
  }
  if (const auto array = expected.as<json::Array>()) {
    const auto other = found.as<json::Array>();
    return other && std::equal(other->begin(), other->end(), array->begin(), array->end(), Matches);
  }
  return Text(found) == Text(expected);
}

void CheckFields(const json::Object& metadata, const Fields& fields) {
  for (const auto& [name, expected] : fields) {
    const ffi::Any found = metadata.Get(name).value_or(ffi::Any());
    if (Matches(found, expected)) continue;
    if (expected.as<json::Array>())
      Fail(Error::kSnapshot, "the checkpoint's ", name, " do not fit");
    Fail(Error::kSnapshot, "the checkpoint's ", name, " is ", Quote(Text(found)),
         ", but this cache's is ", Quote(Text(expected)));
  }
}

// Calls copy(range, side, rows) for each page of a [1, page, side, head, token, channel] tensor.
template <typename Copy>
void ForEachPage(const CacheConfig& config, const TokenRange& range, const TensorArg& pages,
                 Copy copy) {
  const int64_t size = config.page_size;
  const int64_t heads = config.shape(0).num_kv_heads;
  const int64_t dim = config.shape(0).head_dim;
  pages.On(pages.on_gpu() ? config.device : kCpu).Type(config.dtype);
  pages.Shape({1, CeilDiv(range.end, size), 2, heads, size, dim}).Contiguous();
  const int64_t row = dim * ElementBytes(config.dtype);
  HeadRows rows = {pages.data(), row, row * size, config.dtype, pages.on_gpu()};
  for (int64_t start = 0; start < range.end; start += size) {
    for (const Side side : {Side::kKey, Side::kValue}) {
      copy(TokenRange{range.table, range.layer, start, std::min(range.end, start + size)}, side,
           rows);
      rows = rows.from(0, heads);
    }
  }
}

int64_t PlainLength(const Lease& lease) {
  const Sequence& seq = lease.sequence();
  if (seq.tree.empty() && seq.window.size == 0 && !seq.spans.AnyIn(0, seq.length))
    return seq.length;
  Fail(Error::kValue,
       "TVM's checkpoints have no form for a window, a bidirectional span or an uncommitted tree");
}

}  // namespace

std::string LayoutHash(const PagedKVCache& cache) {
  std::string text;
  for (const auto& [name, value] : Layout(cache)) text += Concat(name, "=", Text(value), ";");
  for (int64_t i = 0; i < cache->config().num_layers; ++i)
    text += i == 0 ? "attn_kinds=mha" : ",mha";
  uint64_t hash = 0xCBF29CE484222325;  // FNV-1a
  for (const unsigned char c : text) hash = (hash ^ c) * 0x100000001B3;
  return Concat(std::hex, std::setw(16), std::setfill('0'), hash);
}

std::string Metadata(const PagedKVCache& cache, int64_t id) {
  const int64_t length = PlainLength(Lease(cache->state(), id, Lease::kInspect));
  const TvmSettings& tvm = cache->tvm();
  json::Object metadata = {{"layout_hash", LayoutHash(cache)},
                           {"reserved_num_seqs", tvm.max_sequences},
                           {"num_total_pages", cache->config().num_pages},
                           {"prefill_chunk_size", tvm.prefill_chunk}};
  for (const auto& [name, value] : Layout(cache)) metadata.Set(name, value);
  for (const auto& [name, value] : Contents(cache->config(), id, length)) metadata.Set(name, value);
  return json::Stringify(metadata);
}

void ExportGroup(const PagedKVCache& cache, int64_t id, int64_t group, ffi::TensorView target) {
  const CacheConfig& config = cache->config();
  Layout(cache);  // raises if TVM has no form for this cache
  CheckRange("the group", group, 0, config.num_layers - 1);
  const Lease lease(cache->state(), id, Lease::kInspect);
  const int64_t length = PlainLength(lease);
  ForEachPage(config, lease.Tokens(group, 0, length), {"the pages", target},
              [&](const TokenRange& range, Side side, HeadRows rows) {
                if (range.end == length) {
                  ZeroBytes(rows.data, target.device(),
                            config.shape(0).num_kv_heads * rows.head_stride);
                }
                lease.backend().Read(range, side, rows);
              });
}

void PrepareImport(const PagedKVCache& cache, int64_t id, const ffi::String& text) {
  const CacheConfig& config = cache->config();
  const json::Object metadata =
      ParseJsonObject({text.data(), text.size()}, Error::kSnapshot, "the checkpoint's metadata");
  CheckFields(metadata, Layout(cache));
  CheckFields(metadata, {{"layout_hash", LayoutHash(cache)}});
  const auto length = metadata.Get("seq_length").value_or(ffi::Any()).as<int64_t>().value_or(-1);
  if (length < 0) Fail(Error::kSnapshot, "the checkpoint's seq_length is not a count");
  if (length > config.num_pages * config.page_size) {
    Fail(Error::kCacheFull, "the checkpoint has ", length, " tokens, but this cache holds ",
         config.num_pages * config.page_size);
  }
  CheckFields(metadata, Contents(config, id, length));
  cache->Clear(/*room=*/length);
  cache->AddSequence(id);
  try {
    cache->state().ReserveTokens(id, length);
  } catch (...) {  // another thread was quicker to take the pages
    cache->RemoveSequence(id);
    throw;
  }
}

void ImportGroup(const PagedKVCache& cache, int64_t id, int64_t group, ffi::TensorView source) {
  Lease lease(cache->state(), id, Lease::kFill);
  const CachedSequence& seq = lease.sequence();
  if (!seq.missing_layers[CheckRange("the group", group, 0, lease.config().num_layers - 1)]) {
    Fail(Error::kRuntime, SeqId(id).Name(), " is not waiting for layer ", group);
  }
  if (seq.reserved_from != 0) {
    Fail(Error::kRuntime, "this sequence is not being imported from a checkpoint");
  }
  ForEachPage(lease.config(), lease.Tokens(group, 0, seq.length), {"the pages", source},
              [&](const TokenRange& range, Side side, HeadRows rows) {
                lease.backend().Write(range, side, rows);
              });
  lease.MarkFilled(group);
}

}  // namespace kvffi::page_export
