#pragma once

// How a GEMV's tiles are shared among blocks and warps, and how they lie in shared memory.

#include "backend/cuda/ops/few_experts.h"

namespace sluice::cuda {

constexpr int kGemvWarps = 16;  // that multiply
constexpr int kGemvThreads = (kGemvWarps + 2) * 32;
constexpr int kGemvExchangeBytes = kGemvWarps * 32 * 16;
constexpr int kGemvMostStages = 16;

// Each stage of the ring has `slabs` slabs of every tile of a pass, and then of the activations.
struct Staging {
  int slabs;
  int tile_bytes;
  int activations_offset;
  int stage_bytes;
  int stages;
  int stages_per_pass;
};

struct GemvArgs {
  int tiles_per_block;  // unless the device counts the filled blocks of tokens
  int tiles_per_pass;
  int full_passes;  // a block's later passes have one tile fewer
  int split_shift;  // a team has this power of two of warps
  bool bulk_copy;   // the copy engine fills the ring; without it, lanes copy 16 bytes at a time
  bool pairs;       // each two blocks share their reads of the activations
  std::array<int, Matrix::kMaxParts> blocks;  // of the grid's x, for each part
  NormSource source;  // with rows: the block normalises its one token into shared memory, and streams no activations
  std::array<Staging, Matrix::kMaxParts> staging;
  ProductArgs product;
  RouteArgs routing;  // with logits: each block finds its own expert
};

struct GemvPlan {
  GemvArgs args;
  LaunchShape shape;
  int groups;  // of 8 tokens, in a block of them
};

bool has_one_format(const Matrix& matrix);
GemvPlan plan_gemv(const Gpu& gpu, const ProductArgs& product, const NormSource& source);

}  // namespace sluice::cuda
