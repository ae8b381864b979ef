// A hand-off stream ties a sender or a receiver to its sequence, which travels in parts: snapshots
// of some tokens of one layer. A stream reports what the cache does and moves the bytes. Its user,
// python/kvffi/transfer, decides which parts to send and notes which have arrived.
#include <tvm/ffi/container/array.h>

#include "cache/functions.h"
#include "cache/held_sequence.h"
#include "cache/retrieval.h"
#include "snapshot/snapshot.h"
#include "support/options.h"
#include "support/registry.h"
#include "support/threads.h"

namespace kvffi {
namespace {

// Refers to the cache weakly, since the cache refers to it and it to the host's callback.
class Listener final : public SequenceListener {
 public:
  Listener(Cache cache, ffi::Optional<ffi::Function> callback)
      : cache_(Weakly<PagedKVCacheObj>(cache)), callback_(std::move(callback)) {}

  PagedKVCache cache() const {
    if (auto alive = cache_.lock()) return PagedKVCache(std::move(alive));
    Fail(Error::kRuntime, "the cache has gone during a transfer");
  }
  bool cache_is_alive() const { return !cache_.expired(); }

  void OnAppend() noexcept override {
    const std::lock_guard lock(mutex_);
    appended_ = true;
    changed_.notify_all();
  }

  void OnEvent(Event event) override {
    constexpr std::array kNames = {"wanted", "sliding", "stepped", "detached"};
    const bool last = event == Event::kDetached;
    if (last) Stop();
    std::unique_lock lock(mutex_);
    const ffi::Optional<ffi::Function> callback = last ? std::exchange(callback_, {}) : callback_;
    lock.unlock();
    try {
      if (callback.has_value()) callback.value()(kNames[static_cast<size_t>(event)]);
    } catch (...) {
      if (!last) throw;  // kDetached only deletes entries, which would expire anyway
    }
  }

  // Returns once a layer has been appended since the last call, or with false once stopped.
  bool Wait() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return appended_ || stopped_; });
    appended_ = false;
    return !stopped_;
  }

  void Stop() {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
    changed_.notify_all();
  }

 private:
  const ffi::WeakObjectPtr<PagedKVCacheObj> cache_;
  std::mutex mutex_;
  std::condition_variable changed_;
  ffi::Optional<ffi::Function> callback_;
  bool appended_ = false;
  bool stopped_ = false;
};

using Callback = ffi::Optional<ffi::Function>;

struct HandOffStream : ffi::Object {
  HandOffStream(Cache cache, ffi::AnyView sequence, Callback callback)
      : id(IdOf(cache, sequence)),
        listener(std::make_shared<Listener>(cache, std::move(callback))) {}

  const SeqId id;
  const std::shared_ptr<Listener> listener;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("kvffi._HandOffStream", HandOffStream, ffi::Object);
};

using Stream = const HandOffStream*;

ffi::Tensor AsTensor(const std::vector<int64_t>& numbers) {
  ffi::Tensor tensor = EmptyTensor({std::ssize(numbers)}, kInt64);
  std::ranges::copy(numbers, static_cast<int64_t*>(tensor.data_ptr()));
  return tensor;
}

// Opens a stream to send tokens [begin, end), which no layer frees while it lasts. Returns it, the
// first token that each layer is to send, and the known ids. It replaces the sequence's last
// stream.
ffi::Array<ffi::Any> OpenSender(Cache cache, ffi::AnyView sequence, Callback callback,
                                int64_t begin, int64_t end) {
  CheckRange("start", begin, 0, CheckRange("length", end, 0, kMaxTokens));
  const auto stream = MakeRef<HandOffStream>(cache, sequence, std::move(callback));
  CacheState& state = cache->state();
  Departures departures;
  CacheLock lock = state.Lock();
  CachedSequence& seq = state.Claim(lock, stream->id);
  if (begin < end) state.CheckCut(stream->id, seq, end, "go back to");
  departures.Detach(seq);
  const std::vector<int64_t> kept = state.FirstsFor(seq, end, seq.spans);
  const SequenceHoldings holdings(seq);
  std::vector<int64_t> firsts;
  firsts.reserve(state.config.num_layers);
  for (const auto [group, index] : state.config.places) {
    firsts.push_back(std::max(
        begin, LastPart(holdings, group, kept[group], end, state.config.record_tokens).begin));
  }
  ffi::Array<ffi::Any> result = {stream, ffi::Shape(firsts),
                                 AsTensor(state.paging().KnownIds(seq, end))};
  seq.listener = stream->listener;
  seq.cut_to = kNoLimit;
  seq.pinned_length = end;
  return result;
}

