#include "tvm/vllm/arguments.h"

#include <unordered_set>

#include "format/type_names.h"

namespace kvffi::vllm {
namespace {

TensorArg CheckRows(const char* name, ffi::TensorView view, const Cache& cache, int64_t tokens,
                    int64_t heads) {
  return TensorArg(name, view)
      .On(cache.device)
      .Type(cache.type)
      .Shape({tokens, heads, cache.head_size})
      .ContiguousRows();
}

std::vector<Cache> CheckLayers(const ffi::Array<ffi::Any>& caches) {
  if (caches.size() % 2 != 0) {
    Fail(Error::kValue, "caches must hold a key cache and a value cache for each layer, but has ",
         caches.size(), " entries");
  }
  std::vector<Cache> layers;
  for (size_t i = 0; i < caches.size(); i += 2) {
    const auto keys = caches[i].as<ffi::Tensor>();
    const auto values = caches[i + 1].as<ffi::Tensor>();
    if (!keys || !values || !keys->defined() || !values->defined())
      Fail(Error::kType, "caches must hold only tensors");
    layers.push_back(CheckCache(*keys, *values));
    TensorArg("every cache", *keys).On(layers.front().device);
  }
  return layers;
}

}  // namespace

void CheckHeadSize(int64_t head_size, Dtype type) {
  const int64_t x = KeyChunk(type);
  if (head_size < x || head_size > kMaxDim || head_size % x != 0) {
    Fail(Error::kValue, "head_size must be a multiple of ", x, " up to ", kMaxDim, " for ",
         DtypeName(type), ", but is ", head_size, "; kvffi.PagedKVCache takes other sizes");
  }
}

Cache CheckCache(ffi::TensorView key_cache, ffi::TensorView value_cache) {
  const TensorArg keys("key_cache", key_cache);
  const Dtype type = keys.FloatType();
  const int64_t x = KeyChunk(type);
  keys.Shape({kAnySize, kAnySize, kAnySize, kAnySize, x}).Contiguous();
  const Cache cache = {keys.data(),
                       TensorArg("value_cache", value_cache).data(),
                       key_cache.device(),
                       type,
                       keys.size(0),
                       keys.size(1),
                       CheckedProduct({keys.size(2), x}),
                       keys.size(3)};
  TensorArg("value_cache", value_cache)
      .On(cache.device)
      .Type(type)
      .Shape({cache.num_blocks, cache.num_heads, cache.head_size, cache.block_size})
      .Contiguous()
      .Apart(keys);
  CheckHeadSize(cache.head_size, type);
  CheckRange("the number of KV heads", cache.num_heads, 1, INT64_MAX);
  CheckRange("block_size", cache.block_size, 1, INT32_MAX);
  return cache;
}

TensorArg CheckSlots(const Cache& cache, ffi::TensorView slot_mapping) {
  return TensorArg("slot_mapping", slot_mapping)
      .On(cache.device)
      .IndexType()
      .Shape({kAnySize})
      .Contiguous();
}

Transfer CheckTransfer(const Cache& cache, ffi::TensorView key, ffi::TensorView value,
                       const TensorArg& slots) {
  return {cache, HeadRows::Of(CheckRows("key", key, cache, slots.size(0), cache.num_heads)),
          HeadRows::Of(CheckRows("value", value, cache, slots.size(0), cache.num_heads)), slots};
}

BlockCopies CheckBlockCopies(const ffi::Array<ffi::Any>& caches, ffi::TensorView block_mapping) {
  BlockCopies copies = {CheckLayers(caches), {}};
  const TensorArg mapping =
      TensorArg("block_mapping", block_mapping).OnCpu().IndexType().Shape({kAnySize}).Contiguous();
  if (mapping.size(0) % 2 != 0) {
    Fail(Error::kValue, "block_mapping must hold (source, target) pairs, but has ", mapping.size(0),
         " entries");
  }
  int64_t num_blocks = INT64_MAX;
  for (const Cache& layer : copies.layers) num_blocks = std::min(num_blocks, layer.num_blocks);
  std::unordered_set<int64_t> targets;
  for (int64_t i = 0; i < mapping.size(0); i += 2) {
    const int64_t source = CheckRange("a source block", mapping.index(i), 0, num_blocks - 1);
    const int64_t target = CheckRange("a target block", mapping.index(i + 1), 0, num_blocks - 1);
    if (!targets.insert(target).second) {
      Fail(Error::kValue, "block_mapping names block ", target, " as a target twice");
    }
    if (source != target) copies.pairs.emplace_back(source, target);
  }
  for (const auto& [source, target] : copies.pairs) {
    if (targets.contains(source)) {
      Fail(Error::kValue, "block_mapping names block ", source,
           " as both a source and a target; copy in two calls");
    }
  }
  return copies;
}

Decode CheckDecode(ffi::TensorView query, const Cache& cache, ffi::TensorView block_tables,
                   ffi::TensorView context_lens, int64_t block_size,
                   ffi::TensorView max_context_len, ffi::TensorView out) {
  const TensorArg q = CheckRows("query", query, cache, kAnySize, kAnySize);
  const int64_t seqs = q.size(0);
  const int64_t heads = q.size(1);
  if (heads == 0 || heads % cache.num_heads != 0) {
    Fail(Error::kValue, "query must have a multiple of the cache's ", cache.num_heads,
         " heads, but has ", heads);
  }
  if (block_size != cache.block_size) {
    Fail(Error::kValue, "block_size is ", block_size, ", but the cache's is ", cache.block_size);
  }
  const TensorArg longest = TensorArg("max_context_len", max_context_len).OnCpu().IndexType();
  if (max_context_len.ndim() != 0) longest.Shape({1});
  const TensorArg result = CheckRows("out", out, cache, seqs, heads).Writable().ApartOrSame(q);
  const auto indices = [&](const char* name, ffi::TensorView view,
                           std::initializer_list<int64_t> shape) {
    const TensorArg arg = TensorArg(name, view).On(cache.device).IndexType().Shape(shape);
    result.Apart(arg.ContiguousRows());
    return arg;
  };
  return {cache,
          seqs,
          heads,
          CheckRange("max_context_len", longest.index(0), 0, INT32_MAX),
          HeadRows::Of(q),
          HeadRows::Of(result),
          indices("block_tables", block_tables, {seqs, kAnySize}),
          indices("context_lens", context_lens, {seqs})};
}

Partitions CheckPartitions(const Decode& decode, ffi::TensorView exp_sums,
                           ffi::TensorView max_logits, ffi::TensorView tmp_out,
                           ffi::TensorView query, ffi::TensorView out) {
  const auto check = [&](const char* name, ffi::TensorView view, int64_t count) {
    return TensorArg(name, view)
        .On(decode.cache.device)
        .Type(kFloat32)
        .Shape({decode.num_seqs, decode.num_query_heads, count})
        .Contiguous();
  };
  const TensorArg sums = check("exp_sums", exp_sums, kAnySize);
  const int64_t count = CheckRange("the number of parts in exp_sums", sums.size(2),
                                   CeilDiv(decode.max_context_len, kPartitionTokens), INT64_MAX);
  const TensorArg partial =
      TensorArg("tmp_out", tmp_out)
          .On(decode.cache.device)
          .Type(decode.cache.type)
          .Shape({decode.num_seqs, decode.num_query_heads, count, decode.cache.head_size})
          .Contiguous();
  const TensorArg maxima = check("max_logits", max_logits, count).Apart(sums);
  partial.Apart(sums).Apart(maxima);
  for (const TensorArg& scratch : {sums, maxima, partial}) {
    scratch.Apart({"query", query}).Apart({"out", out});
    scratch.Apart(decode.block_tables).Apart(decode.context_lens);
  }
  return {sums.data<float>(), maxima.data<float>(), partial.data(), count};
}

}  // namespace kvffi::vllm
