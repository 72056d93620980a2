// A block takes a piece of a tile at a time. It copies the piece's rows to shared memory in whole lines, as the bus
// needs. The next piece is on its way while its warps repack this one, a slab each.

#include <algorithm>

#include "backend/common/expert_policy.h"
#include "backend/cuda/weights/repack.h"
#include "backend/cuda/weights/slab.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kSpanColumns = kSpanSlabs * kSlabColumns;
constexpr int kMostPieceRowBytes = 1700;

// How a part's tiles are cut.
struct Cut {
  int pieces;
  int columns;  // of each but the last
  int row_bytes;
  int pitch;  // of the rows in shared memory, where each has the alignment that it had
  TileGeometry geometry;
};

struct KernelArgs : FetchArgs {
  std::array<Cut, Matrix::kMaxParts> cuts;
};

struct Piece {
  const RepackArgs& part;
  const Cut& cut;
  int index;  // in its tile
  const std::byte* tile_rows;
  std::byte* tile;
};

// The rows of a piece in shared memory.
struct Staged {
  const std::byte* rows;
  int pitch;
  int columns;
};

SLUICE_DEVICE void repack_slab(std::type_identity<HalfSlab>, const RepackArgs& args, const Staged& staged,
                               std::byte* tile, unsigned slab, int lane) {
  const auto weight = [&](int row, int column) {
    if (column >= staged.columns) return 0.0F;
    const std::byte* from = staged.rows + row * staged.pitch;
    if (args.format == Format::F32) return load<float>(from + column * 4) * args.scale;
    if (args.format == Format::BF16) return __bfloat162float(load<bfloat16>(from + column * 2)) * args.scale;
    if (args.format == Format::F8_E4M3) return e4m3_to_float(load<uint8_t>(from + column));
    return __half2float(load<half>(from + column * 2));
  };
#pragma unroll 1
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
SLUICE_DEVICE void repack_slab(std::type_identity<Slab>, const RepackArgs& /*args*/, const Staged& staged,
                               std::byte* tile, unsigned slab, int lane) {
  using Block = typename Slab::Block;
  // After the last block of a row that ends within the slab, there are zeros.
  const auto blocks = [&](unsigned column, int bottom) -> const Block& {
    const auto* row = reinterpret_cast<const Block*>(staged.rows + pair_row(lane, bottom) * staged.pitch);
    return row[(slab * kSlabColumns + column % kSlabColumns) / Block::kWeights];
  };
  const auto weight = [&](unsigned column, int bottom) {
    return StoredWeight<Block>{blocks(column, bottom),
                               static_cast<int>((slab * kSlabColumns + column % kSlabColumns) % Block::kWeights)};
  };
  if constexpr (Block::kWeights < kSlabColumns) {
    if ((slab + 1) * kSlabColumns > staged.columns && lane < kTileRows)
      reinterpret_cast<Block*>(const_cast<std::byte*>(staged.rows) + lane * staged.pitch)[2 * slab + 1] = {};
    __syncwarp();
  }

  using SlabCodes = typename Slab::SlabCodes;
  const SlabPlace place = Slab::place(slab, lane);
  if constexpr (requires { &SlabCodes::set; }) {
    SlabCodes codes{};
#pragma unroll
    for (int pair = 0; pair < 4 * kSteps; ++pair) {
      const auto [block, i] = weight(pair_column(lane, pair / 4, pair % 4), pair % 2);
      codes.set(pair / 4, pair % 4, block.code(i), block.code(i | 1));
    }
    codes.write(tile, place);
  } else {
    SlabCodes::write(tile, place, lane, weight);
  }
  if (lane % 4 == 0) Slab::Scales::write(tile + place.header, tile + place.scales, blocks, slab % kSpanSlabs);
}

class Pieces {
 public:
  SLUICE_DEVICE explicit Pieces(const KernelArgs& args)
      : args_(args), share_(args.share != nullptr ? __ldcg(args.share) : 1) {
    for (int part = 0; part < args.part_count; ++part) of_expert_ += of_part(part);
    count_ = of_expert_ * (args.transfers != nullptr ? __ldcg(&args.transfers->count) : 1);
  }

  SLUICE_DEVICE int count() const { return count_; }

  SLUICE_DEVICE Piece operator[](int index) const {
    Transfer transfer;
    if (args_.transfers != nullptr)
      transfer = bits_as<Transfer>(__ldcg(reinterpret_cast<const int2*>(&args_.transfers->list[index / of_expert_])));
    int part = 0;
    for (index %= of_expert_; index >= of_part(part); ++part) index -= of_part(part);
    const FetchArgs::Part& own = args_.parts[part];
    const Cut& cut = args_.cuts[part];
    const int64_t tile = index / cut.pieces;
    const int64_t tile_bytes = cut.geometry.bytes(ceil_div(own.columns, kSlabColumns));
    const int64_t place = transfer.in_transit() ? ~transfer.place : transfer.place;
    return {own, cut, index % cut.pieces,
            own.rows + (int64_t{transfer.home} * own.tile_count + tile) * kTileRows * own.row_bytes,
            (transfer.in_transit() ? own.transit : own.tiles) + (place * own.tile_count + tile) * tile_bytes};
  }

 private:
  SLUICE_DEVICE int of_part(int part) const {
    return tiles_in_share(args_.parts[part].tile_count, share_) * args_.cuts[part].pieces;
  }

  const KernelArgs& args_;
  float share_;
  int of_expert_ = 0;
  int count_;
};

// A thread's share of a piece on its way to shared memory. It goes through registers, since an asynchronous copy to an
// address of another alignment would cross the bus in halves. Rows that keep their distance are one run of bytes, and
// otherwise each is a run.
class Load {
 public:
  SLUICE_DEVICE void start(const Piece& piece) {
    const int row_bytes = piece.part.row_bytes;
    const int offset = piece.index * piece.cut.row_bytes;
    const bool whole = piece.cut.pitch == row_bytes;
    const int run_bytes = whole ? kTileRows * row_bytes : min(piece.cut.row_bytes, row_bytes - offset);
    const int chunks = ceil_div(run_bytes, 16) + (whole || (row_bytes | offset) % 16 == 0 ? 0 : 1);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int at = turn * kThreads + threadIdx.x;
      const int run = at / chunks;
      const int start = run * row_bytes + offset;
      const int from = start / 16 * 16 + at % chunks * 16;
      const bool present = run < (whole ? 1 : kTileRows) && from < start + run_bytes;
      places_[turn] = present ? run * piece.cut.pitch + offset % 16 + from - start : -1;
      if (present) chunks_[turn] = __ldcg(reinterpret_cast<const uint4*>(piece.tile_rows + from));
    }
  }

  SLUICE_DEVICE void finish(std::byte* buffer) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (places_[turn] >= 0) store(buffer + places_[turn], chunks_[turn]);
    }
  }

 private:
  static constexpr int kTurns = ceil_div(kTileRows * (kMostPieceRowBytes + 32), 16 * kThreads);
  uint4 chunks_[kTurns];
  int places_[kTurns];
};

