#include "serve/transfer.h"

#include "cache/snapshot_data.h"
#include "support/threads.h"

namespace kvffi {
namespace {

constexpr int64_t kPartBytes = int64_t{16} << 20;
// Beyond this the store is too slow to keep up, and tokens wait in their pages instead.
constexpr int64_t kMaxQueuedBytes = int64_t{256} << 20;

// Quantized groups cannot be cut, and a float part may be quantized on arrival.
int64_t WholeTiles(int64_t tokens) { return tokens / kTileTokens * kTileTokens; }

ffi::Tensor EncodePart(const Pages& pages, const Sequence& seq, const CacheIdentity& identity,
                       SnapshotHeader header) {
  const SequenceEncoder encoder(pages, seq, std::move(header), /*with_state=*/false);
  SnapshotWriter writer(encoder.header().ToManifest(identity));
  ffi::Tensor part = EmptyTensor({writer.total_bytes()}, kUInt8);
  MemorySink sink(static_cast<std::byte*>(part.data_ptr()));
  encoder.Write(writer, sink);
  return part;
}

}  // namespace

void HostLink::SetCallbacks(std::optional<ffi::Function> on_step,
                            std::optional<ffi::Function> on_unlink) {
  const std::lock_guard lock(callbacks_mutex_);
  on_step_.swap(on_step);  // the old ones go after the lock has
  on_unlink_.swap(on_unlink);
}

void HostLink::CallOnStep(PagedKVCacheObj& cache) {
  std::unique_lock lock(callbacks_mutex_);
  const std::optional<ffi::Function> on_step = on_step_;
  lock.unlock();
  if (on_step) (*on_step)(ffi::GetRef<PagedKVCache>(&cache));
}

void HostLink::Unlinked() noexcept {
  try {
    std::unique_lock lock(callbacks_mutex_);
    const std::optional<ffi::Function> on_unlink = on_unlink_;
    lock.unlock();
    SetCallbacks({}, {});
    if (on_unlink) (*on_unlink)();
  } catch (...) {  // NOLINT(bugprone-empty-catch): it only tidies a store, as expiry also will
  }
}

void HostLink::CheckLinked(const Sequence& seq) const {
  if (seq.link.get() == this) return;
  Fail(Error::kRuntime, "the sequence was removed, or given to another transfer, during this one");
}

Outbox::Outbox(CacheIdentity identity, int64_t start, int64_t end)
    : identity_(std::move(identity)),
      start_(start),
      end_(end),
      made_(identity_.config.num_layers, start) {}

ffi::Tensor Outbox::Advance(const Pages& pages, const Sequence& seq, int64_t layer, int64_t end) {
  const int64_t token_bytes = identity_.config.BytesPerToken() / identity_.config.num_layers;
  end = std::min(end, WholeTiles(made_[layer] + kPartBytes / token_bytes + kTileTokens));
  ffi::Tensor part =
      EncodePart(pages, seq, identity_,
                 {.begin = made_[layer], .end = end, .layer_begin = layer, .layer_end = layer + 1});
  made_[layer] = end;
  return part;
}

void Outbox::Appended(const Pages& pages, const Sequence& seq, int64_t layer) noexcept {
  const int64_t end = seq.committed() >= end_ ? end_ : WholeTiles(seq.committed());
  const int64_t before = made_[layer];
  try {
    while (made_[layer] < end) {
      std::unique_lock lock(mutex_);
      if (closed_ || queued_bytes_ > kMaxQueuedBytes) return;
      lock.unlock();
      const ffi::Tensor part = Advance(pages, seq, layer, end);
      lock.lock();
      queue_.push_back(part);
      queued_bytes_ += part.numel();
      changed_.notify_all();
    }
  } catch (...) {
    made_[layer] = before;  // the layer's work is sound; Rest tries again, and raises
  }
}

void Outbox::Truncated(int64_t length) noexcept {
  for (int64_t& made : made_) {
    if (made > length) made = std::max(start_, WholeTiles(length));
  }
}

std::optional<ffi::Tensor> Outbox::Next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return closed_ || !queue_.empty(); });
  if (queue_.empty()) return std::nullopt;
  ffi::Tensor part = queue_.front();
  queue_.pop_front();
  queued_bytes_ -= part.numel();
  return part;
}

