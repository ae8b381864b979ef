// The GPU's backend: joins the pools' bytes to the kernels. Within a step it only queues work.
#include <atomic>

#include "backend/cuda/device_plan.h"
#include "backend/cuda/device_rules.h"
#include "backend/cuda/device_states.h"
#include "backend/cuda/host_copies.h"
#include "backend/cuda/rope_frequencies.h"
#include "format/type_names.h"

namespace kvffi {
namespace cuda {
namespace {

using Batch = DevicePlan::Batch;

constexpr int64_t kAllLayers = StreamOrder::kAllLayers;
constexpr int64_t kMostUsualStates = StatePool::kMostInUse / 2;

KeyShape KeysOf(const LayerShape& shape) {
  return {shape.num_kv_heads, shape.gqa_ratio(), shape.head_dim, shape.v_dim()};
}

std::vector<DeviceStore> MakeStores(const CacheConfig& config) {
  std::vector<DeviceStore> stores;
  stores.reserve(config.groups.size());
  for (const LayerGroup& group : config.groups) stores.emplace_back(group, config.page_size);
  return stores;
}

int64_t NumTiles(const CacheConfig& config) {
  int64_t tiles = 0;
  for (const LayerGroup& group : config.groups) {
    if (group.num_layers > 0) tiles += group.num_pages * CeilDiv(config.page_size, kTileTokens);
  }
  return tiles;
}

// Its GPU is current while it is made.
class CudaBackend final : public Backend {
 public:
  CudaBackend(const CacheConfig& config, const Scope& gpu)
      : config_(config),
        stores_(MakeStores(config)),
        order_(config.device, config.num_layers),
        host_copies_(config, order_),
        ropes_(config.ropes.begin(), config.ropes.end()),
        rules_(gpu, config),
        device_plan_(NumTiles(config), config.usual_step_tokens),
        own_plan_(0, config.usual_step_tokens),
        uploader_(device_plan_.reserved_bytes()),
        batches_(config.groups.size()),
        staging_(config) {
    gpu.Check(gpu.api().describe_device(config.device.device_id, &facts_));
    ReserveForUsualSteps(gpu);
  }

  const char* kernels() const override { return "CUDA"; }

  void ReserveOpenBuffers(int32_t group, int64_t count) override {
    const Scope gpu(config_.device);
    stores_[group].ReserveOpenBuffers(count);
  }

  void Apply(std::span<const PageEdit> edits) noexcept override {
    const auto moves_bytes = [](const PageEdit& edit) { return edit.kind < PageEdit::kInvalidate; };
    if (std::ranges::none_of(edits, moves_bytes)) return;
    RunOrRemember(kAllLayers, [&](const Scope& gpu) {
      for (auto rest = edits; !rest.empty();) {
        const int32_t group = rest.front().group;
        const auto others =
            std::ranges::find_if(rest, [&](auto edit) { return edit.group != group; });
        if (config_.groups[group].num_layers > 0) stores_[group].Apply(gpu, {rest.begin(), others});
        rest = {others, rest.end()};
      }
    });
  }

  bool AreEqual(int32_t /*group*/, PageId /*a*/, PageId /*b*/) noexcept override { return false; }

  void Plan(const StepPlan& plan) override {
    plan_ = &plan;
    own_batch_.reset();
    Run(kAllLayers, [&](const Scope& gpu) {
      for (RopeFrequencies& rope : ropes_) rope.ChooseFor(gpu, plan.num_tokens());
      if (const int64_t bytes = staging_.BeginStep(plan.num_whole_tiles); bytes > 0) {
        staged_memory_.Reserve(bytes);
        staging_.Place(staged_memory_.data());
      }
      device_plan_.Begin(plan);
      for (int32_t group = 0; group < std::ssize(stores_); ++group) {
        if (config_.groups[group].num_layers == 0) continue;
        batches_[group] =
            AddBatch(gpu, device_plan_, KeysOf(stores_[group].shape()), &stores_[group], group);
      }
      device_plan_.Upload(gpu, uploader_);
    });
  }

  void CopyPositions(int32_t* target) override {
    Run(kAllLayers, [&](const Scope& gpu) {
      gpu.Queue(&Api::copy, target, device_plan_.positions(),
                plan_->num_tokens() * sizeof(int32_t));
    });
  }

