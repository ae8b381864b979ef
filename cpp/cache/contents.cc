// PagedKVCache: keys and values in and out, with no attention.
#include "cache/paged_kv_cache.h"
#include "cache/retriever.h"
#include "kernels/dispatch.h"

namespace kvffi {

void PagedKVCacheObj::Inspect(SeqId id, int64_t begin, std::optional<int64_t> given_end,
                              const std::function<void(const Pages&, const Sequence&)>& read) {
  Lock lock(mutex_);
  const Sequence& seq = Peek(lock, id);
  if (seq.user == nullptr) CheckIdle(id, seq);
  const int64_t end = CheckRange("end", given_end.value_or(seq.length), 0, seq.length);
  CheckRange("start", begin, 0, end);
  for (const Growth& growth : step_.growths) {
    if (step_.open && growth.seq == &seq && end > growth.old_length) ZeroUnrunLayers(growth);
  }
  read(pages_, seq);
}

std::pair<ffi::Tensor, ffi::Tensor> PagedKVCacheObj::Read(SeqId id, int64_t begin,
                                                          std::optional<int64_t> end) {
  ffi::Tensor k;
  ffi::Tensor v;
  Inspect(id, begin, end, [&](const Pages& pages, const Sequence& seq) {
    const int64_t stop = end.value_or(seq.length);
    const auto allocate = [&](int64_t dim) {
      return EmptyTensor({config_.num_layers, stop - begin, config_.num_kv_heads, dim},
                         ToDLDataType(config_.dtype));
    };
    k = allocate(config_.head_dim);
    v = allocate(config_.v_dim());
    for (int64_t layer = 0; layer < config_.num_layers; ++layer) {
      ReadLayer(pages, {seq, layer, begin, stop}, HeadRows::OfLayer(TensorArg("k", k), layer),
                HeadRows::OfLayer(TensorArg("v", v), layer));
    }
  });
  return {k, v};
}

void PagedKVCacheObj::Write(SeqId id, const TensorArg& k, const std::optional<TensorArg>& v) {
  const auto check = [&](const TensorArg& rows, int64_t tokens) {
    rows.OnCpu().Type(config_.dtype);
    rows.Shape({config_.num_layers, tokens, config_.num_kv_heads, config_.head_dim})
        .ContiguousRows();
  };
  check(k, kAnySize);
  // An MLA cache takes back the values that Read gave, which are a copy of part of the keys.
  if (!config_.latent()) {
    if (!v) Fail(Error::kType, "v must be a tensor, but is None");
    check(*v, k.size(1));
  }
  Lock lock(mutex_);
  Sequence& seq = Claim(lock, id);
  CheckCommitted(id, seq);
  if (k.size(1) == 0) return;
  Growth growth = {&seq, k.size(1)};
  pages_.Grow({&growth, 1}, Filling::kWhole);
  for (int64_t layer = 0; layer < config_.num_layers; ++layer) {
    WriteLayer(pages_, {seq, layer, growth.old_length, seq.length}, HeadRows::OfLayer(k, layer),
               v && !config_.latent() ? HeadRows::OfLayer(*v, layer) : HeadRows{});
  }
  pages_.Confirm(growth);
  Settle(seq);
}

ffi::Tensor PagedKVCacheObj::Importance(SeqId id) {
  Lock lock(mutex_);
  const Sequence& seq = Await(lock, id);
  if (seq.importance.empty()) return {};
  const int64_t layers = config_.num_layers;
  const int64_t heads = config_.num_qo_heads;
  ffi::Tensor result = ZerosTensor({layers, seq.length, heads}, kFloat32);
  for (int64_t row = 0; row < std::ssize(seq.importance) / heads; ++row) {
    std::copy_n(&seq.importance[row * heads], heads,
                static_cast<float*>(result.data_ptr()) +
                    (row % layers * seq.length + row / layers) * heads);
  }
  return result;
}

void PagedKVCacheObj::SetImportance(SeqId id, const std::optional<TensorArg>& importance) {
  Lock lock(mutex_);
  Sequence& seq = Claim(lock, id);
  CheckCommitted(id, seq);
  std::vector<float> values;
  if (importance) {
    const int64_t layers = config_.num_layers;
    const int64_t heads = config_.num_qo_heads;
    const Dtype type =
        importance->OnCpu().Shape({layers, seq.length, heads}).ContiguousRows().FloatType();
    values.resize(seq.length * layers * heads);
    for (int64_t row = 0; row < seq.length * layers; ++row) {
      const int64_t at =
          row % layers * importance->byte_stride(0) + row / layers * importance->byte_stride(1);
      ActiveKernels().widen(type, importance->data() + at, heads, &values[row * heads]);
    }
  }
  seq.importance = std::move(values);
}

ffi::Tensor PagedKVCacheObj::ChosenPages(SeqId id, int64_t layer) {
  Lock lock(mutex_);
  const Sequence& seq = Await(lock, id);
  const PageChoice* choice = seq.LastChoice(CheckRange("layer", layer, 0, config_.num_layers - 1));
  const int64_t heads = config_.num_qo_heads;
  const int64_t units = choice != nullptr ? retriever_->NumUnits() : 1;
  const int64_t count =
      choice != nullptr ? std::ssize(choice->read) / units : std::ssize(seq.pages);
  ffi::Tensor result = EmptyTensor({heads, count}, kInt32);
  auto* places = static_cast<int32_t*>(result.data_ptr());
  for (int64_t head = 0; head < heads; ++head) {
    for (int32_t i = 0; i < count; ++i)
      *places++ = choice != nullptr ? choice->read[head * units / heads * count + i] : i;
  }
  return result;
}

ffi::Tensor PagedKVCacheObj::AttentionShare(SeqId id) {
  if (!config_.retrieval || !config_.retrieval->measure) {
    Fail(Error::kValue, "the share of attention is known only with Retrieval(measure=True)");
  }
  Lock lock(mutex_);
  const Sequence& seq = Await(lock, id);
  ffi::Tensor result = EmptyTensor({config_.num_layers, config_.num_qo_heads}, kFloat32);
  auto* shares = static_cast<float*>(result.data_ptr());
  for (int64_t layer = 0; layer < config_.num_layers; ++layer) {
    const PageChoice* choice = seq.LastChoice(layer);
    for (int64_t head = 0; head < config_.num_qo_heads; ++head)
      *shares++ = choice != nullptr ? choice->shares[head] : 1;
  }
  return result;
}

void PagedKVCacheObj::BeginFill(SeqId id, int64_t count, int64_t again) {
  Lock lock(mutex_);
  Sequence& seq = Claim(lock, id);
  CheckCommitted(id, seq);
  Growth growth = {&seq, CheckRange("the number of tokens", count, 0, kMaxTokens)};
  const int64_t from = seq.length - CheckRange("again", again, 0, count > 0 ? seq.length : 0);
  if (count > 0) pages_.Grow({&growth, 1}, Filling::kWhole);
  pages_.Confirm(growth);
  if (again > 0) {  // only now, when the pages are known to be there
    growth = {&seq, seq.length - from};
    pages_.Truncate(seq, from);
    pages_.Grow({&growth, 1}, Filling::kWhole);
    pages_.Confirm(growth);
  }
  seq.awaited_from = from;
  seq.awaited_layers.assign(config_.num_layers, true);
}

void PagedKVCacheObj::FillLayer(SeqId id, int64_t layer,
                                const std::function<void(const Pages&, const TokenRange&)>& write,
                                bool done) {
  Lock lock(mutex_);
  Sequence& seq = Await(lock, id);
  CheckRange("layer", layer, 0, config_.num_layers - 1);
  if (seq.awaited_layers.empty() || !seq.awaited_layers[layer]) {
    Fail(Error::kRuntime, Name(id), " is not waiting for layer ", layer);
  }
  write(pages_, {seq, layer, seq.awaited_from, seq.length});
  seq.awaited_layers[layer] = !done;
}

void PagedKVCacheObj::FinishFill(SeqId id, int64_t exact_length) {
  Lock lock(mutex_);
  Sequence& seq = Await(lock, id);
  if (seq.awaited_layers.empty()) Fail(Error::kRuntime, Name(id), " is not being imported");
  const auto missing = std::find(seq.awaited_layers.begin(), seq.awaited_layers.end(), true);
  if (missing != seq.awaited_layers.end()) {
    Fail(Error::kRuntime, Name(id), " still lacks layer ", missing - seq.awaited_layers.begin());
  }
  seq.awaited_layers.clear();
  seq.MarkInexact(exact_length);
  seq.loaded_length = seq.length;
  Settle(seq);
}

}  // namespace kvffi
