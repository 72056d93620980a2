#include "backend/cuda/ops/gemv_plan.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <span>

#include "base/arithmetic.h"
#include "base/error.h"

namespace sluice::cuda {
namespace {

constexpr int kStaticBytes = 1024;  // of shared memory, for the barriers

int block_count(const Matrix& matrix, int tiles_per_block) {
  int blocks = 0;
  for (int index = 0; index < matrix.part_count; ++index)
    blocks += ceil_div(matrix.parts[index].tile_count, tiles_per_block);
  return blocks;
}

// Decides which tiles each block takes, and returns the grid.
dim3 share_out(GemvArgs& args, int multiprocessors) {
  const ProductArgs& product = args.product;
  const Matrix& matrix = product.matrix;
  const bool has_experts = product.blocks.experts != nullptr;
  const bool shared_on_device = product.blocks.filled != nullptr;
  const int token_blocks = shared_on_device ? 1 : ceil_div(product.tokens, product.in.block_rows());
  // Each expert has a matrix of its own, so their blocks share the card. Other blocks of tokens take turns on it.
  const int most = std::max(multiprocessors / (has_experts ? token_blocks : 1), matrix.part_count);
  args.tiles_per_block = ceil_div(matrix.tile_count(), most);
  while (block_count(matrix, args.tiles_per_block) > most) ++args.tiles_per_block;
  int blocks = 0;
  for (int index = 0; index < matrix.part_count; ++index) {
    const int tiles = matrix.parts[index].tile_count;
    args.blocks[index] =
        shared_on_device ? std::max(most * tiles / matrix.tile_count(), 1) : ceil_div(tiles, args.tiles_per_block);
    blocks += args.blocks[index];
  }
  return dim3(blocks, token_blocks);
}

// Every block reads all of the activations, which for a wide batch are several times its weights. A part may get a
// block without tiles, to make up a pair.
void pair_up(GemvArgs& args, dim3& grid, int multiprocessors) {
  auto blocks = args.blocks;
  int total = 0;
  for (int& count : blocks) total += count = round_up(count, 2);
  if (total > multiprocessors) return;
  args.pairs = true;
  args.blocks = blocks;
  grid.x = total;
}

// Passes differ by one tile at most: a pass of one or two would leave the card's memory waiting for a few warps.
void plan_passes(GemvArgs& args, int most_tiles) {
  args.tiles_per_pass = most_tiles;
  args.full_passes = std::numeric_limits<int>::max();
  if (args.product.blocks.filled != nullptr) return;
  const int passes = ceil_div(args.tiles_per_block, most_tiles);
  args.tiles_per_pass = ceil_div(args.tiles_per_block, passes);
  args.full_passes = args.tiles_per_block - passes * (args.tiles_per_pass - 1);
}

// Two slabs a warp spread the cost of a stage's barriers, if the ring is then still deep enough.
Staging plan_staging(const GemvArgs& args, TileGeometry geometry, int ring_bytes) {
  const int activation_bytes = args.source.rows != nullptr ? 0 : args.product.in.slab_bytes();
  const auto with_slabs = [&](int slabs) {
    Staging staging{.slabs = slabs, .tile_bytes = geometry.bytes(slabs)};
    staging.activations_offset = round_up(args.tiles_per_pass * staging.tile_bytes, 128);
    staging.stage_bytes = staging.activations_offset + slabs * activation_bytes;
    staging.stages = std::min(ring_bytes / staging.stage_bytes, kGemvMostStages);
    staging.stages_per_pass = ceil_div(args.product.matrix.slabs, slabs);
    return staging;
  };
  const Staging larger = with_slabs(2 << args.split_shift);
  return larger.stages >= 3 ? larger : with_slabs(1 << args.split_shift);
}

// Returns the bytes that the rings take, or 0 if one would have a single stage.
int plan_rings(GemvArgs& args, int ring_bytes) {
  const Matrix& matrix = args.product.matrix;
  int used_bytes = 0;
  for (int index = 0; index < matrix.part_count; ++index) {
    const TileGeometry geometry = matrix.parts[index].geometry;
    const Staging staging = plan_staging(args, geometry, ring_bytes - geometry.codebook_bytes);
    if (staging.stages < 2) return 0;
    args.staging[index] = staging;
    used_bytes = std::max(used_bytes, staging.stages * staging.stage_bytes + geometry.codebook_bytes);
  }
  return used_bytes;
}

int most_block_rows(const Gpu& gpu) { return gpu.shared_bytes >= 200 * 1024 ? 64 : 32; }

// A stage has a slab for each of a team's warps. Two stages must fit, for any number of tokens.
bool fits_teams_of_eight(const Gpu& gpu, const Matrix& matrix) {
  const int room = gpu.shared_bytes - kStaticBytes - kGemvExchangeBytes - matrix.codebook_bytes();
  return std::ranges::all_of(matrix.parts, [&](const Part& part) {
    return 2 * (round_up(part.geometry.bytes(8), 128) + 8 * most_block_rows(gpu) * kSlabRowBytes) <= room;
  });
}

}  // namespace

int gemv_block_rows(const Gpu& gpu, int tokens) {
  return std::min(static_cast<int>(std::bit_ceil(static_cast<unsigned>(tokens))), most_block_rows(gpu));
}

bool gemv_can_normalize(int tokens, int width) { return tokens == 1 && NormSource::can_be_held(width); }

bool has_one_format(const Matrix& matrix) {
  return std::ranges::all_of(std::span(matrix.parts).first(matrix.part_count),
                             [&](const Part& part) { return part.format == matrix.parts[0].format; });
}

GemvPlan plan_gemv(const Gpu& gpu, const ProductArgs& product, const NormSource& source) {
  GemvPlan plan{.args = {.bulk_copy = gpu.bulk_copy, .source = source, .product = product},
                .groups = source.rows != nullptr ? 1 : ceil_div(product.in.block_rows(), 8)};
  GemvArgs& args = plan.args;
  const Matrix& matrix = product.matrix;

  // As many teams as a block has tiles. This fixes the order of the sums, so it must not depend on the tokens.
  dim3 grid = share_out(args, gpu.multiprocessors);
  const bool is_narrow = product.blocks.experts == nullptr && args.tiles_per_block <= 2;
  const int teams = is_narrow && fits_teams_of_eight(gpu, matrix) ? 2 : 4;
  args.split_shift = std::countr_zero(static_cast<unsigned>(kGemvWarps / teams));
  if (gpu.wgmma && plan.groups > 1) pair_up(args, grid, gpu.multiprocessors);

  const int fixed_bytes = kGemvExchangeBytes + (source.rows != nullptr ? matrix.slabs * kSlabRowBytes : 0);
  // A block takes over half of a multiprocessor's memory, or two could land on one and double the kernel's time. For a
  // few tokens it takes no more: a deeper ring's requests would delay the activations, which everything waits for.
  const int exclusive_bytes = gpu.exclusive_shared_bytes();
  const int most_bytes = gpu.shared_bytes - kStaticBytes;
  const int ring_bytes = (plan.groups == 1 ? std::min(128 * 1024, most_bytes) : most_bytes) - fixed_bytes;
  int used_bytes = 0;
  for (int tiles = teams; used_bytes == 0; --tiles) {
    require(tiles > 0, "a product's ring does not fit in {} bytes of shared memory", gpu.shared_bytes);
    plan_passes(args, tiles);
    used_bytes = plan_rings(args, ring_bytes);
  }
  plan.shape = {.blocks = grid,
                .threads = kGemvThreads,
                .shared_bytes = std::max(fixed_bytes + used_bytes, exclusive_bytes),
                .pairs = args.pairs};
  return plan;
}

}  // namespace sluice::cuda
