// PagedKVCache: saving and loading. The cache is not locked meanwhile; only the sequence is taken.
#include <tvm/ffi/container/tuple.h>
#include <tvm/ffi/reflection/registry.h>

#include "cache/functions.h"
#include "cache/snapshot_data.h"
#include "support/options.h"

namespace kvffi {

// Marks a sequence as this thread's and lets go of the lock, until the end of the scope. Pages that
// share tiles keep the lock, because kernels load whole tiles, other sequences' lanes included.
class PagedKVCacheObj::Unlocked {
 public:
  Unlocked(PagedKVCacheObj& cache, Lock& lock, const Growth& growth)
      : cache_(cache), lock_(lock), growth_(cache.unlocked_.insert(cache.unlocked_.end(), growth)) {
    growth.seq->user = ThisThread().get();
    if (cache.config_.page_size % kTileTokens == 0) lock.unlock();
  }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() {  // NOLINT(bugprone-exception-escape): the lock is known to be free
    if (!lock_.owns_lock()) lock_.lock();
    growth_->seq->user = nullptr;
    cache_.unlocked_.erase(growth_);
    cache_.released_.notify_all();
  }

 private:
  PagedKVCacheObj& cache_;
  Lock& lock_;
  std::list<Growth>::iterator growth_;
};

void PagedKVCacheObj::Save(SeqId id, const SaveOptions& options,
                           const std::function<Sink&(int64_t bytes)>& open) {
  Lock lock(mutex_);
  Sequence& seq = Claim(lock, id);
  if (!options.range || options.range->second > seq.committed()) CheckCommitted(id, seq);
  SnapshotHeader header = {.end = seq.length, .layer_end = config_.num_layers};
  if (options.range) {
    header.end = CheckRange("end", options.range->second, 0, seq.length);
    header.begin = CheckRange("start", options.range->first, 0, header.end);
  }
  if (options.range && options.tokens && header.end > seq.exact_length) {
    Fail(Error::kValue, "these tokens are not exact, so no store may offer them");
  }
  if (options.tokens) {
    const int64_t seen = header.end - header.begin + (options.range ? 0 : seq.window.dropped);
    const Ints tokens = options.tokens->first(std::min(seen, std::ssize(*options.tokens)));
    header.tokens.emplace(tokens.begin(), tokens.end());
    header.salt = options.salt;
  }
  const SequenceEncoder encoder(pages_, seq, std::move(header), /*with_state=*/!options.range);
  SnapshotWriter writer(encoder.header().ToManifest(Identity()));
  const Unlocked unlocked(*this, lock, {&seq, 0});
  encoder.Write(writer, open(writer.total_bytes()));
}

void PagedKVCacheObj::Decode(Lock& lock, Sequence& seq, SnapshotReader& reader,
                             const SnapshotHeader& header, const CacheIdentity& checked) {
  if (header.layer_end - header.layer_begin != config_.num_layers)
    reader.Refuse("holds only some of the layers");
  if (header.begin != seq.length || seq.window.dropped > 0) {
    reader.Refuse("starts at token ", header.begin, ", but the sequence has seen ",
                  seq.length + seq.window.dropped);
  }
  Growth growth = {&seq, header.num_slots(), seq.length};
  if (growth.count > 0) pages_.Grow({&growth, 1}, Filling::kWhole);
  seq.MarkInexact(header.exact_length);
  if (checked.model_id != model_id_ || checked.late_window != late_window_) seq.MarkInexact(0);
  seq.loaded_length = header.end;
  std::vector<float> importance;
  try {
    const Unlocked unlocked(*this, lock, growth);
    DecodeTokens(reader, header, pages_, seq, importance);
  } catch (...) {
    pages_.Undo(growth);
    throw;
  }
  pages_.Confirm(growth);
  if (!importance.empty()) {
    seq.importance.resize(header.begin * config_.num_layers * config_.num_qo_heads);
    seq.importance.insert(seq.importance.end(), importance.begin(), importance.end());
  }
  if (header.window.size == 0) return Settle(seq);
  // Not settled: its tiles were filled whole, and a window that had not slid yet must not now.
  seq.window = header.window;
  seq.length = seq.unsettled_from = header.end;
}

void PagedKVCacheObj::Load(SeqId id, SnapshotReader& reader) {
  Lock lock(mutex_);
  CacheIdentity checked = Identity();
  // A snapshot that was saved once the model had told its layer window is the better guess.
  const int64_t saved_window = late_window_ > 0 && !told_window_ ? LayerWindowOf(reader) : 0;
  const bool adopts = saved_window > 0 && checked.DefaultWindowHoldsFor() == kNoLimit &&
                      saved_window != late_window_;
  lock.unlock();
  CacheIdentity fitting = checked;
  if (adopts) fitting.late_window = saved_window;
  const SnapshotHeader header = SnapshotHeader::Read(reader, fitting);
  lock.lock();
  CheckUnused(id);
  Sequence& seq = sequences_[id];
  try {
    loading_.insert(id);
    Decode(lock, seq, reader, header, checked);
  } catch (...) {
    loading_.erase(id);
    sequences_.erase(id);
    throw;
  }
  loading_.erase(id);
  if (adopts && !told_window_) ChangeLayerWindow(saved_window, &seq);
  if (header.tokens) PublishPages(seq, *header.tokens, header.salt);
}

void PagedKVCacheObj::LoadMore(SeqId id, SnapshotReader& reader, std::optional<Ints> tokens,
                               std::string_view salt) {
  const CacheIdentity checked = identity();
  const SnapshotHeader header = SnapshotHeader::Read(reader, checked);
  if (tokens &&
      (!header.tokens || !std::ranges::equal(*header.tokens, *tokens) || header.salt != salt)) {
    reader.Refuse("holds other tokens or another salt than those asked for");
  }
  Lock lock(mutex_);
  Sequence& seq = Claim(lock, id);
  CheckCommitted(id, seq);
  Decode(lock, seq, reader, header, checked);
}

namespace {

using MaybeTokens = const ffi::Optional<ffi::Shape>&;

void SaveFile(Cache cache, int64_t id, Text path, MaybeTokens tokens, Text salt, bool durable) {
  AtomicFile file(path);
  cache->Save(id, {.tokens = AsInts(tokens), .salt = salt}, [&](int64_t bytes) -> Sink& {
    file.Reserve(bytes);
    return file;
  });
  file.Commit(durable);
}

void LoadFile(Cache cache, int64_t id, Text path) {
  const InputFile file(path);
  SnapshotReader reader(file, Quote(path));
  cache->Load(id, reader);
}

ffi::Tensor EncodeRange(Cache cache, int64_t id, int64_t begin, int64_t end, MaybeTokens tokens,
                        Text salt) {
  return cache->Encode(id, {.range = {{begin, end}}, .tokens = AsInts(tokens), .salt = salt});
}

void AppendRange(Cache cache, int64_t id, ffi::TensorView data, MaybeTokens tokens, Text salt) {
  const MemorySource source(ByteArg("data", data));
  SnapshotReader reader(source, "the stored entry");
  cache->LoadMore(id, reader, AsInts(tokens), salt);
}

OptionMap Describe(Text path) {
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
  PagedKVCache cache = MakeCache(ConfigFor(reader), RopeFor(reader));
  cache->set_model_id(reader.Text("model_id"));
  return cache;
}

}  // namespace

ffi::Tensor PagedKVCacheObj::Encode(SeqId id, const SaveOptions& options) {
  ffi::Tensor data;
  MemorySink sink(nullptr);
  Save(id, options, [&](int64_t bytes) -> Sink& {
    data = EmptyTensor({bytes}, kUInt8);
    return sink = MemorySink(static_cast<std::byte*>(data.data_ptr()));
  });
  return data;
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef()
      .def("kvffi.cache.save", SaveFile)
      .def("kvffi.cache.load", LoadFile)
      .def("kvffi._snapshot.encode", EncodeRange)
      .def("kvffi._snapshot.append", AppendRange)
      .def("kvffi._snapshot.describe", Describe)
      .def("kvffi._snapshot.cache_for", CacheFor)
      .def("kvffi._snapshot.identity", [](Cache cache) { return cache->identity().Text(); })
      .def("kvffi._snapshot.late_window", [](Cache cache) {
        const CacheIdentity identity = cache->identity();
        return ffi::Shape{identity.late_window, identity.DefaultWindowHoldsFor()};
      });
}

}  // namespace kvffi
