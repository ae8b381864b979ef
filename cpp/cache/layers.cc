// PagedKVCache: what a layer does within a step.
#include <cmath>

#include "cache/key_sources.h"
#include "cache/paged_kv_cache.h"
#include "cache/retriever.h"
#include "support/threads.h"

namespace kvffi {
namespace {

float CheckScale(double scale) {
  if (std::isfinite(static_cast<float>(scale))) return static_cast<float>(scale);
  Fail(Error::kValue, "scale must be finite, but is ", scale);
}

}  // namespace

void PagedKVCacheObj::CheckLayer(const char* what, int64_t layer) {
  JoinStep(what);
  CheckRange("layer", layer, 0, config_.num_layers - 1);
}

HeadRows PagedKVCacheObj::CheckRows(const TensorArg& rows, int64_t heads, int64_t dim) const {
  return HeadRows::Of(
      rows.OnCpu().Type(config_.dtype).Shape({step_.num_tokens(), heads, dim}).ContiguousRows());
}

HeadRows PagedKVCacheObj::CheckValues(const std::optional<TensorArg>& v) const {
  if (v.has_value() == config_.latent()) {
    Fail(Error::kType, v ? "v must be None: in an MLA cache, values are part of the keys"
                         : "v must be a tensor, but is None");
  }
  return v ? CheckRows(*v, config_.num_kv_heads, config_.head_dim) : HeadRows{};
}

AttentionJob PagedKVCacheObj::JobFor(double scale, int64_t heads, int64_t k_dim,
                                     int64_t v_dim) const {
  return {.spans = step_.spans,
          .num_heads = heads,
          .group = config_.num_qo_heads / heads,
          .k_dim = k_dim,
          .v_dim = v_dim,
          .scale = CheckScale(scale),
          .q = {}};
}

AttentionJob PagedKVCacheObj::CheckCall(const AttentionCall& call, int64_t heads, int64_t k_dim,
                                        int64_t v_dim) const {
  AttentionJob job = JobFor(call.scale, heads, k_dim, v_dim);
  job.q = CheckRows(call.q, config_.num_qo_heads, k_dim);
  job.out = CheckRows(call.out, config_.num_qo_heads, v_dim);
  call.out.Writable().ApartOrSame(call.q);
  if (call.lse) {
    call.lse->OnCpu().Type(kFloat32).Shape({step_.num_tokens(), config_.num_qo_heads}).Contiguous();
    job.lse = call.lse->Apart(call.q).Apart(call.out).data<float>();
  }
  return job;
}

Rope& PagedKVCacheObj::RopeOf(int64_t layer) {
  return config_.window(layer) > 0 && local_rope_.mode() != RopeMode::kNone ? local_rope_ : rope_;
}

void PagedKVCacheObj::MarkAppended(int64_t layer) {
  layer_use_.NoteAppend(layer);
  for (const Growth& growth : step_.growths) {
    if (growth.seq->link) growth.seq->link->Appended(pages_, *growth.seq, layer);
  }
}

void PagedKVCacheObj::AppendRows(int64_t layer, HeadRows k, HeadRows v, TokenRope rope) {
  if (layer_use_.appended(layer)) {
    Fail(Error::kRuntime, "layer ", layer, " has already run in this step; end the step first");
  }
  // A large batch of short appends is spread by sequence, and a long append by tokens.
  const auto count = std::ssize(step_.spans);
  const int64_t grain = step_.num_tokens() < kTileTokens * count ? 8 : count;
  ParallelRanges(count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Growth& growth = step_.growths[i];
      const int64_t token = step_.spans[i].first_token;
      WriteLayer(pages_, {*growth.seq, layer, growth.old_length, growth.seq->length}, k.from(token),
                 v.from(token), rope.from(token));
    }
  });
}

void PagedKVCacheObj::AttendStored(int64_t layer, AttentionJob job, Step::Keys keys) {
  Rope& rope = RopeOf(layer);
  if (rope.mode() == RopeMode::kInline) job.rope = rope.ForStep(step_.serial, step_.positions);
  step_.Aim(WindowOf(layer), keys);
  layer_use_.NoteAttention(layer, /*over_stored=*/true, /*over_step=*/keys == Step::Keys::kAll);
  if (retriever_ && keys == Step::Keys::kAll) return retriever_->Attend(layer, job, step_.growths);
  RunAttention(job, PagedKeys(pages_, layer, rope.ForKeys(step_.longest)));
}

