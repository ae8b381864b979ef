#include "backend/cuda/device_plan.h"

namespace kvffi::cuda {
namespace {

// Up to this many rows, a sequence is better served by the decode kernel.
constexpr int64_t kMostDecodeRows = 32;

int32_t Narrowed(int64_t count) {
  return static_cast<int32_t>(CheckRange("the size of a step on a GPU", count, 0, INT32_MAX));
}

// The most keys that an item's rows see.
int64_t NumKeys(const WorkItem& item, int64_t gqa_ratio) {
  return item.seq.first_index - item.seq.first_key + item.token +
         CeilDiv(item.head + item.num_rows, gqa_ratio);
}

}  // namespace

DevicePlan::DevicePlan(int64_t num_runs, int64_t num_tokens)
    : memory_((64 << 10) + num_runs * static_cast<int64_t>(sizeof(KeyRun)) + num_tokens * 16) {}

void DevicePlan::Begin(const StepPlan& plan) {
  plan_ = &plan;
  sequences_.clear();
  nodes_.clear();
  key_runs_.clear();
  row_runs_.clear();
  items_.clear();
  for (const SequencePlan& seq : plan.sequences) {
    SequenceKeys& keys = sequences_.emplace_back();
    keys.first_token = Narrowed(seq.first_token);
    keys.num_tokens = Narrowed(seq.num_tokens);
    keys.first_index = Narrowed(seq.first_index);
    keys.tree_start = seq.tree ? Narrowed(seq.tree->start) : kNoTree;
    keys.first_node = Narrowed(std::ssize(nodes_));
    if (!seq.tree) continue;
    const TreeMask tree = *seq.tree;
    for (int64_t node = 0; node < seq.length() - tree.start; ++node) {
      nodes_.push_back({tree.enter[node], tree.leave[node], tree.depth[node]});
    }
  }
}

void DevicePlan::AddStoredRuns(const SequencePlan& seq, const DeviceStore& store, int32_t group,
                               SequenceKeys& keys) {
  const PageTable& table = seq.tables[group];
  const auto staged_tile = [&](const Run& run) {
    return store.shape().quantized() ? seq.WholeTileOf(run.index) : kNotStaged;
  };
  table.ForEachRun(table.first, seq.length(), [&](const Run& run) {
    const TileId tile = table.Locate(run.tile);
    const int64_t staged = staged_tile(run);
    key_runs_.push_back({staged >= 0 ? staged : reinterpret_cast<int64_t>(store.Address(tile)),
                         static_cast<int32_t>(run.index - run.begin),
                         static_cast<uint8_t>(run.begin), static_cast<uint8_t>(run.end),
                         staged >= 0});
    if (staged >= 0 || !store.IsSealed(tile)) return;
    if (++keys.num_sealed != std::ssize(key_runs_) - keys.first_run) {
      Fail(Error::kInternal, "a sealed tile follows an open one");
    }
  });
  table.ForEachRun(seq.first_index, seq.length(), [&](const Run& run) {
    const int32_t row = Narrowed(seq.first_token + run.index - seq.first_index);
    row_runs_.push_back(store.RunAt(table.Locate(run.tile), run, row, staged_tile(run)));
  });
}

void DevicePlan::AddOwnRuns(const SequencePlan& seq, int32_t first_tile) {
  for (int32_t token = 0, tile = first_tile; token < seq.num_tokens; token += kTileTokens, ++tile) {
    const auto lanes = static_cast<uint8_t>(std::min(kTileTokens, seq.num_tokens - token));
    key_runs_.push_back({tile, Narrowed(seq.first_index + token), 0, lanes, true});
    row_runs_.push_back({nullptr, Narrowed(seq.first_token + token), tile, 0, lanes, false});
  }
}

DevicePlan::Batch DevicePlan::Add(const KeyShape& shape, const Capacity& capacity,
                                  const DeviceStore* store, int32_t group) {
  Batch batch = {};
  batch.shape = shape;
  batch.row_runs.first = Narrowed(std::ssize(row_runs_));
  for (size_t i = 0; i < sequences_.size(); ++i) {
    SequenceKeys& keys = sequences_[i];
    keys.first_key =
        store != nullptr ? Narrowed(plan_->sequences[i].tables[group].first) : keys.first_index;
    keys.first_run = Narrowed(std::ssize(key_runs_));
    keys.num_sealed = 0;
    if (store != nullptr) {
      AddStoredRuns(plan_->sequences[i], *store, group, keys);
    } else {
      AddOwnRuns(plan_->sequences[i], Narrowed(std::ssize(row_runs_) - batch.row_runs.first));
    }
    keys.num_runs = Narrowed(std::ssize(key_runs_)) - keys.first_run;
  }
  batch.row_runs.count = Narrowed(std::ssize(row_runs_)) - batch.row_runs.first;
  for (const bool prefill : {false, true}) Cut(batch, prefill, capacity[prefill ? 1 : 0]);
  return batch;
}

// Cuts the rows into items, and splits those whose keys are more than a fair share for one of the
// thread blocks that run at once.
void DevicePlan::Cut(Batch& batch, bool prefill, int64_t capacity) {
  const auto& [num_heads, gqa_ratio, k_dim, v_dim] = batch.shape;
  const int64_t step = Geometry::Of(k_dim, v_dim, prefill).rows();
  whole_.clear();
  int64_t total_keys = 0;
  for (const SequenceKeys& seq : sequences_) {
    const int64_t rows = seq.num_tokens * gqa_ratio;
    if (prefill != (rows > kMostDecodeRows)) continue;
    // Later rows first: they see more keys, and short items are better left to the end.
    for (int64_t row = RoundUp(rows, step) - step; row >= 0; row -= step) {
      whole_.push_back({seq, Narrowed(row / gqa_ratio), Narrowed(row % gqa_ratio),
                        Narrowed(std::min(step, rows - row)), 0, 1, 0});
      total_keys += NumKeys(whole_.back(), gqa_ratio);
    }
  }
  const int64_t share =
      std::max<int64_t>(kLeastPartKeys, CeilDiv(total_keys * num_heads, capacity));
  for (WorkItem& item : whole_) {
    item.num_parts = Narrowed(std::max<int64_t>(1, NumKeys(item, gqa_ratio) / share));
    item.first_partial = Narrowed(batch.num_partials);
    if (item.num_parts > 1) batch.num_partials += int64_t{item.num_parts} * item.num_rows;
  }
  const auto append = [&](const auto& count_parts) {
    const int32_t first = Narrowed(std::ssize(items_));
    for (WorkItem item : whole_) {
      for (; item.part < count_parts(item); ++item.part) items_.push_back(item);
    }
    Narrowed(std::ssize(items_) * num_heads);  // the grid
    return Slice{first, Narrowed(std::ssize(items_)) - first};
  };
  batch.items[prefill ? 1 : 0] = append([](const WorkItem& item) { return item.num_parts; });
  batch.merges[prefill ? 1 : 0] =
      append([](const WorkItem& item) { return item.num_parts > 1 ? 1 : 0; });
}

void DevicePlan::Upload(const Scope& gpu, Uploader& uploader) {
  const std::array<std::span<const std::byte>, kEnd> sections = {
      std::as_bytes(std::span(plan_->positions)), std::as_bytes(std::span(plan_->span_ends)),
      std::as_bytes(std::span(nodes_)),           std::as_bytes(std::span(key_runs_)),
      std::as_bytes(std::span(row_runs_)),        std::as_bytes(std::span(items_))};
  for (size_t i = 0; i < kEnd; ++i)
    offsets_[i + 1] = RoundUp(offsets_[i] + std::ssize(sections[i]), 16);
  memory_.Reserve(offsets_[kEnd]);
  uploader.Send(gpu, memory_.data(), offsets_[kEnd], [&](std::byte* data) {
    for (size_t i = 0; i < kEnd; ++i) std::ranges::copy(sections[i], data + offsets_[i]);
  });
}

}  // namespace kvffi::cuda
