// The layers' soft caps, sinks and ALiBi slopes, as the GPU's kernels take them.
#pragma once

#include "backend/config.h"
#include "backend/cuda/jobs.h"
#include "support/cuda_resources.h"

namespace kvffi::cuda {

class DeviceRules {
 public:
  DeviceRules(const Scope& gpu, const CacheConfig& config) : config_(config) {
    std::vector<float> values;
    for (const LayerConfig& layer : config.layers) {
      offsets_.push_back(std::ssize(values));
      for (const float slope : layer.alibi_slopes) values.push_back(slope * kLog2E);
      for (const float sink : layer.sink_logits) values.push_back(sink * kLog2E);
    }
    if (values.empty()) return;
    memory_ = DeviceBuffer(std::ssize(std::as_bytes(std::span(values))));
    gpu.Queue(&Api::copy, memory_.data(), values.data(), memory_.size());
    gpu.Queue(&Api::wait);
  }

  // The job says already whether it is `with_step`.
  void Fill(int64_t layer, AttentionJob& job) const {
    const LayerConfig& own = config_.layers[layer];
    const float* slopes = reinterpret_cast<const float*>(memory_.data()) + offsets_[layer];
    job.softcap = own.softcap * kLog2E;
    if (!own.alibi_slopes.empty()) job.alibi_slopes = slopes;
    if (!own.sink_logits.empty() && job.with_step)
      job.sink_logits = slopes + own.alibi_slopes.size();
  }

 private:
  const CacheConfig& config_;
  std::vector<int64_t> offsets_;  // by layer: of its slopes, which its sinks follow
  DeviceBuffer memory_;
};

}  // namespace kvffi::cuda
