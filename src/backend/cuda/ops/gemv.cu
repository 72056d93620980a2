// The GEMV: the product for decoding, which is bound by memory.
// One block a multiprocessor streams its share of the tiles through a ring in shared memory. A warp of its own fills
// the ring with weights, and starts while the previous kernel still runs; another adds the activations once that kernel
// is done. Sixteen warps multiply, in teams of `splits` to a tile (split-K): slab s goes to member s % splits, and the
// members' sums are added in order.
// Whatever follows the wait for the previous kernel delays the whole step, so the multiplying warps do not wait for it:
// they get as far as the ring, which holds them until their data is there.

#include <algorithm>
#include <bit>
#include <span>

#include "backend/cuda/device/ring.cuh"
#include "backend/cuda/ops/epilogue.cuh"
#include "backend/cuda/ops/norm.cuh"
#include "backend/cuda/weights/slab.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kWeightWarp = kWarps;
constexpr int kThreads = (kWarps + 2) * 32;
constexpr int kExchangeBytes = kWarps * 32 * sizeof(float4);

// For a few tokens, registers are left for the attention kernels, so that the next product can start beside them.
constexpr int register_limit(int groups) { return groups <= 2 ? 72 : 96; }

// How a part's tiles lie in the ring: each stage has `slabs` slabs of every tile of a pass, and then of the
// activations.
struct Staging {
  int slabs;
  int tile_bytes;
  int activations_offset;
  int stage_bytes;
  int stages;
  int stages_per_pass;
};

struct GemvArgs {
  ProductArgs product;
  NormSource source;  // with rows: the block normalises its one token into shared memory, and streams no activations
  std::array<Staging, Matrix::kMaxParts> staging;
  std::array<int, Matrix::kMaxParts> blocks;  // of the grid's x, for each part
  int tiles_per_block;                        // unless the device counts the filled blocks of tokens
  int tiles_per_pass;
  int split_shift;
  bool bulk_copy;  // the copy engine fills the ring; without it, lanes copy 16 bytes at a time
};

// The tiles that a block's teams multiply at once, and by which tokens.
struct Pass {
  TokenBlock tokens;
  int token_block;
  int first_tile;
  int tiles;
};

// A block's tiles, which are all of one part. A batch fills more or fewer of its experts' blocks of tokens, so those
// are laid end to end and shared out evenly here, where their number is known.
template <bool kDense>
class Share {
 public:
  SLUICE_DEVICE explicit Share(const GemvArgs& args) : args_(args) {
    for (; index_ >= args.blocks[part_]; ++part_) index_ -= args.blocks[part_];
  }

  SLUICE_DEVICE int part() const { return part_; }

  SLUICE_DEVICE void for_each_pass(auto visit) const {
    const ProductArgs& product = args_.product;
    const int tile_count = product.matrix.parts[part_].tile_count;
    int token_block = blockIdx.y;
    int tile = index_ * args_.tiles_per_block;
    int left = min(args_.tiles_per_block, tile_count - tile);
    if constexpr (kDense)
      return over_tiles(TokenBlock(product, token_block, kDense), token_block, tile, tile + left, visit);
    if (product.blocks.filled != nullptr) {
      if (!product.blocks.settled) wait_for_previous_kernel();
      const unsigned total = __ldcg(product.blocks.filled) * tile_count;
      const unsigned own = ceil_div(total, static_cast<unsigned>(args_.blocks[part_]));
      token_block = index_ * own / tile_count;
      tile = index_ * own % tile_count;
      left = min(static_cast<int>(own), static_cast<int>(total - index_ * own));
    }
#pragma unroll 1
    for (; left > 0; ++token_block, tile = 0) {
      const TokenBlock tokens(product, token_block);
      const int end = min(tile + left, tile_count);
      left -= end - tile;
      if (!tokens.empty()) over_tiles(tokens, token_block, tile, end, visit);
    }
  }

 private:
  SLUICE_DEVICE void over_tiles(const TokenBlock& tokens, int token_block, int tile, int end, auto visit) const {
#pragma unroll 1
    do {
      visit(Pass{tokens, token_block, tile, min(args_.tiles_per_pass, end - tile)});
      tile += args_.tiles_per_pass;
    } while (tile < end);
  }

  const GemvArgs& args_;
  int part_ = 0;
  int index_ = blockIdx.x;  // among the part's blocks
};

