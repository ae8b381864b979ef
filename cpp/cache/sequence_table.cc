#include "cache/sequence_table.h"

#include <atomic>

#include "support/error.h"

namespace kvffi {

std::string SeqId::Name() const { return hidden ? "a held sequence" : Concat("sequence ", value); }

ThreadId ThisThread() {
  static std::atomic<ThreadId> last = kNoThread;
  thread_local const ThreadId own = ++last;
  return own;
}

void CheckIdle(SeqId id, const CachedSequence& seq) {
  if (seq.in_step()) {
    Fail(Error::kRuntime, id.Name(), " is part of the open forward step; end the step first");
  }
  if (seq.has_reservation()) {
    Fail(Error::kRuntime, id.Name(),
         " still waits for imported data; finish the import or remove it");
  }
}

void CheckCommitted(SeqId id, const Sequence& seq) {
  if (!seq.tree.empty()) Fail(Error::kRuntime, id.Name(), " ends in a token tree; commit it first");
}

void CheckListener(const CachedSequence& seq, const SequenceListener* listener) {
  if (seq.listener.get() == listener) return;
  Fail(Error::kRuntime, "the sequence was removed, or given to another transfer, during this one");
}

CachedSequence* SequenceTable::TryFind(SeqId id) {
  const auto found = sequences_.find(id);
  return found == sequences_.end() ? nullptr : &found->second;
}

CachedSequence& SequenceTable::Find(SeqId id) {
  if (CachedSequence* seq = TryFind(id)) return *seq;
  Fail(Error::kKey, id.Name(), " is not in the cache");
}

void SequenceTable::CheckUnused(SeqId id) const {
  if (!sequences_.contains(id)) return;
  Fail(Error::kValue, id.Name(), " is already in the cache; remove it or use another id");
}

SeqId SequenceTable::NewHiddenId() {
  SeqId id = ++last_hidden_id_;
  id.hidden = true;
  return id;
}

SequenceTable::Map::node_type SequenceTable::Extract(SeqId id) {
  num_hidden_ -= id.hidden ? 1 : 0;
  return sequences_.extract(id);
}

std::span<const Sequence* const> SequenceTable::List(bool with_hidden, const Sequence* except) {
  listed_.clear();
  for (const auto& [id, seq] : sequences_) {
    if ((with_hidden || !id.hidden) && &seq != except) listed_.push_back(&seq);
  }
  return listed_;
}

}  // namespace kvffi
