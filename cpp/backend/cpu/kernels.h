// The vectorized kernels, as one table per instruction set. They work on pointers and sizes, and
// neither allocate nor raise.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cpu/int16_rows.h"
#include "backend/rows.h"
#include "format/rotated.h"
#include "paging/tree_mask.h"

namespace kvffi {

inline constexpr int kBlockTiles = 8;
inline constexpr int64_t kBlockTokens = kBlockTiles * kTileTokens;

// For tiles that lie in vLLM's layout, in blocks of a multiple of 8 tokens. A tile's pointers are
// then to its first 8 tokens, and these to its last 8. Only a block's last tile may be partial.
struct VllmLayout {
  int64_t head_size;
  int64_t block_size;
  const std::byte* high_k[kBlockTiles];
  const std::byte* high_v[kBlockTiles];
};

// The tiles that one step of the online softmax covers, in ascending order.
struct Block {
  TileFormat format;
  int count;
  Tile tiles[kBlockTiles];
  // Records to prefetch meanwhile. Pages lie anywhere, so the hardware cannot guess them.
  const std::byte* next_k[kBlockTiles];
  const std::byte* next_v[kBlockTiles];
  const VllmLayout* vllm = nullptr;
  // Whether both sides are ready for many rows: float32, or else bfloat16 from Kernels::pair_block,
  // with zeros for the values of unused lanes. In a paired block the tiles' keys follow one
  // another, and `v` counts only in even tiles, where it has the next tile's values too.
  bool converted = false;
  // For a paired block of split numbers: the bytes from each entry to its rest. Otherwise 0.
  int64_t rest_offset = 0;
  // For a converted block: the size of a row in the records to prefetch, which are as stored.
  int64_t next_row_bytes = 0;

  KVFFI_INLINE bool paired() const { return converted && format.k == Dtype::kBFloat16; }
  KVFFI_INLINE bool split() const { return rest_offset != 0; }
};

// Paired keys and queries are padded with zeros to this many channels.
KVFFI_INLINE constexpr int64_t PairedDim(int64_t k_dim) { return RoundUp(k_dim, 32); }

// Without the rests, which take as much again.
KVFFI_INLINE constexpr int64_t PairedBlockBytes(int64_t k_dim, int64_t v_dim) {
  return 2 * kBlockTokens * (PairedDim(k_dim) + v_dim);
}

// A query sees the keys at positions from `low` on whose index is below `high`. In a tree, the
// query is the node at index high - 1.
struct Visible {
  int64_t low;
  int64_t high;
  int64_t position = 0;  // the query's own
};

// How a query was rounded to 16-bit integers.
struct QueryUnit {
  float unit;
  int32_t peak;  // the number of the query's largest channel
};

// Query rows that share a KV head, and their running softmax. Scores are in base 2.
struct QueryRows {
  int64_t count;
  int64_t k_dim;           // padded
  int64_t v_dim;           // padded
  const float* q;          // [count, k_dim], scaled
  int16_t* q_int;          // [count, k_dim], for quantized keys: q = q_int * its unit
  QueryUnit* q_unit;       // [count]
  const Visible* visible;  // [count], with `high` ascending
  const TreeMask* tree;    // or null
  float* max;              // [count], starting at kNoScore; may stay a little under the true one
  float* sum;              // [count, 16], to be added up
  float* out;              // [count, v_dim], not yet divided by the sum
  // As in LayerConfig, but for base 2.
  float softcap = 0;
  const float* slopes = nullptr;  // [count]
  // For paired blocks: [count, PairedDim(k_dim)] in bfloat16, and the factor that makes them `q`.
  uint16_t* q_halves = nullptr;
  uint16_t* q_rests = nullptr;  // likewise, or null if no block is split
  float scale = 1;
};

// Repeats `count` times: reads 8 rows of 8 entries from each of `low` and `high`, and writes them
// transposed, side by side, as 8 rows of 16. Strides and steps are in entries.
struct Transposition {
  const uint16_t* low;
  const uint16_t* high;
  int64_t source_stride;
  int64_t source_step;
  uint16_t* target;
  int64_t target_stride;
  int64_t target_step;
  int64_t count;
};

// Dot products of queries with the anchors of `count` pages, a multiple of 16.
struct AnchorScores {
  Dtype type;
  int64_t num_heads;
  int64_t gqa_ratio;
  int64_t width;                    // a multiple of 16
  const float* q;                   // [num_heads * gqa_ratio, width]
  const std::byte* const* anchors;  // [num_heads, width] for each page, and for 16 more to prefetch
  int64_t count;
  float* scores;  // [num_heads * gqa_ratio, stride]
  int64_t stride;
};

inline constexpr int64_t kDeltaColumns = 64;

// The gated delta rule over one sequence's tokens, for up to kDeltaColumns columns of one head's
// [k_dim, v_dim] state. Columns do not depend on one another.
struct DeltaColumns {
  int64_t num_tokens;
  int64_t k_dim;
  int64_t width;  // how many columns
  TokenRows q;    // k_dim entries each
  TokenRows k;
  TokenRows v;  // `width` entries each
  TokenRows out;
  TokenRows decay;  // one entry each
  TokenRows beta;
  float scale;
  bool normalize;
  // k_dim rows of `width` entries each. Without data, the state before the tokens is zeros.
  TokenRows before;
  TokenRows after;
  float* scratch;  // DeltaScratchSize(k_dim) entries
};

KVFFI_INLINE constexpr int64_t DeltaScratchSize(int64_t k_dim) {
  return (kDeltaColumns + 3) * RoundUp(k_dim, 16);
}

inline constexpr int64_t kLinearColumns = 48;

// out = x @ weights.T, for up to kLinearColumns rows of the weights.
struct LinearJob {
  Dtype type;  // of the weights
  int64_t rows;
  int64_t depth;  // a multiple of 16
  int64_t width;
  const float* x;            // [rows, depth]
  const std::byte* weights;  // [width, depth]
  float* out;                // [rows, kLinearColumns]
};

// The float tiles that make one rotated record.
struct RecordTiles {
  Dtype type;
  Side side;
  int64_t dim;
  const std::byte* tiles[rotated::kTiles];
};

struct Kernels {
  const char* name;

