// Moves a snapshot's tensors straight between pages and a file, on all threads.
#pragma once

#include "cache/snapshot_header.h"
#include "cache/token_io.h"

namespace kvffi {

class SequenceEncoder {
 public:
  // With the cache locked. `header` says which tokens and layers; its storage, window and
  // importance are filled in here. `with_state` adds the last two, and is for a whole sequence.
  SequenceEncoder(const Pages& pages, const Sequence& seq, SnapshotHeader header, bool with_state);

  const SnapshotHeader& header() const { return header_; }

  // Needs no lock while nothing changes the sequence. Writes the data, and then the header.
  void Write(SnapshotWriter& writer, Sink& sink) const;

 private:
  void WriteGroups(SnapshotWriter& writer, Sink& sink, Side side) const;
  void WriteRows(SnapshotWriter& writer, Sink& sink, Side side) const;

  const Pages& pages_;
  const Sequence& seq_;
  SnapshotHeader header_;
  std::vector<std::byte> unfinished_[2];  // the rows of the last group, for each side
};

// Fills the header's tokens and layers, which Pages::Grow has added to `seq` for Filling::kWhole,
// as header.num_slots() tokens from header.begin on. Then verifies the checksum.
void DecodeTokens(SnapshotReader& reader, const SnapshotHeader& header, const Pages& pages,
                  const Sequence& seq, std::vector<float>& importance);

}  // namespace kvffi
