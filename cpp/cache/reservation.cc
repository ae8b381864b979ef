#include "cache/reservation.h"

#include "support/error.h"

namespace kvffi {

void ReserveTokens(CacheState& cache, SeqId id, int64_t count, bool whole_tile) {
  CheckRange("the number of tokens", count, 0, kMaxTokens);
  std::vector<bool> all_layers(cache.config.num_layers, true);
  CacheLock lock = cache.Lock();
  CachedSequence& seq = cache.Claim(lock, id);
  CheckCommitted(id, seq);
  if (seq.window.dropped > 0) {
    Fail(Error::kValue, "the window of ", id.Name(), " has slid, so it cannot receive");
  }
  const std::vector<int64_t> firsts =
      cache.FirstsFor(seq, std::min(kMaxTokens, seq.length + count));
  Growth growth = {.seq = &seq, .count = count, .old_length = seq.length, .firsts = firsts};
  if (count > 0) {
    growth.overwrite = whole_tile && cache.config.quantized() ? seq.length % kTileTokens : 0;
    cache.paging.Grow({&growth, 1});
    cache.paging.Confirm(growth);
  }
  seq.reserved_from = growth.old_length - growth.overwrite;
  seq.sealed_length = std::min(seq.sealed_length, seq.reserved_from);
  seq.missing_layers = std::move(all_layers);
}

void FinishReservation(CacheState& cache, SeqId id, const SequenceListener* listener,
                       int64_t exact_length, std::vector<float> importance, Ints firsts) {
  CacheLock lock = cache.Lock();
  CachedSequence& seq = cache.Await(lock, id);
  if (listener != nullptr) CheckListener(seq, listener);
  if (!seq.has_reservation()) Fail(Error::kRuntime, id.Name(), " is not being imported");
  std::vector<bool>& missing = seq.missing_layers;
  const auto at = std::find(missing.begin(), missing.end(), true);
  if (listener == nullptr && at != missing.end()) {
    Fail(Error::kRuntime, id.Name(), " still lacks layer ", at - missing.begin());
  }
  missing.clear();
  for (size_t layer = 0; layer < firsts.size(); ++layer) {
    if (firsts[layer] <= seq.reserved_from) continue;
    cache.paging.FreeBefore(seq, cache.config.places[layer].group, firsts[layer], /*written=*/0);
  }
  if (!importance.empty()) seq.retrieval.SetImportance(std::move(importance));
  seq.MarkInexact(exact_length);
  seq.loaded_length = seq.length;
  cache.SealAndSlide(seq);
}

}  // namespace kvffi