  void Append(int64_t layer, HeadRows k, HeadRows v) override {
    Run(layer, [&](const Scope& gpu) { Append(gpu, layer, k, v, {}, staging_.ForAppend(layer)); });
  }

  void WriteZeros(int64_t layer) override {
    RunOrRemember(layer, [&](const Scope& gpu) { Append(gpu, layer, {}, {}, {}, nullptr); });
  }

  void AppendAndAttend(const AttentionArgs& args, HeadRows k, HeadRows v) override {
    const RopeFrequencies& rope = RopeOf(args.layer);
    Run(args.layer, [&](const Scope& gpu) {
      Append(gpu, args.layer, k, v,
             rope.mode() == RopeMode::kNormal ? rope.current() : DeviceRope(),
             staging_.ForAppend(args.layer));
      AttendStored(gpu, args, /*with_step=*/true, /*rotate=*/true);
    });
  }

  void Attend(const AttentionArgs& args, bool with_step) override {
    Run(args.layer,
        [&](const Scope& gpu) { AttendStored(gpu, args, with_step, /*rotate=*/false); });
  }

  // The keys are packed into tiles, under a plan of their own.
  void AttendUnstored(const AttentionArgs& args, const UnstoredKeys& keys) override {
    CheckRange("on a GPU, the size of k", keys.k_dim, 1, kMaxHeadDim);
    CheckRange("on a GPU, the size of v", keys.v_dim, 1, kMaxHeadDim);
    const int64_t gqa_ratio = config_.shape(args.layer).num_qo_heads / keys.num_heads;
    const KeyShape shape = {keys.num_heads, gqa_ratio, keys.k_dim, keys.v_dim};
    const TileLayout layout = keys.Layout(config_.dtype);
    Run(args.layer, [&](const Scope& gpu) {
      if (!own_batch_ || own_batch_->shape != shape) {
        own_batch_.reset();
        own_plan_.Begin(*plan_);
        const Batch batch = AddBatch(gpu, own_plan_, shape, nullptr, 0);
        own_tiles_.Reserve(CheckedProduct({batch.row_runs.count, layout.tile_bytes}));
        own_plan_.Upload(gpu, uploader_);
        own_batch_ = batch;
      }
      const LayerRecords records = {layout,
                                    layout,
                                    0,
                                    own_tiles_.data(),
                                    static_cast<int>(keys.num_heads),
                                    static_cast<int>(keys.k_dim),
                                    static_cast<int>(keys.v_dim)};
      gpu.Queue(&Api::append, AppendJob{records,
                                        keys.k,
                                        keys.v,
                                        own_batch_->row_runs.count,
                                        own_plan_.row_runs(own_batch_->row_runs),
                                        {},
                                        nullptr});
      Attend(gpu, args.layer, own_plan_, *own_batch_,
             JobFor(args, records, /*with_step=*/true, /*rotate=*/false));
    });
  }

  void KeepStep() override { CheckSound(); }
  void DropStep() noexcept override {}

  void Read(const TokenRange& range, Side side, HeadRows rows) const override {
    const DeviceLayer layer =
        LayerOf(range.layer, range.step != nullptr ? staging_.Find(range.layer) : nullptr);
    CheckSound();
    if (!rows.on_gpu) return host_copies_.Read(layer, range, side, rows);
    Run(range.layer,
        [&](const Scope& gpu) { layer.CopyRows(gpu, range, side, rows, /*to_tiles=*/false); });
  }

  void Write(const TokenRange& range, Side side, HeadRows rows) const override {
    const DeviceLayer layer = LayerOf(range.layer);
    if (!rows.on_gpu) return host_copies_.Write(layer, range, side, rows);
    Run(range.layer,
        [&](const Scope& gpu) { layer.CopyRows(gpu, range, side, rows, /*to_tiles=*/true); });
  }

  void Export(const TokenRange& range, Side side, std::byte* records) const override {
    CheckSound();
    host_copies_.Export(LayerOf(range.layer), range, side, records);
  }

  void Import(const TokenRange& range, Side side, const std::byte* records) const override {
    host_copies_.Import(LayerOf(range.layer), range, side, records);
  }

  // A sequence has one set, and another during a step.
  std::unique_ptr<StateStore> MakeStateStore(StateLayout layout, int64_t max_checkpoints) override {
    auto store = std::make_unique<DeviceStates>(std::move(layout), max_checkpoints, config_.device,
                                                order_, host_copies_);
    store->Reserve(max_checkpoints + 2 * std::min(config_.usual_sequences, kMostUsualStates));
    return store;
  }