void PagedKVCacheObj::AppendAndAttend(int64_t layer, AttentionJob job, HeadRows k, HeadRows v) {
  Rope& rope = RopeOf(layer);
  // Only keys with the short factors are published, and only prompts that take those reuse any.
  if (rope.TakesLongFactors(step_.num_tokens())) MarkStepInexact();
  if (rope.mode() == RopeMode::kNormal &&
      !rope.rotation().RotateItself(step_.positions, job.q, k)) {
    job.rope = rope.ForStep(step_.serial, step_.positions);
  }
  AppendRows(layer, k, v, job.rope);
  AttendStored(layer, job, Step::Keys::kAll);
  MarkAppended(layer);
}

void PagedKVCacheObj::Attention(const AttentionCall& call, const TensorArg& k,
                                const std::optional<TensorArg>& v) {
  const Lock lock(mutex_);
  CheckLayer("attention", call.layer);
  const AttentionJob job = CheckCall(call, config_.num_kv_heads, config_.head_dim, config_.v_dim());
  const HeadRows keys = CheckRows(k, config_.num_kv_heads, config_.head_dim);
  AppendAndAttend(call.layer, job, keys, CheckValues(v));
}

void PagedKVCacheObj::FusedAttention(const AttentionCall& call) {
  const Lock lock(mutex_);
  CheckLayer("attention", call.layer);
  if (config_.latent()) Fail(Error::kValue, "an MLA cache has no fused attention");
  const int64_t heads = config_.num_qo_heads;
  const int64_t dim = config_.head_dim;
  call.q.OnCpu().Type(config_.dtype).Shape({kAnySize, heads + 2 * config_.num_kv_heads, dim});
  CheckRange("the number of rows in qkv", call.q.size(0), step_.num_tokens(), INT64_MAX);
  call.out.OnCpu().Type(config_.dtype).Shape({call.q.size(0), heads, dim});
  call.out.Writable().ApartOrSame(call.q);
  AttentionJob job = JobFor(call.scale, config_.num_kv_heads, dim, dim);
  job.q = HeadRows::Of(call.q.ContiguousRows());
  job.out = HeadRows::Of(call.out.ContiguousRows());
  AppendAndAttend(call.layer, job, job.q.from(0, heads),
                  job.q.from(0, heads + config_.num_kv_heads));
}

void PagedKVCacheObj::Append(int64_t layer, const TensorArg& k, const std::optional<TensorArg>& v) {
  const Lock lock(mutex_);
  CheckLayer("appending", layer);
  const HeadRows keys = CheckRows(k, config_.num_kv_heads, config_.head_dim);
  AppendRows(layer, keys, CheckValues(v), {});
  MarkAppended(layer);
}

void PagedKVCacheObj::CrossAttention(const AttentionCall& call, Scope scope) {
  const Lock lock(mutex_);
  CheckLayer("attention", call.layer);
  const AttentionJob job = CheckCall(call, config_.num_kv_heads, config_.head_dim, config_.v_dim());
  const bool appended = layer_use_.appended(call.layer);
  if (scope == Scope::kAll && !appended) {
    Fail(Error::kRuntime, "layer ", call.layer,
         " has not appended this step's tokens; run it first");
  }
  const bool decodes = step_.num_tokens() == std::ssize(step_.spans);
  const bool all = scope == Scope::kAll || (scope == Scope::kAsTvm && decodes && appended);
  AttendStored(call.layer, job, all ? Step::Keys::kAll : Step::Keys::kEarlier);
}

void PagedKVCacheObj::SelfAttention(const AttentionCall& call, const TensorArg& k,
                                    const TensorArg& v) {
  const Lock lock(mutex_);
  CheckLayer("attention", call.layer);
  Rope& rope = RopeOf(call.layer);
  const bool rotates = rope.mode() == RopeMode::kInline && !config_.latent();
  const HeadRows keys = CheckRows(k, kAnySize, rotates ? config_.head_dim : kAnySize);
  const HeadRows values = CheckRows(v, k.size(1), kAnySize);
  const LooseKeys::Sizes sizes = {k.size(1), CheckRange("the size of k", k.size(2), 1, kMaxDim),
                                  CheckRange("the size of v", v.size(2), 1, kMaxDim)};
  if (sizes.num_heads == 0 || config_.num_qo_heads % sizes.num_heads != 0) {
    Fail(Error::kValue, "k has ", sizes.num_heads, " heads, which must divide the ",
         config_.num_qo_heads, " query heads");
  }
  AttentionJob job = CheckCall(call, sizes.num_heads, sizes.k_dim, sizes.v_dim);
  if (rotates) job.rope = rope.ForStep(step_.serial, step_.positions);
  step_.Aim(WindowOf(call.layer), Step::Keys::kNew);
  layer_use_.NoteAttention(call.layer, /*over_stored=*/false, /*over_step=*/true);
  RunAttention(job, LooseKeys(job.spans, sizes, keys, values,
                              rotates ? rope.ForKeys(step_.longest) : KeyRope{}));
}

}  // namespace kvffi