__global__ void __launch_bounds__(kThreads, 1) repack_kernel(const __grid_constant__ KernelArgs args) {
  extern __shared__ __align__(128) std::byte memory[];
  wait_for_previous_kernel();
  const Pieces pieces(args);
  if (blockIdx.x >= pieces.count()) return;
  if (args.clock != nullptr && blockIdx.x == 0 && threadIdx.x == 0) args.clock->start = nanoseconds();
  Load load;
  load.start(pieces[blockIdx.x]);
  for (int index = blockIdx.x; index < pieces.count(); index += gridDim.x) {
    load.finish(memory);
    if (index + gridDim.x < pieces.count()) load.start(pieces[index + gridDim.x]);
    const Piece piece = pieces[index];
    const int first = piece.index * piece.cut.columns;
    const Staged staged{memory + piece.index * piece.cut.row_bytes % 16, piece.cut.pitch,
                        min(piece.cut.columns, piece.part.columns - first)};
    std::byte* tile = piece.tile + piece.cut.geometry.bytes(first / kSlabColumns);
    __syncthreads();
    with_slab_type(piece.part.format, [&](auto type) {
#pragma unroll 1
      for (int slab = warp_index(); slab * kSlabColumns < staged.columns; slab += kThreads / 32)
        repack_slab(type, piece.part, staged, tile, slab, lane_index());
    });
    __syncthreads();
  }
  if (args.clock != nullptr && threadIdx.x == 0) atomicMax(&args.clock->end, nanoseconds());
}

Cut cut_of(const RepackArgs& part) {
  const auto span_bytes = static_cast<int>(stored_bytes(part.format, kSpanColumns));
  const int spans = ceil_div(part.columns, kSpanColumns);
  const int piece_spans = ceil_div(spans, ceil_div(spans, kMostPieceRowBytes / span_bytes));
  Cut cut{ceil_div(spans, piece_spans), piece_spans * kSpanColumns, piece_spans * span_bytes, 0,
          tile_geometry(part.format)};
  // Rows that are a multiple of 32 bytes apart would meet in the same banks.
  const bool whole = cut.pieces == 1 && part.row_bytes % 32 != 0 && part.columns % kSlabColumns == 0;
  cut.pitch = static_cast<int>(whole ? part.row_bytes : (round_up(cut.row_bytes + 32, 16) | 16) + part.row_bytes % 16);
  return cut;
}

void launch_repack(const Queue& queue, const FetchArgs& fetch, int blocks) {
  KernelArgs args{fetch};
  int buffer_bytes = 0;
  for (int part = 0; part < fetch.part_count; ++part) {
    args.cuts[part] = cut_of(fetch.parts[part]);
    buffer_bytes = std::max(buffer_bytes, round_up(kTileRows * args.cuts[part].pitch + 32, 128));
  }
  launch(queue, repack_kernel, {.blocks = dim3(blocks), .threads = kThreads, .shared_bytes = buffer_bytes}, args);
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
  launch_repack(queue.fenced(), {.parts = {FetchArgs::Part{args}}, .part_count = 1},
                std::min(args.tile_count * cut_of(args).pieces, queue.gpu.multiprocessors));
}

// With more blocks, all would get their rows at the same time, and the bus would rest while they repack.
void fetch(const Queue& queue, const FetchArgs& args) { launch_repack(queue, args, queue.gpu.multiprocessors); }

void measure_rows(const Queue& queue, const RowLengthArgs& args) {
  const dim3 blocks(args.matrix.tile_count(), args.experts);
  launch(queue.fenced(), measure_rows_kernel, {.blocks = blocks, .threads = 32}, args);
}

}  // namespace sluice::cuda
