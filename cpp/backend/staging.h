// A quantized tile that one step fills whole is sealed as each layer is appended. So that the step
// still attends to its own tokens unquantized, such tiles are also *staged* here until it ends.
#pragma once

#include "backend/config.h"
#include "backend/tile_layout.h"

namespace kvffi {

// One layer's staged tiles.
struct StagedTiles {
  TileLayout layout;
  std::byte* data;

  // Nothing unless the run is in such a tile.
  std::optional<Records> Find(const SequencePlan& seq, const Run& run, int64_t head) const {
    const int64_t tile = seq.WholeTileOf(run.index);
    return tile < 0 ? std::nullopt : std::optional(layout.Find(data, tile, head));
  }
};

// Most layers attend right after they append, and never again. So in a long step most take turns in
// one buffer, and the step never holds all its layers unquantized.
class Staging {
 public:
  explicit Staging(const CacheConfig& config) : config_(config), layers_(config.num_layers) {}

  // Returns how many bytes the step needs. Unless that is 0, give them to Place.
  int64_t BeginStep(int64_t num_tiles);
  void Place(std::byte* memory);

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

  int64_t BytesOf(const Layer& layer) const {
    return layer.tiles ? num_tiles_ * layer.tiles->layout.tile_bytes : 0;
  }

  const CacheConfig& config_;
  std::vector<Layer> layers_;
  int64_t num_tiles_ = 0;
  int64_t own_bytes_ = 0;
  bool in_use_ = false;
  int64_t last_appended_ = -1;
  int64_t has_turn_ = -1;
};

}  // namespace kvffi
