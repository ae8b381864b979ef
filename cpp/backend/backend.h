// A backend owns the bytes of a cache's pools, and the kernels that work on them. It is called once
// for a step, a layer or a range of tokens, never for a tile, and its arguments have been checked.
#pragma once

#include "backend/config.h"
#include "backend/state_store.h"
#include "backend/tile_layout.h"
#include "support/threads.h"

namespace kvffi {

// Tokens [begin, end) of one layer of a sequence.
struct TokenRange {
  PageTable table;  // in the layer's group
  int64_t layer;
  int64_t begin;
  int64_t end;
  // Only within the open step, with the cache locked. Read then gives what attention would see.
  const SequencePlan* step = nullptr;

  // Calls body(subrange, its first row) on all threads. Subranges share no record, and have at
  // most `grain` tokens, which is a multiple of a record's.
  template <typename Body>
  void ForEachSubrange(int64_t grain, const Body& body) const {
    if (end - begin <= grain) return body(*this, 0);
    const int64_t origin = begin - table.Offset(begin) % table.record_tokens;
    ParallelRanges(end - origin, grain, [&](int64_t from, int64_t to) {
      from = std::max(begin, origin + from);
      body(TokenRange{table, layer, from, origin + to, step}, from - begin);
    });
  }
};

// Rows cover the step's tokens, in the order of the batch.
struct AttentionArgs {
  int64_t layer;
  Reach reach;
  float scale;
  HeadRows q;
  HeadRows out;
  float* lse = nullptr;  // optional [token, query head]: the base-2 log of the softmax's sum
};

// Keys and values of the step's tokens that are not stored, and so may have any sizes.
struct UnstoredKeys {
  HeadRows k;
  HeadRows v;
  int64_t num_heads;
  int64_t k_dim;
  int64_t v_dim;

  // Of the tiles that a backend packs them into.
  TileLayout Layout(Dtype type) const {
    const int64_t key_bytes = RecordBytes(type, Side::kKey, RoundUp(k_dim, 16));
    const int64_t pair_bytes = key_bytes + RecordBytes(type, Side::kValue, RoundUp(v_dim, 16));
    return {{type, type}, key_bytes, pair_bytes, num_heads * pair_bytes};
  }
};

class Backend : public PageStore {
 public:
  virtual const char* kernels() const = 0;  // their name, for people

  // A step: Plan, then its layers, then KeepStep or DropStep. These calls never overlap, and the
  // plan lasts throughout. While a layer runs on the CPU, PageStore's calls may come for the pages
  // of other sequences. Pointers are to the device's memory. An MLA layer ignores `v`.
  virtual void Plan(const StepPlan& plan) = 0;
  virtual void CopyPositions(int32_t* target) = 0;
  virtual void Append(int64_t layer, HeadRows k, HeadRows v) = 0;
  // As the step's tokens in a layer that has not appended, also after KeepStep. It does not raise.
  virtual void WriteZeros(int64_t layer) = 0;
  // Applies the layer's RoPE in either mode. The other attentions apply it only if it is inline.
  virtual void AppendAndAttend(const AttentionArgs& args, HeadRows k, HeadRows v) = 0;
  // Over what the layer held before the step, and `with_step` over what it has appended too. Its
  // sinks count only where the step's own tokens are among the keys, and so once in a merge.
  virtual void Attend(const AttentionArgs& args, bool with_step) = 0;
  virtual void AttendUnstored(const AttentionArgs& args, const UnstoredKeys& keys) = 0;
  virtual void KeepStep() = 0;  // if it raises, the step is still open
  virtual void DropStep() noexcept = 0;

  // Contents. Several threads may call these at once, without the lock, on tokens that a lease
  // protects. They allocate nothing. Records are in the host's memory, and rows there or on the
  // device.
  //
  // Row 0 is token `begin`. Tokens to write must come from Paging::Grow, and a range of them must
  // not start or end inside a record that it has marked as sealed.
  virtual void Read(const TokenRange& range, Side side, HeadRows rows) const = 0;
  virtual void Write(const TokenRange& range, Side side, HeadRows rows) const = 0;
  // Whole records as they are stored: [record, KV head, byte]. An open one comes out as if sealed,
  // and is imported into its open buffers too.
  virtual void Export(const TokenRange& range, Side side, std::byte* records) const = 0;
  virtual void Import(const TokenRange& range, Side side, const std::byte* records) const = 0;

  // The store must not outlive the backend.
  virtual std::unique_ptr<StateStore> MakeStateStore(StateLayout layout,
                                                     int64_t max_checkpoints) = 0;
};

// The config must have its groups, and outlive the backend.
std::unique_ptr<Backend> MakeCpuBackend(const CacheConfig& config);
std::unique_ptr<Backend> MakeCudaBackend(const CacheConfig& config);

// Why a GPU cannot serve a cache with these settings; empty if it can.
std::string CudaObstacle(const CacheConfig& config);

void MergeOnCpu(const MergeArgs& args);
void MergeOnCuda(DLDevice device, const MergeArgs& args);

}  // namespace kvffi
