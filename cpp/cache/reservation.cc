// CacheState: reserving tokens for data from elsewhere, and finishing them.
#include "cache/state.h"
#include "support/error.h"

namespace kvffi {
namespace {

void CheckSameHead(const CachedSequence& seq, Ints sent) {
  const Ints own = seq.ids.view().first(std::min(seq.reserved_from, std::ssize(seq.ids.view())));
  const auto [ours, theirs] = std::ranges::mismatch(own, sent);
  if (ours == own.end() || theirs == sent.end()) return;
  Fail(Error::kValue, "the transfer continues another prompt: the receiver's prefix differs from ",
       "the sender's at token ", ours - own.begin(),
       "; give a prefix with the same tokens, or have all of them sent");
}

}  // namespace

void CacheState::ReserveTokens(SeqId id, int64_t count, bool whole_record) {
  CheckRange("the number of tokens", count, 0, kMaxTokens);
  std::vector<bool> all_layers(config.num_layers, true);
  CacheLock lock = Lock();
  CachedSequence& seq = Claim(lock, id);
  CheckCommitted(id, seq);
  if (seq.window.dropped > 0) {
    Fail(Error::kValue, "the window of ", id.Name(), " has slid, so it cannot receive");
  }
  // Now, since growing may replace a published last page by a copy.
  seq.ids = seq.ids.With(paging_.KnownIds(seq, seq.length));
  const std::vector<int64_t> firsts =
      FirstsFor(seq, std::min(kMaxTokens, seq.length + count), seq.spans);
  Growth growth = {.seq = &seq, .count = count, .old_length = seq.length, .firsts = firsts};
  if (count > 0) {
    growth.overwrite = whole_record ? seq.length % config.alignment : 0;
    growth.arrival = Arrival::kRecordsAndTail;  // until less arrives; see Lease::MarkArrival
    paging_.Grow({&growth, 1});
    paging_.Confirm(growth);
  }
  seq.reserved_from = growth.old_length - growth.overwrite;
  seq.sealed_length = std::min(seq.sealed_length, seq.reserved_from);
  seq.missing_layers = std::move(all_layers);
}

void CacheState::FinishReservation(SeqId id, const SequenceListener* listener, SentState sent) {
  CacheLock lock = Lock();
  CachedSequence& seq = Await(lock, id);
  if (listener != nullptr) CheckListener(seq, listener);
  if (!seq.has_reservation()) Fail(Error::kRuntime, id.Name(), " is not being imported");
  std::vector<bool>& missing = seq.missing_layers;
  const auto at = std::find(missing.begin(), missing.end(), true);
  if (listener == nullptr && at != missing.end()) {
    Fail(Error::kRuntime, id.Name(), " still lacks layer ", at - missing.begin());
  }
  if (listener != nullptr && states_ && !seq.states.Has(seq.length)) {
    Fail(Error::kSnapshot, "the transfer ended without its recurrent states");
  }
  CheckSameHead(seq, sent.ids);
  seq.ids = seq.ids.With(sent.ids.first(std::min(seq.length, std::ssize(sent.ids))));
  missing.clear();
  const Ints firsts = sent.firsts;
  for (size_t layer = 0; layer < firsts.size(); ++layer) {
    if (firsts[layer] <= seq.reserved_from) continue;
    paging_.FreeBefore(seq, config.places[layer].group, firsts[layer], /*written=*/0);
  }
  if (!sent.importance.empty()) seq.retrieval.SetImportance(std::move(sent.importance));
  seq.MarkInexact(sent.exact_length);
  seq.loaded_length = seq.length;
  SealAndSlide(seq);
}

}  // namespace kvffi
