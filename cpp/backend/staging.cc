#include "backend/staging.h"

namespace kvffi {
namespace {

// Up to this much, every layer has a buffer of its own. One that is read late always has.
constexpr int64_t kOwnBufferBytes = int64_t{64} << 20;

}  // namespace

int64_t Staging::BeginStep(int64_t num_tiles) {
  in_use_ = false;
  num_tiles_ = num_tiles;
  if (num_tiles == 0) return 0;
  own_bytes_ = 0;
  int64_t shared_bytes = 0;
  for (int64_t i = 0; i < config_.num_layers; ++i) {
    const LayerShape& shape = config_.shape(i);
    Layer& layer = layers_[i];
    if (shape.quantized()) {
      layer.tiles = {TileLayout::Of(shape, {shape.dtype, shape.dtype}, 1), nullptr};
    }
    layer.appended = false;
    layer.takes_turns = !layer.read_late && own_bytes_ + BytesOf(layer) > kOwnBufferBytes;
    own_bytes_ += layer.takes_turns ? 0 : BytesOf(layer);
    shared_bytes = std::max(shared_bytes, layer.takes_turns ? BytesOf(layer) : 0);
  }
  return own_bytes_ + shared_bytes;
}

void Staging::Place(std::byte* memory) {
  std::byte* const shared = memory + own_bytes_;
  for (Layer& layer : layers_) {
    if (!layer.tiles) continue;
    layer.tiles->data = layer.takes_turns ? shared : std::exchange(memory, memory + BytesOf(layer));
  }
  in_use_ = true;
}

const StagedTiles* Staging::ForAppend(int64_t layer) {
  last_appended_ = layer;
  layers_[layer].appended = true;
  if (layers_[layer].takes_turns) has_turn_ = layer;
  return Find(layer);
}

const StagedTiles* Staging::Find(int64_t layer) const {
  const Layer& own = layers_[layer];
  if (!in_use_ || !own.tiles || !own.appended) return nullptr;
  return !own.takes_turns || has_turn_ == layer ? &*own.tiles : nullptr;
}

}  // namespace kvffi