// Streams the weights, or else the activations, by one warp.
template <bool kDense>
SLUICE_DEVICE void fill_ring(const GemvArgs& args, const Share<kDense>& share, Ring& ring, bool weights) {
  const Matrix& matrix = args.product.matrix;
  const Part& part = matrix.parts[share.part()];
  const Staging staging = args.staging[share.part()];
  const TileGeometry geometry = weights ? part.geometry : TileGeometry{.slab_bytes = args.product.in.slab_bytes()};
  const int offset = weights ? 0 : staging.activations_offset;
  const int stride = geometry.bytes(matrix.slabs);
  const int lane = lane_index();
  share.for_each_pass([&](const Pass& pass) {
    const int pieces = weights ? pass.tiles : 1;
    const std::byte* from = !weights ? args.product.in.block(pass.token_block)
                            : kDense ? part.tiles + int64_t{stride} * pass.first_tile
                                     : matrix.tile(part, pass.first_tile, pass.tokens.expert);
    if (!weights) wait_for_previous_kernel();
#pragma unroll 1
    for (int left = stride; left > 0;) {
      const int bytes = min(left, geometry.bytes(staging.slabs));
      ring.fill([&](std::byte* stage, Barrier& filled) {
        if (args.bulk_copy) {
          if (lane == 0) filled.arrive_expecting(pieces * bytes);
          __syncwarp();
          if (lane < pieces)
            filled.copy_bulk(stage + offset + lane * staging.tile_bytes, from + lane * stride, bytes, weights);
          return;
        }
#pragma unroll 1
        for (int piece = 0; piece < pieces; ++piece) {
          std::byte* to = stage + offset + piece * staging.tile_bytes;
          const std::byte* source = from + piece * stride;
#pragma unroll 4
          for (int at = lane * 16; at < bytes; at += 512) copy_async(to + at, source + at);
        }
        filled.arrive_after_copies();
      });
      from += bytes;
      left -= bytes;
    }
  });
  if (!weights) wait_for_previous_kernel();  // in a block with nothing to do as well
  // A warp must not exit with copies pending.
  commit_copies();
  wait_for_copies<0>();
}

// Adds this warp's slabs of one tile to its sums. A warp without a tile only keeps step with the ring.
// `normalized` is the shared address of all the activations once they are `ready`, or 0 if each stage has its own.
template <class Slab, int kGroups>
SLUICE_DEVICE void multiply(const GemvArgs& args, const Staging& staging, Ring& ring, uint32_t normalized,
                            Barrier& ready, int team, int member, bool has_tile, Sums (&sums)[kGroups]) {
  constexpr TileGeometry kGeometry = Slab::kGeometry;
  const int lane = lane_index();
  const int slabs = args.product.matrix.slabs;
  const int slab_bytes = args.product.in.slab_bytes();
  // A team has at least a span's slabs, so each of a member's slabs is the same distance from the last.
  const uint32_t weight_stride = kept_uniform(kGeometry.bytes(1 << args.split_shift));
  const uint32_t activation_stride = kept_uniform(slab_bytes << args.split_shift);
  const int turns_per_stage = kept_uniform(staging.slabs >> args.split_shift);
  const auto in_stage = [&](uint32_t offset) { return kept(team * staging.tile_bytes + offset); };
  const SlabPlace own = Slab::place(member, lane);
  const SlabPlace place{in_stage(own.codes), in_stage(own.high_bits), in_stage(own.scales), in_stage(own.header)};
  const uint32_t own_row = member * slab_bytes + swizzled(lane % 8 & (args.product.in.block_rows() - 1), lane / 8);
  const uint32_t staged_row = kept(staging.activations_offset + own_row);

  uint32_t row = normalized + own_row;
  int turns_left = has_tile ? (slabs - member + (1 << args.split_shift) - 1) >> args.split_shift : 0;
  if (normalized != 0) ready.wait(0);
#pragma unroll 1
  for (int stages_left = kept_uniform(staging.stages_per_pass); stages_left > 0; --stages_left) {
    const Ring::Lease stage = ring.acquire();
    if (normalized == 0) row = stage.address + staged_row;
    uint32_t tile = stage.address;
#pragma unroll 1
    for (int turn = min(turns_left, turns_per_stage); turn > 0;
         --turn, tile += weight_stride, row += activation_stride) {
      const Slab weights = Slab::read(shared_pointer(tile), place);
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) {
        const Fragment a[2] = {weights.fragment(step), weights.fragment(step + 1)};
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          // The swizzle puts a row's second half where bit 6 of the address differs.
          const Fragment b = load_matrices(shared_pointer(row ^ step * 32) + group * 8 * kSlabRowBytes);
          mma(sums[group], a[0], b.pairs[0], b.pairs[1]);
          mma(sums[group], a[1], b.pairs[2], b.pairs[3]);
        }
      }
    }
    turns_left -= turns_per_stage;
    stage.release();
  }
}

