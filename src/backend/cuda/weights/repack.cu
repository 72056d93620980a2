#include "backend/cuda/weights/repack.h"
#include "backend/cuda/weights/slab.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

SLUICE_DEVICE void repack_slab(std::type_identity<HalfSlab>, const RepackArgs& args, const std::byte* rows,
                               std::byte* tile, int slab, int lane) {
  const auto weight = [&](int row, int column) {
    if (column >= args.columns) return 0.0F;
    const std::byte* from = rows + row * args.row_bytes;
    if (args.format == Format::F32) return load<float>(from + column * 4) * args.scale;
    if (args.format == Format::BF16) return __bfloat162float(load<bfloat16>(from + column * 2)) * args.scale;
    if (args.format == Format::F8_E4M3) return e4m3_to_float(load<uint8_t>(from + column));
    return __half2float(load<half>(from + column * 2));
  };
  for (int step = 0; step < kSteps; ++step) {
    Fragment fragment;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int row = pair_row(lane, index);
      const int column = slab * kSlabColumns + pair_column(lane, step, index);
      fragment.pairs[index] = pack<half>(weight(row, column), weight(row, column + 1));
    }
    store(tile + HalfSlab::place(slab, lane).codes + step * HalfSlab::kStepBytes, bits_as<uint4>(fragment));
  }
}

template <class Block>
struct StoredWeight {
  const Block& block;
  int index;
};

template <class Slab>
SLUICE_DEVICE void repack_slab(std::type_identity<Slab>, const RepackArgs& args, const std::byte* rows, std::byte* tile,
                               int slab, int lane) {
  using Block = typename Slab::Block;
  const Block padding{};
  const auto blocks = [&](int column, int bottom) -> const Block& {
    column += slab * kSlabColumns;
    const auto* row = reinterpret_cast<const Block*>(rows + pair_row(lane, bottom) * args.row_bytes);
    return column < args.columns ? row[column / Block::kWeights] : padding;
  };

  const auto weight = [&](int column, int bottom) {
    return StoredWeight<Block>{blocks(column, bottom), (slab * kSlabColumns + column) % Block::kWeights};
  };

  using SlabCodes = typename Slab::SlabCodes;
  const SlabPlace place = Slab::place(slab, lane);
  if constexpr (requires { &SlabCodes::set; }) {
    SlabCodes codes{};
#pragma unroll 1
    for (int pair = 0; pair < 4 * kSteps; ++pair) {
      const auto [block, i] = weight(pair_column(lane, pair / 4, pair % 4), pair % 2);
      codes.set(pair / 4, pair % 4, block.code(i), block.code(i + 1));
    }
    codes.write(tile, place);
  } else {
    SlabCodes::write(tile, place, lane, weight);
  }
  if (lane % 4 == 0) Slab::Scales::write(tile + place.header, tile + place.scales, blocks, slab % kSpanSlabs);
}

// A block a tile, and a warp a slab.
__global__ void repack_kernel(const __grid_constant__ RepackArgs args) {
  const int slabs = ceil_div(args.columns, kSlabColumns);
  with_slab_type(args.format, [&]<class Slab>(std::type_identity<Slab> type) {
    constexpr TileGeometry kGeometry = Slab::kGeometry;
    const std::byte* rows = args.rows + blockIdx.x * kTileRows * args.row_bytes;
    std::byte* tile = args.tiles + int64_t{blockIdx.x} * kGeometry.bytes(slabs);
    for (int slab = warp_index(); slab < slabs; slab += blockDim.x / 32) {
      repack_slab(type, args, rows, tile, slab, lane_index());
    }
  });
}

// A warp a tile.
__global__ void measure_rows_kernel(const __grid_constant__ RowLengthArgs args) {
  const Part& part = args.matrix.parts[0];
  const int tile = blockIdx.x;
  const int expert = blockIdx.y;
  const int lane = lane_index();
  const std::byte* from = args.matrix.tile(part, tile, expert);
  float squares[2] = {};
  with_slab_type(part.format, [&]<class Slab>(std::type_identity<Slab>) {
    for (int slab = 0; slab < args.matrix.slabs; ++slab) {
      const Slab weights = Slab::read(from, Slab::place(slab, lane));
#pragma unroll
      for (int pair = 0; pair < kSteps * 4; ++pair) {
        const float2 weight = weights.exact(pair / 4, pair % 4);
        const float2 factor = load<float2>(args.factors + slab * kSlabColumns + pair_column(lane, pair / 4, pair % 4));
        const float2 term{weight.x * part.scale * factor.x, weight.y * part.scale * factor.y};
        squares[pair % 2] += term.x * term.x + term.y * term.y;
      }
    }
  });
#pragma unroll
  for (int bottom = 0; bottom < 2; ++bottom) {
    const float sum = across_lanes(squares[bottom], Plus{}, 1, 4);
    const int row = tile * kTileRows + pair_row(lane, bottom);
    if (lane % 4 == 0 && row < part.rows) args.lengths[expert * part.rows + row] = sqrtf(sum);
  }
}

}  // namespace

TileGeometry tile_geometry(Format tiled) {
  TileGeometry geometry;
  with_slab_type(tiled, [&]<class Slab>(std::type_identity<Slab>) { geometry = Slab::kGeometry; });
  return geometry;
}

void repack(const Queue& queue, const RepackArgs& args) {
  launch(queue.fenced(), repack_kernel, {.blocks = dim3(args.tile_count), .threads = 256}, args);
}

void measure_rows(const Queue& queue, const RowLengthArgs& args) {
  const dim3 blocks(args.matrix.tile_count(), args.experts);
  launch(queue.fenced(), measure_rows_kernel, {.blocks = blocks, .threads = 32}, args);
}

}  // namespace sluice::cuda