// Opens a stream whose parts are to fill `count` new tokens; see CacheState::ReserveTokens.
Ref<HandOffStream> OpenReceiver(Cache cache, ffi::AnyView sequence, Callback callback,
                                int64_t count, bool whole_record) {
  auto stream = MakeRef<HandOffStream>(cache, sequence, std::move(callback));
  cache->state().ReserveTokens(stream->id, count, whole_record);
  Departures departures;
  CacheLock lock = cache->state().Lock();
  CachedSequence& seq = cache->state().Await(lock, stream->id);
  departures.Detach(seq);
  seq.listener = stream->listener;
  return stream;
}

void Close(Stream stream) {
  if (!stream->listener->cache_is_alive()) return;
  const PagedKVCache cache = stream->listener->cache();
  Departures departures;
  const CacheLock lock = cache->state().Lock();
  CachedSequence* seq = cache->state().TryFind(stream->id);
  if (seq != nullptr && seq->listener == stream->listener) departures.Detach(*seq);
}

// The least length that the sequence was cut to since the last call, and then how many tokens each
// layer can send. It does not wait for a step.
ffi::Shape Progress(Stream stream) {
  const PagedKVCache cache = stream->listener->cache();
  CacheState& state = cache->state();
  std::vector<int64_t> numbers(1 + state.config.num_layers);
  const CacheLock lock = state.Lock();
  CachedSequence& seq = state.Find(stream->id);
  CheckListener(seq, stream->listener.get());
  numbers[0] = seq.cut_to;
  for (int64_t layer = 0; layer < state.config.num_layers; ++layer) {
    numbers[1 + layer] = state.TokensIn(seq, layer);
  }
  ffi::Shape result(numbers);
  seq.cut_to = kNoLimit;
  return result;
}

// None if the layer no longer has those tokens.
ffi::Optional<ffi::Tensor> EncodePart(Stream stream, int64_t layer, int64_t begin, int64_t end,
                                      bool is_last) {
  const OnThisThread alone;
  const PagedKVCache cache = stream->listener->cache();
  cache->config().CheckLayer(layer);
  CheckRange("start", begin, 0, CheckRange("end", end, 0, kMaxTokens));
  const Lease lease(cache->state(), stream->id, Lease::kSend, stream->listener.get());
  SnapshotHeader header = RangeHeader(lease, begin, end);
  if (end > lease.tokens_in(layer)) return std::nullopt;
  if (header.first(layer) > begin)
    Fail(Error::kValue, "layer ", layer, " has freed tokens that were to be sent");
  header.firsts.clear();
  header.layer_begin = layer;
  header.layer_end = layer + 1;
  header.has_tail = is_last && HasTail(lease, header, layer);
  return Encode(lease, header);
}

// The last part of a sequence with recurrent states: those at `length`. The sequence is idle.
ffi::Tensor EncodeStates(Stream stream, int64_t length) {
  const PagedKVCache cache = stream->listener->cache();
  Lease lease(cache->state(), stream->id, Lease::kIdle, stream->listener.get());
  if (lease.identity().states == nullptr) Fail(Error::kValue, "the cache has no recurrent states");
  CheckRange("length", length, 1, lease.sequence().length);
  return Encode(lease, StatesHeader(lease, 0, length));
}

void FillStates(Lease& lease, const SnapshotHeader& header, SnapshotReader& reader) {
  if (header.end != lease.sequence().length || header.state_lengths.size() > 1 ||
      !header.Sections().empty()) {
    reader.Refuse("is not just the recurrent states at a length of ", lease.sequence().length);
  }
  ReadTensors(lease, header, reader);
  lease.KeepStates();
}

// Writes a part into the reserved tokens, and returns its layer, begin, end and exact length.
ffi::Shape FillPart(Stream stream, ffi::TensorView data, Text name) {
  const OnThisThread alone;
  const PagedKVCache cache = stream->listener->cache();
  const MemorySource source(ByteArg({"data", data}));
  SnapshotReader reader(source, name);
  Lease lease(cache->state(), stream->id, Lease::kFill, stream->listener.get());
  const SnapshotHeader header = SnapshotHeader::Read(reader, lease.identity());
  if (!header.state_lengths.empty()) {
    ffi::Shape result = {kStatesLayer, header.begin, header.end, header.exact_length};
    FillStates(lease, header, reader);
    return result;
  }
  if (header.layer_end != header.layer_begin + 1 || header.window.size > 0 ||
      !header.firsts.empty()) {
    reader.Refuse("is not a part of one layer");
  }
  // A quantized record is written in one go.
  const int64_t first = lease.sequence().reserved_from;
  const int64_t last = lease.sequence().length;
  const auto fits = [&](int64_t index, int64_t edge) {
    return index == edge ||
           (index % lease.config().record_tokens == 0 && first < index && index < last);
  };
  int64_t begin = header.begin;
  if (begin > first) begin = lease.StartAfterSkip(header.layer_begin, begin).value_or(begin);
  if (!fits(begin, first) || !fits(header.end, last) || (header.has_tail && header.end != last)) {
    reader.Refuse("holds tokens ", header.begin, " to ", header.end, " of layer ",
                  header.layer_begin, ", but ", first, " to ", last, " are awaited");
  }
  ffi::Shape result = {header.layer_begin, header.begin, header.end, header.exact_length};
  lease.SkipTo(begin);
  ReadTensors(lease, header, reader);
  // Only a last part says whether there is a tail.
  if (header.end == last || !header.storage.quantized()) lease.MarkArrival(header.arrival());
  lease.MarkSpans(header.begin, header.end, header.spans);
  return result;
}