void Outbox::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

void Outbox::Unlinked() noexcept {
  {
    const std::lock_guard lock(mutex_);
    queue_.clear();
  }
  Close();
  HostLink::Unlinked();
}

std::optional<ffi::Tensor> Outbox::Rest(const PagedKVCache& cache, SeqId id) {
  const OnThisThread alone;
  std::optional<ffi::Tensor> part;
  cache->Inspect(id, 0, 0, [&](const Pages& pages, const Sequence& seq) {
    CheckLinked(seq);
    if (seq.user != nullptr) Fail(Error::kRuntime, "end the forward step before the transfer");
    const auto behind = std::ranges::find_if(made_, [&](int64_t made) { return made < end_; });
    if (seq.committed() + seq.window.dropped < end_) {
      Fail(Error::kValue, end_, " tokens were to be sent, but the sequence has ", seq.committed());
    }
    if (behind != made_.end()) part = Advance(pages, seq, behind - made_.begin(), end_);
  });
  return part;
}

template <typename Visit>
void Inbox::ForEachLayer(const PagedKVCache& cache, SeqId id, bool done, const Visit& visit) {
  const auto checked = [&](const Pages& /*pages*/, const TokenRange& range) {
    CheckLinked(range.seq);
    filled_.resize(cache->config().num_layers, range.begin);
    visit(range);
  };
  for (int64_t layer = 0; layer < cache->config().num_layers; ++layer) {
    cache->FillLayer(id, layer, checked, done);
  }
}

void Inbox::Restart(const PagedKVCache& cache, SeqId id) {
  exact_length_ = kNoLimit;
  ForEachLayer(cache, id, /*done=*/false,
               [&](const TokenRange& range) { filled_[range.layer] = range.begin; });
}

void Inbox::Add(const PagedKVCache& cache, SeqId id, SnapshotReader& reader) {
  const OnThisThread alone;
  const SnapshotHeader header = SnapshotHeader::Read(reader, cache->identity());
  if (header.layer_end != header.layer_begin + 1 || header.window.size > 0) {
    reader.Refuse("is not a part of one layer");
  }
  const auto write = [&](const Pages& pages, const TokenRange& range) {
    CheckLinked(range.seq);
    filled_.resize(cache->config().num_layers, range.begin);
    int64_t& filled = filled_[range.layer];
    const auto fits = [&](int64_t index, int64_t edge) {
      return index == edge ||
             (index % kTileTokens == 0 && range.begin < index && index < range.end);
    };
    if (!fits(header.begin, range.begin) || !fits(header.end, range.end) || header.begin > filled) {
      reader.Refuse("holds tokens ", header.begin, " to ", header.end, " of layer ", range.layer,
                    ", but ", filled, " to ", range.end, " are awaited");
    }
    filled = header.begin;  // until the checksum has passed
    std::vector<float> no_importance;
    DecodeTokens(reader, header, pages, range.seq, no_importance);
    filled = header.end;
    exact_length_ = std::min<int64_t>(exact_length_, header.exact_length);
  };
  cache->FillLayer(id, header.layer_begin, write, /*done=*/false);
}

void Inbox::CheckComplete(const PagedKVCache& cache, SeqId id) {
  ForEachLayer(cache, id, /*done=*/false, [&](const TokenRange& range) {
    if (filled_[range.layer] == range.end) return;
    Fail(Error::kSnapshot, "the transfer ended without tokens ", filled_[range.layer], " to ",
         range.end, " of layer ", range.layer);
  });
}

void Inbox::Finish(const PagedKVCache& cache, SeqId id) {
  CheckComplete(cache, id);
  ForEachLayer(cache, id, /*done=*/true, [](const TokenRange& /*range*/) {});
  cache->FinishFill(id, exact_length_);
}

}  // namespace kvffi
