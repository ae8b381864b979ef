#include "backend/cuda/device_store.h"

namespace kvffi::cuda {
namespace {

// A MoveJob's layouts. Packed records are those of one side alone, as files hold them.
enum Layout : uint8_t { kPool, kPlain, kPacked };

// Launches its job whenever that is full. Flush it at the end.
class MoveQueue {
 public:
  MoveQueue(const Scope& gpu, const DeviceLayer& layer) : gpu_(gpu), layer_(layer) {
    job.layer = layer.records();
    job.layouts[kPool] = layer.store.pool_layout();
    job.layouts[kPlain] = layer.store.open_layout();
    job.num_sides = 2;
  }

  MoveEnd At(TileId tile) const {
    return {layer_.store.Find(tile, job.layer.first_pair).k, tile >= 0 ? kPool : kPlain};
  }

  void Add(const TileMove& move) {
    job.moves[job.num_moves++] = move;
    if (job.num_moves == MoveJob::kMaxMoves) Flush();
  }

  void Flush() {
    if (job.num_moves > 0) gpu_.Queue(&Api::move_tiles, job);
    job.num_moves = 0;
  }

  MoveJob job = {};

 private:
  const Scope& gpu_;
  const DeviceLayer layer_;
};

}  // namespace

void DeviceStore::Apply(const Scope& gpu, std::span<const PageEdit> edits) const {
  MoveQueue moves(gpu, {*this, 0});
  moves.job.layer.num_heads = static_cast<int>(num_pairs_);  // an edit covers all layers
  moves.job.in_order =
      std::ranges::any_of(edits, [](auto edit) { return edit.kind != PageEdit::kSeal; });
  for (const auto& [kind, group, source, target] : edits) {
    if (kind == PageEdit::kMoveToken) {  // an open buffer's slots are negative, so these round down
      moves.Add({moves.At(source >> 4), moves.At(target >> 4), static_cast<uint8_t>(source & 15),
                 static_cast<uint8_t>(target & 15)});
    } else if (kind < PageEdit::kInvalidate) {
      moves.Add({moves.At(source), moves.At(target)});
    }
  }
  moves.Flush();
}

LayerRecords DeviceLayer::records() const {
  return {.sealed = store.pool_layout(),
          .plain = store.open_layout(),
          .first_pair = index * shape().num_kv_heads,
          .staged = staged != nullptr ? staged->data : nullptr,
          .num_heads = static_cast<int>(shape().num_kv_heads),
          .k_dim = static_cast<int>(shape().head_dim),
          .v_dim = static_cast<int>(shape().v_dim())};
}

void DeviceLayer::CopyRows(const Scope& gpu, const TokenRange& range, Side side, HeadRows rows,
                           bool to_tiles) const {
  CopyRowsJob job = {records(), rows, side, to_tiles, 0, {}};
  const auto flush = [&] {
    if (job.num_runs > 0) gpu.Queue(&Api::copy_rows, job);
    job.num_runs = 0;
  };
  range.table.ForEachRun(range.begin, range.end, [&](const Run& run) {
    const TileId tile = to_tiles ? range.table.Locate(run.tile) : range.table.LocateToRead(run);
    const int64_t staged_tile = staged != nullptr ? range.step->WholeTileOf(run.index) : kNotStaged;
    job.runs[job.num_runs++] = store.RunAt(tile, run, run.index - range.begin, staged_tile);
    if (job.num_runs == CopyRowsJob::kMaxRuns) flush();
  });
  flush();
}

void DeviceLayer::CopyRecords(const Scope& gpu, const TokenRange& range, Side side,
                              std::byte* packed, bool to_tiles) const {
  const int64_t size = shape().RecordSize(side, shape().storage.of(side));
  MoveQueue moves(gpu, *this);
  moves.job.layouts[kPacked] = {shape().storage, 0, size, 0};
  moves.job.first_side = side;
  moves.job.num_sides = 1;
  range.table.ForEachRun(range.begin, range.end, [&](const Run& run) {
    const MoveEnd own = moves.At(range.table.Locate(run.tile));
    const MoveEnd other = {std::exchange(packed, packed + shape().num_kv_heads * size), kPacked};
    moves.Add(to_tiles ? TileMove{other, own} : TileMove{own, other});
  });
  moves.Flush();
}

void DeviceLayer::Restage(const Scope& gpu, const StepPlan& plan, int32_t group) const {
  MoveQueue moves(gpu, *this);
  for (const SequencePlan& seq : plan.sequences) {
    seq.tables[group].ForEachRun(seq.whole_begin, seq.whole_end, [&](const Run& run) {
      const Records target = staged->layout.Find(staged->data, seq.WholeTileOf(run.index), 0);
      moves.Add({moves.At(run.tile), {target.k, kPlain}});
    });
  }
  moves.Flush();
}

}  // namespace kvffi::cuda
