#include "backend/cpu/tile_stream.h"

#include <algorithm>

#include "backend/cpu/dispatch.h"
#include "support/memory.h"

namespace kvffi {
namespace {

// From this many query rows on, converting a block once beats converting it for each pass.
constexpr int64_t kRowsWorthWidening = 48;
// From this many on, the products of wide_products.h pay: for float32, which needs no conversion,
// and for bfloat16, whose rows are only paired.
constexpr int64_t kManyRows = 16;

}  // namespace

void TileStream::Emit() {
  const TileFormat format = waiting_[0].format;
  const auto joins = [&](TileFormat other) { return other.k == format.k && other.v == format.v; };
  int size = 1;
  while (size < std::min(count_, kBlockTiles) && joins(waiting_[size].format)) ++size;
  const int64_t stride = waiting_[0].head_stride;
  for (int64_t head = 0; head < range_.num_heads; ++head) {
    Block block;
    block.format = format;
    block.count = size;
    const bool last = head + 1 == range_.num_heads;
    for (int i = 0; i < size; ++i) {
      Tile& tile = block.tiles[i] = waiting_[i].tile;
      tile.k += head * stride;
      tile.v += head * stride;
      const Tile& later = size + i < count_ ? waiting_[size + i].tile : tile;
      block.next_k[i] = last ? later.k : tile.k + stride;
      block.next_v[i] = last ? later.v : tile.v + stride;
    }
    block.next_row_bytes = format.quantized() ? kTileTokens : kTileTokens * ElementBytes(format.k);
    Stage(block);
    sink_.Take(block, range_.head + head);
  }
  std::copy(waiting_.begin() + size, waiting_.begin() + count_, waiting_.begin());
  count_ -= size;
}

void TileStream::Pair(Block& block) const {
  thread_local Scratch scratch;
  const auto pair_rows = ActiveKernels().pair_rows;
  auto* target = scratch.Get<std::byte>(2 * kBlockTokens * (options_.k_dim + options_.v_dim));
  const auto pair = [&](const Tile& tile, const std::byte*& record, Side side, int64_t dim) {
    pair_rows(record, side, dim, tile.begin, tile.end, target);
    record = std::exchange(target, target + 2 * kTileTokens * dim);
  };
  for (Tile& tile : std::span(block.tiles, block.count))
    pair(tile, tile.k, Side::kKey, options_.k_dim);
  for (Tile& tile : std::span(block.tiles, block.count))
    pair(tile, tile.v, Side::kValue, options_.v_dim);
  block.converted = true;
}

void TileStream::Stage(Block& block) const {
  const auto worth_widening = [&](Dtype type) {
    return range_.num_rows >= kRowsWorthWidening && type < Dtype::kFloat32;
  };
  const bool rotate = options_.rope.table != nullptr;
  const bool is_bfloat = block.format == TileFormat{Dtype::kBFloat16, Dtype::kBFloat16};
  if (range_.may_pair && is_bfloat && !rotate && !options_.values_in_keys &&
      range_.num_rows >= kManyRows)
    return Pair(block);
  const bool keys = rotate || options_.values_in_keys || worth_widening(block.format.k);
  const bool values = options_.values_in_keys || worth_widening(block.format.v);
  if (!keys && !values) {
    const auto is_whole = [](const Tile& tile) { return tile.end - tile.begin == kTileTokens; };
    block.converted = range_.num_rows >= kManyRows &&
                      block.format == TileFormat{Dtype::kFloat32, Dtype::kFloat32} &&
                      std::all_of(block.tiles, block.tiles + block.count, is_whole);
    return;
  }

  thread_local Scratch scratch;
  const Kernels& kernels = ActiveKernels();
  auto* k = scratch.Get<float>(kBlockTokens * (options_.k_dim + options_.v_dim));
  for (int i = 0; i < block.count; ++i, k += kTileTokens * (options_.k_dim + options_.v_dim)) {
    Tile& tile = block.tiles[i];
    float* v = k + kTileTokens * options_.k_dim;
    if (keys) {
      kernels.expand(block.format.k, Side::kKey, options_.k_dim, tile.k, k);
      tile.k = reinterpret_cast<const std::byte*>(k);
    }
    if (options_.values_in_keys) {
      KeysAsValues(k, options_.v_dim, v);
    } else if (values) {
      kernels.expand(block.format.v, Side::kValue, options_.v_dim, tile.v, v);
    }
    if (values) tile.v = reinterpret_cast<const std::byte*>(v);
    for (int64_t row = 0; values && tile.end - tile.begin < 16 && row < options_.v_dim; ++row) {
      if (row % 16 < tile.begin || row % 16 >= tile.end) std::fill_n(v + row * 16, 16, 0.0F);
    }
    if (rotate) Rotate(tile, k);
  }
  block.converted = keys && values;
  if (keys) block.format.k = Dtype::kFloat32;
  if (values) block.format.v = Dtype::kFloat32;
}

void TileStream::Rotate(const Tile& tile, float* keys) const {
  const KeyRope& rope = options_.rope;
  const TreeMask* tree = range_.span.tree;
  if (tree == nullptr || tile.index + tile.end <= tree->start) {
    const auto shift = static_cast<int>((tile.index + 16) % 16);
    const float* table = rope.table + KeyRope::Offset(rope.shape, tile.index) - shift;
    return ActiveKernels().rotate_keys(rope.shape, table, shift, keys);
  }
  // A node's position is its depth, so each lane needs a column of its own.
  thread_local Scratch scratch;
  auto* columns = scratch.Get<float>(2 * rope.shape.dim * 16);
  for (int lane = tile.begin; lane < tile.end; ++lane) {
    const int64_t node = tile.index + lane - tree->start;
    const int64_t position = tree->start + (node < 0 ? node : tree->depth[node]);
    const float* column = rope.table + KeyRope::Offset(rope.shape, position);
    for (int64_t row = 0; row < 2 * rope.shape.dim; ++row)
      columns[row * 16 + lane] = column[row * 16];
  }
  ActiveKernels().rotate_keys(rope.shape, columns, 0, keys);
}

}  // namespace kvffi
