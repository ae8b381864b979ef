// Moves a snapshot's tensors straight between a leased sequence and a file, on all threads.
#pragma once

#include "cache/lease.h"
#include "snapshot/header.h"

namespace kvffi {

// Writes the tensors of the writer's manifest, which `header` made.
void WriteTensors(const Lease& lease, const SnapshotHeader& header, SnapshotWriter& writer,
                  Sink& sink);

// Fills header.num_slots() tokens from header.begin on, in the header's layers, and verifies the
// checksum. Returns their importance, if there is any.
std::vector<float> ReadTensors(const Lease& lease, const SnapshotHeader& header,
                               SnapshotReader& reader);

}  // namespace kvffi
