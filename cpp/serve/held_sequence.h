// A sequence that kvffi keeps for itself, for as long as someone refers to it.
#pragma once

#include "cache/paged_kv_cache.h"

namespace kvffi {

class HeldSequenceObj : public ffi::Object {
 public:
  // Starts with no tokens.
  explicit HeldSequenceObj(PagedKVCache cache)
      : cache_(std::move(cache)), id_(cache_->NewHiddenId()), model_id_(cache_->model_id()) {
    cache_->AddSequence(id_);
  }

  // Shares the pages of the first `length` tokens of `parent`, or of all.
  HeldSequenceObj(PagedKVCache cache, SeqId parent, std::optional<int64_t> length)
      : cache_(std::move(cache)), id_(cache_->NewHiddenId()), model_id_(cache_->model_id()) {
    cache_->Fork(parent, id_, length);
  }

  // Takes the cache's lock, so hold no other when the last reference goes.
  ~HeldSequenceObj() { cache_->RemoveSequence(id_); }

  const PagedKVCache& cache() const { return cache_; }

  // Refuses once the cache serves other weights than those that computed the sequence.
  SeqId id() const {
    if (const std::string now = cache_->model_id(); !model_id_.empty() && now != model_id_) {
      Fail(Error::kValue, "the sequence was held under model_id ", Quote(model_id_),
           ", but its cache now has ", Quote(now), "; release it");
    }
    return id_;
  }

  // Gives up the pages now, whoever still refers to this.
  void Empty() const {
    cache_->RemoveSequence(id_);
    cache_->AddSequence(id_);
  }

  // Whole pages, whoever else holds them.
  int64_t Bytes() const {
    const CacheConfig& config = cache_->config();
    return CeilDiv(cache_->Length(id_), config.page_size) * config.page_size *
           config.BytesPerToken();
  }

  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("kvffi._HeldSequence", HeldSequenceObj, ffi::Object);

 private:
  const PagedKVCache cache_;
  const SeqId id_;
  const std::string model_id_;
};

class HeldSequence : public ffi::ObjectRef {
 public:
  explicit HeldSequence(ffi::ObjectPtr<HeldSequenceObj> object) : ObjectRef(std::move(object)) {}
  TVM_FFI_DEFINE_OBJECT_REF_METHODS_NOTNULLABLE(HeldSequence, ffi::ObjectRef, HeldSequenceObj);
};

}  // namespace kvffi
