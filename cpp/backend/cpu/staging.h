// A quantized tile that one step fills whole is sealed as each layer is appended. So that the step
// still attends to its own tokens unquantized, such tiles are also *staged* here until it ends.
#pragma once

#include "backend/cpu/tile_store.h"

namespace kvffi {

// One layer's staged tiles.
struct StagedTiles {
  TileLayout layout;
  std::byte* data;

  // Nothing unless the run is in such a tile.
  std::optional<Records> Find(const SequencePlan& seq, const Run& run, int64_t head) const {
    if (run.index < seq.whole_begin || run.index >= seq.whole_end) return std::nullopt;
    const int64_t tile = seq.first_whole_tile + (run.index - seq.whole_begin) / kTileTokens;
    return layout.Find(data, tile, head);
  }
};

// Most layers attend right after they append, and never again. So in a long step most take turns in
// one buffer, and the step never holds all its layers unquantized.
class Staging {
 public:
  explicit Staging(const CacheConfig& config) : config_(config), layers_(config.num_layers) {}

  void BeginStep(int64_t num_tiles);
  void EndStep();

  // These return null if the layer has nothing staged, or another layer has taken its turn since.
  const StagedTiles* ForAppend(int64_t layer);
  const StagedTiles* Find(int64_t layer) const;

  // Attention is about to read the step's tokens in this layer.
  void NoteRead(int64_t layer) { layers_[layer].read_late |= layer != last_appended_; }

 private:
  struct Layer {
    std::optional<StagedTiles> tiles;
    bool takes_turns = false;
    bool appended = false;
    bool read_late = false;  // in some step, after another layer's append: its keys are shared
  };

  const CacheConfig& config_;
  std::vector<Layer> layers_;
  Scratch memory_;
  bool in_use_ = false;
  int64_t last_appended_ = -1;
  int64_t has_turn_ = -1;
};

}  // namespace kvffi