// Leaves a team's total with its first member.
SLUICE_DEVICE void add_members(float4* exchange, int warp, int splits, bool leads, Sums& sums) {
  sync_first<kWarps * 32>();
  exchange[warp * 32 + lane_index()] = {sums[0], sums[1], sums[2], sums[3]};
  sync_first<kWarps * 32>();
  if (!leads) return;
#pragma unroll
  for (int member = 1; member < 8; ++member) {
    if (member >= splits) continue;
    const float4 share = exchange[(warp + member) * 32 + lane_index()];
    sums[0] += share.x;
    sums[1] += share.y;
    sums[2] += share.z;
    sums[3] += share.w;
  }
}

// Known is the slab type of every part, or AnySlab. With kDense there are no experts, and the tiles follow one another.
template <int kGroups, class Known, bool kDense>
__global__ void __maxnreg__(register_limit(kGroups)) gemv_kernel(const __grid_constant__ GemvArgs args) {
  extern __shared__ __align__(128) std::byte memory[];  // the exchange, the ring, a normalised row, a codebook
  __shared__ Ring::Gates gates[Ring::kMaxStages];
  __shared__ Barrier row_ready;
  __shared__ float row_scale;
  const ProductArgs& product = args.product;
  // A later kernel may count on the experts being settled.
  const bool awaits_experts = !kDense && product.blocks.experts != nullptr && !product.blocks.settled;
  if (!awaits_experts) let_next_kernel_start();
  const Share<kDense> share(args);
  const Part& part = product.matrix.parts[share.part()];
  const Staging& staging = args.staging[share.part()];
  const bool normalizes = kGroups == 1 && args.source.rows != nullptr;
  std::byte* normalized = memory + kExchangeBytes + staging.stages * staging.stage_bytes;
  Ring ring(gates, memory + kExchangeBytes, staging.stages, staging.stage_bytes);
  if (threadIdx.x == kThreads - 1) row_ready.init(kNormThreads);
  ring.init((normalizes ? 1 : 2) * (args.bulk_copy ? 1 : 32), kWarps);

  const int warp = warp_index();
  if (warp >= kWarps) {
    if (warp == kWeightWarp || !normalizes) fill_ring(args, share, ring, warp == kWeightWarp);
    return;
  }
  stage_codebook<kWarps * 32, Known>(part);
  if (normalizes && threadIdx.x < kNormThreads) {
    const RowNormalizer<2> normalizer(args.source);
    const int token = kDense ? 0 : kept_uniform(product.blocks.token_of_block(blockIdx.y));
    wait_for_previous_kernel();
    const float scale =
        normalizer.run(token, product.matrix.slabs * kSlabColumns, [&](int column) { return normalized + 2 * column; });
    if (threadIdx.x == 0) row_scale = scale;
    row_ready.arrive();
  }
  if (awaits_experts) {
    wait_for_previous_kernel();
    let_next_kernel_start();
  }

  const int splits = 1 << args.split_shift;
  const int team = warp >> args.split_shift;
  const int member = warp & (splits - 1);
  share.for_each_pass([&](const Pass& pass) {
    const bool has_tile = team < pass.tiles;
    const bool leads = has_tile && member == 0;
    const bool gated = product.epilogue.out == nullptr;
    const Destination destination{product, share.part(), pass.first_tile + team, pass.tokens};
    Sums sums[kGroups] = {};
    with_slab_of<Known>(part, [&]<class Slab>(std::type_identity<Slab>) {
      multiply<Slab>(args, staging, ring, normalizes ? shared_address(normalized) : 0, row_ready, team, member,
                     has_tile, sums);
    });
#pragma unroll
    for (Sums& group : sums) add_members(reinterpret_cast<float4*>(memory), warp, splits, leads, group);
    if (!leads) return;
    if (normalizes) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[0][i] *= row_scale;
    } else {
      unscale_tokens(destination, sums);
    }
    if (gated) {
      GatedWriter(destination).write(sums);
    } else {
      LinearWriter(destination).write(sums);
    }
  });
}

using Kernel = void (*)(GemvArgs);

template <bool kDense>
Kernel kernel_for_few_tokens(const Matrix& matrix) {
  const std::span parts(matrix.parts.data(), matrix.part_count);
  const Format format = parts.front().format;
  Kernel kernel = gemv_kernel<1, AnySlab, kDense>;
  if (std::ranges::all_of(parts, [&](const Part& part) { return part.format == format; })) {
    with_slab_type(format, [&]<class Slab>(std::type_identity<Slab>) { kernel = gemv_kernel<1, Slab, kDense>; });
  }
  return kernel;
}