 private:
  DeviceLayer LayerOf(int64_t layer, const StagedTiles* staged = nullptr) const {
    return {stores_[config_.places[layer].group], config_.places[layer].index, staged};
  }
  const RopeFrequencies& RopeOf(int64_t layer) const { return ropes_[config_.rope_of[layer]]; }

  void CheckSound() const {
    if (sound_) return;
    Fail(Error::kRuntime,
         "CUDA failed while it changed this cache's pages, so they cannot be trusted; make a new "
         "cache");
  }

  template <typename Work>
  void Run(int64_t layer, const Work& work) const {
    CheckSound();
    order_.Run(layer, work);
  }

  // For work that paging already counts as done.
  template <typename Work>
  void RunOrRemember(int64_t layer, const Work& work) noexcept {
    try {
      CheckSound();
      order_.RunUncaptured(layer, work);
    } catch (...) {
      sound_ = false;
    }
  }

  void ReserveForUsualSteps(const Scope& gpu) {
    for (RopeFrequencies& rope : ropes_) {
      rope.ChooseFor(gpu, 1);
      rope.ChooseFor(gpu, config_.usual_step_tokens);
    }
    staged_memory_.Reserve(staging_.BeginStep(config_.usual_step_tokens / kTileTokens));
    for (size_t group = 0; group < stores_.size(); ++group) {
      const LayerShape& shape = stores_[group].shape();
      // A sequence holds one open buffer, and a step reserves two more for it.
      const int64_t tiles = config_.groups[group].num_pages * config_.page_size / kTileTokens;
      if (shape.quantized())
        stores_[group].ReserveOpenBuffers(std::min(tiles, 3 * config_.usual_sequences));
      partials_.Reserve(KeysOf(shape).MostPartialBytes(CapacityFor(gpu, KeysOf(shape))));
    }
  }

  Capacity CapacityFor(const Scope& gpu, const KeyShape& shape) {
    Capacity& capacity = capacities_[Geometry::Of(shape.k_dim, shape.v_dim, false).dim / 128];
    for (const bool prefill : {false, true}) {
      int64_t& count = capacity[prefill ? 1 : 0];
      if (count > 0) continue;
      int blocks = 0;
      gpu.Check(gpu.api().prepare_attention(config_.dtype,
                                            Geometry::Of(shape.k_dim, shape.v_dim, prefill),
                                            config_.HasRope(RopeMode::kInline), &blocks));
      count = int64_t{std::max(blocks, 1)} * facts_.multiprocessors;
    }
    return capacity;
  }

  Batch AddBatch(const Scope& gpu, DevicePlan& plan, const KeyShape& shape,
                 const DeviceStore* store, int32_t group) {
    const Batch batch = plan.Add(shape, CapacityFor(gpu, shape), store, group);
    partials_.Reserve(shape.PartialBytes(shape.num_heads * batch.num_partials));
    return batch;
  }

  void Append(const Scope& gpu, int64_t layer, HeadRows k, HeadRows v, DeviceRope rope,
              const StagedTiles* staged) const {
    const DevicePlan::Slice runs = batches_[config_.places[layer].group].row_runs;
    gpu.Queue(&Api::append, AppendJob{LayerOf(layer, staged).records(), k, v, runs.count,
                                      device_plan_.row_runs(runs), rope, device_plan_.positions()});
  }

  // Inline RoPE is always applied, and normal RoPE to the queries if they are to `rotate`.
  AttentionJob JobFor(const AttentionArgs& args, const LayerRecords& records, bool with_step,
                      bool rotate) const {
    const RopeFrequencies& rope = RopeOf(args.layer);
    AttentionJob job = {};
    job.layer = records;
    job.with_step = with_step;
    job.reach = args.reach;
    rules_.Fill(args.layer, job);
    job.scale = args.scale;
    job.q = args.q;
    job.out = args.out;
    job.lse = args.lse;
    job.rotate_keys = rope.mode() == RopeMode::kInline;
    if (rotate || job.rotate_keys) job.rope = rope.current();
    return job;
  }