  // Fills q_int and q_unit.
  void (*round_queries)(const QueryRows& rows);
  // Adds a block to the running softmax.
  void (*attend)(const QueryRows& rows, const Block& block);
  // Writes 2^(score - rows.max) to weights[row][kBlockTokens], and 0 for keys that a row cannot
  // see. The block is not paired.
  void (*weigh)(const QueryRows& rows, const Block& block, float* weights);

  void (*score_anchors)(const AnchorScores& job);
  void (*delta_rule)(const DeltaColumns& job);
  void (*linear)(const LinearJob& job);

  // Rows of any length.
  void (*widen)(Dtype type, const std::byte* source, int64_t count, float* target);
  void (*narrow)(const float* source, int64_t count, Dtype type, std::byte* target);
  void (*rotate)(RopeShape shape, const float* cos, const float* sin, float* x);

  // Rows of a multiple of 16 entries.
  void (*scale)(float* x, float factor, int64_t count);
  // x = 2^((x - its maximum) * sharpness); returns the sum.
  float (*exponentiate)(float* x, float sharpness, int64_t count);
  // target = target * keep + source * weight
  void (*blend)(float* target, float keep, const float* source, float weight, int64_t count);

  // A float or an affine record as a float32 record.
  void (*expand)(Dtype type, Side side, int64_t dim, const std::byte* record, float* target);
  // Rotates a float32 key record. `table` is [2 * shape.dim, 16], cosines then sines, for 16
  // positions, and the next 16 follow it; lane 0 takes column `shift`.
  void (*rotate_keys)(RopeShape shape, const float* table, int shift, float* keys);
  void (*transpose)(const Transposition& job);

  // Rotated records have kernels of their own. A block's `tiles` are whole records here, and
  // `weights` is [row, 64].
  void (*attend_rotated)(const QueryRows& rows, const Block& block);
  void (*weigh_rotated)(const QueryRows& rows, Dtype type, const Tile& record, float* weights);
  void (*quantize_rotated)(const RecordTiles& source, Dtype type, std::byte* record);
  void (*expand_rotated)(Dtype type, Side side, int64_t dim, const std::byte* record, int64_t tile,
                         float* target);

  // These are null without dot products of bfloat16; see kernels/pairs.h. The first converts a
  // block whose sides have the same float type, and the second fills q_halves and q_rests.
  void (*pair_block)(Block& block, int64_t k_dim, int64_t v_dim, std::byte* target) = nullptr;
  void (*pair_queries)(const QueryRows& rows) = nullptr;
  bool splits = false;  // whether pair_block also takes float16 and float32, by splitting them

  // These are null unless 16-bit integers are the fastest way; see kernels/int16_attend.h. The
  // first is as `attend`, for a block whose sides have the same float type, but returns false,
  // having added nothing, if that would be too coarse. The second says whether the outputs are
  // precise enough in the end.
  bool (*attend_in_int16)(const QueryRows& rows, Int16Rows& state, const Block& block) = nullptr;
  bool (*int16_holds)(const QueryRows& rows, const Int16Rows& state) = nullptr;
};

}  // namespace kvffi