// For a few tokens a step waits for each instruction on the way to the first slab, and an instance without the code for
// other formats and for experts saves about a microsecond.
template <int kGroups>
Kernel kernel_for(const ProductArgs& product) {
  if constexpr (kGroups > 1) {
    return gemv_kernel<kGroups, AnySlab, false>;
  } else {
    const Matrix& matrix = product.matrix;
    const bool dense = product.blocks.experts == nullptr && matrix.parts.front().expert_tiles == nullptr;
    return dense ? kernel_for_few_tokens<true>(matrix) : kernel_for_few_tokens<false>(matrix);
  }
}

int block_count(const Matrix& matrix, int tiles_per_block) {
  int blocks = 0;
  for (int index = 0; index < matrix.part_count; ++index)
    blocks += ceil_div(matrix.parts[index].tile_count, tiles_per_block);
  return blocks;
}

// Two slabs a warp spread the cost of a stage's barriers, if the ring is then still deep enough.
Staging plan_staging(const GemvArgs& args, TileGeometry geometry, int ring_bytes) {
  const int activation_bytes = args.source.rows != nullptr ? 0 : args.product.in.slab_bytes();
  const auto with_slabs = [&](int slabs) {
    Staging staging{.slabs = slabs, .tile_bytes = geometry.bytes(slabs)};
    staging.activations_offset = round_up(args.tiles_per_pass * staging.tile_bytes, 128);
    staging.stage_bytes = staging.activations_offset + slabs * activation_bytes;
    staging.stages = std::min(ring_bytes / staging.stage_bytes, Ring::kMaxStages);
    staging.stages_per_pass = ceil_div(args.product.matrix.slabs, slabs);
    return staging;
  };
  const Staging larger = with_slabs(2 << args.split_shift);
  return larger.stages >= 3 ? larger : with_slabs(1 << args.split_shift);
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

  // As many teams as the block has tiles. This fixes the order of the sums, so it must not depend on the tokens.
  const int teams = !has_experts && args.tiles_per_block <= 2 ? 2 : 4;
  args.split_shift = std::countr_zero(static_cast<unsigned>(kWarps / teams));
  args.tiles_per_pass =
      shared_on_device ? teams : ceil_div(args.tiles_per_block, ceil_div(args.tiles_per_block, teams));
  return dim3(blocks, token_blocks);
}

template <int kGroups>
void launch_groups(const Queue& queue, const ProductArgs& product, const NormSource& source) {
  const Matrix& matrix = product.matrix;
  GemvArgs args{.product = product, .source = source, .bulk_copy = queue.gpu.bulk_copy};
  const dim3 grid = share_out(args, queue.gpu.multiprocessors);

  const int fixed_bytes = kExchangeBytes + (source.rows != nullptr ? matrix.slabs * kSlabRowBytes : 0);
  // A block takes over half of a multiprocessor's memory, or two could land on one and double the kernel's time. For a
  // few tokens it takes no more: a deeper ring's requests would delay the activations, which everything waits for.
  const int exclusive_bytes = queue.gpu.shared_bytes / 2 + 1024;
  const int most_bytes = queue.gpu.shared_bytes - 1024;
  const int ring_bytes = (kGroups <= 2 ? std::min(128 * 1024, most_bytes) : most_bytes) - fixed_bytes;
  int used_bytes = 0;
  for (int index = 0; index < matrix.part_count; ++index) {
    const TileGeometry geometry = matrix.parts[index].geometry;
    const Staging staging = plan_staging(args, geometry, ring_bytes - geometry.codebook_bytes);
    args.staging[index] = staging;
    used_bytes = std::max(used_bytes, staging.stages * staging.stage_bytes + geometry.codebook_bytes);
  }
  launch(queue, kernel_for<kGroups>(product),
         {.blocks = grid, .threads = kThreads, .shared_bytes = std::max(fixed_bytes + used_bytes, exclusive_bytes)},
         args);
}

}  // namespace

int gemv_block_rows(const Gpu& gpu, int tokens) {
  const int most = gpu.shared_bytes >= 200 * 1024 ? 64 : 32;
  return std::min(static_cast<int>(std::bit_ceil(static_cast<unsigned>(tokens))), most);
}

void gemv(const Queue& queue, const ProductArgs& args) {
  const int rows = args.in.block_rows();
  if (rows <= 8) return launch_groups<1>(queue, args, {});
  if (rows == 16) return launch_groups<2>(queue, args, {});
  if (rows == 32) return launch_groups<4>(queue, args, {});
  launch_groups<8>(queue, args, {});
}

bool gemv_can_normalize(int tokens, int width) { return tokens == 1 && width <= 16384; }

void gemv(const Queue& queue, const ProductArgs& args, const NormSource& source) {
  launch_groups<1>(queue, args, source);
}

}  // namespace sluice::cuda