// What the parts do not say of the sent tokens [begin, end): their ids as far as they are known,
// their importance or None, and the edges of their spans.
ffi::Array<ffi::Any> DescribeSent(Stream stream, int64_t begin, int64_t end) {
  CheckRange("start", begin, 0, CheckRange("length", end, 0, kMaxTokens));
  const PagedKVCache cache = stream->listener->cache();
  const ffi::Tensor importance = ImportanceOf(cache->state(), stream->id, end);
  CacheLock lock = cache->state().Lock();
  const Sequence& seq = cache->state().Peek(lock, stream->id);
  return {AsTensor(cache->state().paging().KnownIds(seq, end)), importance,
          AsTensor(Flatten(seq.spans.List(begin, end)))};
}

// A layer may have been sent from a later token than was reserved, if it does not need more.
// Returns where each layer then starts.
std::vector<int64_t> CheckFirsts(const Lease& lease, Ints firsts) {
  const CachedSequence& seq = lease.sequence();
  if (!firsts.empty() && std::ssize(firsts) != lease.config().num_layers) {
    Fail(Error::kSnapshot, "the transfer is damaged: it has ", firsts.size(), " layers");
  }
  std::vector<int64_t> starts(firsts.begin(), firsts.end());
  for (int64_t layer = 0; layer < std::ssize(firsts); ++layer) {
    if (firsts[layer] <= seq.reserved_from) continue;
    const auto start = lease.StartAfterSkip(layer, std::min(firsts[layer], kMaxTokens));
    if (!start || !lease.identity().HasEnough(layer, *start, seq.length) || *start > seq.length) {
      Fail(Error::kSnapshot, "the transfer does not fit this cache: layer ", layer,
           " lacks its tokens before ", firsts[layer], ", which this cache keeps");
    }
    starts[layer] = *start;
  }
  return starts;
}

Ints IntsIn(const TensorArg& tensor) {
  tensor.OnCpu().Type(kInt64).Shape({kAnySize}).Contiguous();
  return {tensor.data<const int64_t>(), static_cast<size_t>(tensor.size(0))};
}

// Makes the reserved tokens usable, once parts have filled each layer from `firsts` on. The last
// three are from DescribeSent. `spans` replace the parts' own, which lack any that all layers
// skipped.
void Finish(Stream stream, int64_t exact_length, MaybeTensor importance, const ffi::Shape& firsts,
            MaybeTensor ids, MaybeTensor spans) {
  const PagedKVCache cache = stream->listener->cache();
  SentState sent = {.exact_length = CheckRange("exact_length", exact_length, 0, kNoLimit)};
  if (const auto given = OptionalArg("ids", ids)) sent.ids = IntsIn(*given);
  {
    Lease lease(cache->state(), stream->id, Lease::kFill, stream->listener.get());
    const CachedSequence& seq = lease.sequence();
    sent.firsts = CheckFirsts(lease, AsInts(firsts));
    if (const auto given = OptionalArg("importance", importance)) {
      sent.importance = ParseImportance(cache->config(), *given, seq.length);
    }
    if (const auto given = OptionalArg("spans", spans)) {
      const auto all = Unflatten(IntsIn(*given), seq.reserved_from, seq.length);
      if (!all) Fail(Error::kSnapshot, "the transfer is damaged: its spans do not fit its tokens");
      lease.MarkSpans(seq.reserved_from, seq.length, *all);
    }
  }
  cache->state().FinishReservation(stream->id, stream->listener.get(), std::move(sent));
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::ObjectDef<HandOffStream>();  // NOLINT(bugprone-unused-raii)
  GlobalDef()
      .def("kvffi._hand_off.open_sender", OpenSender)
      .def("kvffi._hand_off.open_receiver", OpenReceiver)
      .def("kvffi._hand_off.close", Close)
      .def("kvffi._hand_off.wait", [](Stream stream) { return stream->listener->Wait(); })
      .def("kvffi._hand_off.stop", [](Stream stream) { stream->listener->Stop(); })
      .def("kvffi._hand_off.progress", Progress)
      .def("kvffi._hand_off.describe", DescribeSent)
      .def("kvffi._hand_off.encode", EncodePart)
      .def("kvffi._hand_off.encode_states", EncodeStates)
      .def("kvffi._hand_off.fill", FillPart)
      .def("kvffi._hand_off.finish", Finish)
      .def("kvffi._hand_off.cache", [](Stream stream) { return stream->listener->cache(); });
}

}  // namespace kvffi
