// Registers kvffi._sequence.*: what stores, hand-offs and sharded caches need of a sequence, which
// they name by its id or by a held sequence.
#include "cache/functions.h"
#include "cache/held_sequence.h"
#include "support/options.h"
#include "support/registry.h"

namespace kvffi {
namespace {

OptionMap DescribeSequence(Cache cache, ffi::AnyView sequence) {
  const SeqId id = IdOf(cache, sequence);
  CacheLock lock = cache->state().Lock();
  const CachedSequence& seq = cache->state().Peek(lock, id);
  if (!seq.in_step()) CheckIdle(id, seq);
  const SequenceHoldings holdings(seq);
  const auto parts = PartsToSave(cache->state().paging().policies(), holdings, seq.committed());
  return {{"length", seq.length},
          {"committed", seq.committed()},
          {"has_window", seq.window.size > 0},
          {"shared", seq.checkpoints.shared},
          {"dropped", seq.window.dropped},
          {"in_step", seq.in_step()},
          {"alignment", cache->config().alignment},
          {"parts", AsShape(parts)},
          {"spans", ffi::Shape(Flatten(seq.spans.List(0, seq.length)))}};
}

HeldSequence Hold(Cache cache, ffi::AnyView parent, ffi::Optional<int64_t> length) {
  const auto id = parent == nullptr ? std::nullopt : std::optional(IdOf(cache, parent));
  return MakeRef<HeldSequenceObj>(cache, id, AsOptional(length));
}

void CheckCut(Cache cache, ffi::AnyView sequence, int64_t length) {
  const SeqId id = IdOf(cache, sequence);
  CacheLock lock = cache->state().Lock();
  cache->state().CheckCut(id, cache->state().Peek(lock, id), std::max<int64_t>(0, length),
                          "go back to");
}

// Starts a sequence again that has just been added for this prompt, on a hit within these limits.
// The statistics count only the new hit.
void ShortenHit(Cache cache, int64_t id, const ffi::Shape& tokens, Text salt, int64_t length,
                int64_t shared) {
  const int64_t before = cache->Length(id);
  const HitLimits limits = {CheckRange("length", length, 0, before),
                            CheckRange("the shared length", shared, 0, kMaxTokens)};
  cache->RemoveSequence(id);
  cache->AddToReuseStats(before > 0 ? -1 : 0, -before);
  cache->AddSequence(id, AsInts(tokens), salt, limits);
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  GlobalDef()
      .def("kvffi._sequence.describe", DescribeSequence)
      .def("kvffi._sequence.hold", Hold)
      .def("kvffi._sequence.check_cut", CheckCut)
      .def("kvffi._sequence.shorten_hit", ShortenHit)
      .def("kvffi._sequence.cache", [](const HeldSequence& held) { return held->cache(); })
      .def("kvffi._sequence.release", [](const HeldSequence& held) { held->Release(); });
}

}  // namespace kvffi
