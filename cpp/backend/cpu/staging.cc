#include "backend/cpu/staging.h"

namespace kvffi {
namespace {

// Up to this much, every layer has a buffer of its own. One that is read late always has.
constexpr int64_t kOwnBufferBytes = int64_t{64} << 20;
// More than this goes back to the system when the step ends.
constexpr int64_t kKeptBytes = int64_t{16} << 20;

}  // namespace

void Staging::BeginStep(int64_t num_tiles) {
  in_use_ = false;
  if (num_tiles == 0) return;
  int64_t own_bytes = 0;
  int64_t shared_bytes = 0;
  const auto bytes_of = [&](const Layer& layer) {
    return layer.tiles ? num_tiles * layer.tiles->layout.tile_bytes : 0;
  };
  for (int64_t i = 0; i < config_.num_layers; ++i) {
    const LayerShape& shape = config_.shape(i);
    Layer& layer = layers_[i];
    if (shape.quantized()) layer.tiles = {{shape, {shape.dtype, shape.dtype}, 1}, nullptr};
    layer.appended = false;
    layer.takes_turns = !layer.read_late && own_bytes + bytes_of(layer) > kOwnBufferBytes;
    own_bytes += layer.takes_turns ? 0 : bytes_of(layer);
    shared_bytes = std::max(shared_bytes, layer.takes_turns ? bytes_of(layer) : 0);
  }
  auto* next = memory_.Get<std::byte>(own_bytes + shared_bytes);
  std::byte* const shared = next + own_bytes;
  for (Layer& layer : layers_) {
    if (!layer.tiles) continue;
    layer.tiles->data = layer.takes_turns ? shared : std::exchange(next, next + bytes_of(layer));
  }
  in_use_ = true;
}

void Staging::EndStep() { memory_.FreeIfOver(kKeptBytes); }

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