  void AttendStored(const Scope& gpu, const AttentionArgs& args, bool with_step, bool rotate) {
    const int32_t group = config_.places[args.layer].group;
    const StagedTiles* staged = staging_.Find(args.layer);
    if (with_step) staging_.NoteRead(args.layer);
    if (with_step && staged == nullptr) {
      staged = staging_.ForAppend(args.layer);
      if (staged != nullptr) LayerOf(args.layer, staged).Restage(gpu, *plan_, group);
    }
    Attend(gpu, args.layer, device_plan_, batches_[group],
           JobFor(args, LayerOf(args.layer, staged).records(), with_step, rotate));
  }

  void Attend(const Scope& gpu, int64_t layer, const DevicePlan& plan, const Batch& batch,
              AttentionJob job) const {
    job.runs = plan.key_runs();
    job.nodes = plan.nodes();
    job.positions = plan.positions();
    job.span_ends = config_.layers[layer].causal ? nullptr : plan.span_ends();
    job.gqa_ratio = static_cast<int>(batch.shape.gqa_ratio);
    job.partials = reinterpret_cast<float*>(partials_.data());
    job.num_partials = batch.num_partials;
    const auto launch = [&](auto kernel, DevicePlan::Slice items) {
      job.items = plan.items(items);
      job.num_items = items.count;
      if (items.count > 0) gpu.Queue(kernel, job);
    };
    for (const bool prefill : {false, true}) {
      job.geometry = Geometry::Of(batch.shape.k_dim, batch.shape.v_dim, prefill);
      launch(&Api::attend, batch.items[prefill ? 1 : 0]);
      launch(&Api::merge_parts, batch.merges[prefill ? 1 : 0]);
    }
  }

  const CacheConfig& config_;
  std::vector<DeviceStore> stores_;  // by layer group
  mutable StreamOrder order_;
  mutable HostCopies host_copies_;
  std::atomic<bool> sound_ = true;
  GpuFacts facts_ = {};
  std::array<Capacity, 3> capacities_ = {};  // for 64, 128 and 256 channels
  std::vector<RopeFrequencies> ropes_;
  const DeviceRules rules_;

  // Of the open step.
  const StepPlan* plan_ = nullptr;
  DevicePlan device_plan_;
  DevicePlan own_plan_;  // for AttendUnstored, as are the next two
  std::optional<Batch> own_batch_;
  DeviceBuffer own_tiles_;
  Uploader uploader_;
  std::vector<Batch> batches_;  // by layer group
  Staging staging_;
  DeviceBuffer staged_memory_;
  DeviceBuffer partials_;
};

}  // namespace
}  // namespace cuda

std::string CudaObstacle(const CacheConfig& config) {
  if (config.latent()) return "MLA does not run on CUDA yet";
  if (config.retrieval) return "retrieval does not run on CUDA yet";
  if (ElementBytes(config.dtype) != 2) {
    return Concat("on CUDA, dtype must be float16 or bfloat16, but is ", DtypeName(config.dtype));
  }
  for (int64_t layer = 0; layer < config.num_layers; ++layer) {
    const LayerShape& shape = config.shape(layer);
    for (const Dtype type : {shape.storage.k, shape.storage.v}) {
      if (type == config.dtype || (IsQuantized(type) && Describe(type).on_cuda)) continue;
      return Concat("on CUDA, kv_dtype must be ", DtypeName(config.dtype), ", q8 or q4, but is ",
                    DtypeName(type));
    }
    for (const Side side : shape.stored_sides()) {
      if (shape.dim(side) <= cuda::kMaxHeadDim) continue;
      return Concat("on CUDA, ", side == Side::kKey ? "head_dim" : "v_head_dim",
                    " must be at most ", cuda::kMaxHeadDim, ", but is ", shape.dim(side),
                    config.layers_given ? Concat(" in layer ", layer) : "");
    }
  }
  return "";
}

std::unique_ptr<Backend> MakeCudaBackend(const CacheConfig& config) {
  if (const std::string obstacle = CudaObstacle(config); !obstacle.empty())
    Fail(Error::kValue, obstacle);
  const cuda::Scope gpu(config.device);
  gpu.RefuseCapture("the making of a PagedKVCache");
  return std::make_unique<cuda::CudaBackend>(config, gpu);
}

void MergeOnCuda(DLDevice device, const MergeArgs& args) {
  const cuda::Scope gpu(device);
  CheckRange("the number of tokens times heads", args.tokens * args.heads, 0, INT32_MAX);
  if (args.tokens * args.heads > 0) gpu.Queue(&cuda::Api::merge_results, args);
}

}  // namespace kvffi
