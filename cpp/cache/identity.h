// What keys and values must have been computed for, to be of use in a cache.
#pragma once

#include <string>

#include "backend/config.h"
#include "format/state_layout.h"

namespace kvffi {

struct CacheIdentity {
  const CacheConfig* config;
  std::string model_id = {};
  LayerWindows windows = LayerWindows();
  const StateLayout* states = nullptr;  // if the cache has recurrent states

  Reach ReachOf(int64_t layer) const { return windows.InForce(config->layers[layer].reach); }

  // Whether a sequence can go on from `length` if the layer has only its tokens from `first` on.
  // As in CanResumeAt, the caller sees to the layers that free nothing.
  bool HasEnough(int64_t layer, int64_t first, int64_t length) const {
    const Policy policy = config->PolicyOf(config->groups[config->places[layer].group], windows);
    StoreHoldings held(/*own_entry_tokens=*/1);
    held.gaps = {{0, 0, first}};
    return CanResumeAt({&policy, 1}, held, length);
  }
};

}  // namespace kvffi
