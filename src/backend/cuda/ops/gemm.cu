// The GEMM on mma in F16, with sums in F32 or, within a slab, in F16.

#include "backend/cuda/ops/gemm.cuh"

namespace sluice::cuda {
namespace {

using namespace gemm_parts;

template <class Slab>
struct Fragments {
  Fragment steps[kSteps];

  SLUICE_DEVICE void decode(const Slab& slab) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) steps[step] = slab.fragment(step);
  }
};

// One step of two groups of tokens.
SLUICE_DEVICE Fragment load_tokens(const std::byte* rows, int group, int step) {
  const int lane = lane_index();
  return load_matrices(rows + swizzled(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2) + group * 8 * kSlabRowBytes);
}

struct FloatSums {
  static constexpr int kPieceBytes = kPieceRows * kSlabRowBytes;
  static constexpr bool kTakesHalves = true, kTakesQuantized = true;
  template <class Slab>
  using Weights = Fragments<Slab>;

  template <class Slab, int kTiles, int kGroups>
  SLUICE_DEVICE static void multiply(const Fragments<Slab> (&weights)[kTiles], const std::byte* piece,
                                     Sums (&sums)[kTiles][kGroups], int first) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int group = 0; group < kPieceGroups; group += 2) {
        const Fragment b = load_tokens(piece, group, step);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          mma(sums[tile][first + group], weights[tile].steps[step], b.pairs[0], b.pairs[1]);
          mma(sums[tile][first + group + 1], weights[tile].steps[step], b.pairs[2], b.pairs[3]);
        }
      }
    }
  }
};

// Each token's slab is scaled by a power of two until its magnitudes add up to less than 1. Then no sum of its products
// with F16 weights can overflow.
struct alignas(128) ScaledPiece {
  std::byte rows[kPieceRows * kSlabRowBytes];
  float scales[kPieceRows];  // what undoes that

  SLUICE_DEVICE void write(int token, const float2 (&pairs)[kSteps][2]) {
    float total = 0;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) total += fabsf(pairs[i / 2][i % 2].x) + fabsf(pairs[i / 2][i % 2].y);
    // The margin is for the rounding of the sums.
    const int shift = shift_for_f16(1.01F * across_lanes(total, Plus{}, 1, 4)) - 15;
    scales[token] = power_of_two(-shift);
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const float2 pair = pairs[i / 2][i % 2];
      store(rows + swizzled(token, i) + 4 * own_pair(),
            pack<half>(pair.x * power_of_two(shift), pair.y * power_of_two(shift)));
    }
  }
};

// sums += a * b as mma() does, with a pair of sums for row g and one for row g + 8.
SLUICE_DEVICE void mma_half_sums(uint32_t (&sums)[2], const Fragment& a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
      : "+r"(sums[0]), "+r"(sums[1])
      : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b0), "r"(b1));
}

struct HalfSums {
  static constexpr int kPieceBytes = sizeof(ScaledPiece);
  static constexpr bool kTakesHalves = true, kTakesQuantized = false;
  template <class Slab>
  using Weights = Fragments<Slab>;

  template <int kTiles, int kGroups>
  SLUICE_DEVICE static void multiply(const Fragments<HalfSlab> (&weights)[kTiles], const std::byte* bytes,
                                     Sums (&sums)[kTiles][kGroups], int first) {
    const auto& piece = *reinterpret_cast<const ScaledPiece*>(bytes);
    uint32_t partial[kTiles][kPieceGroups][2] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int group = 0; group < kPieceGroups; group += 2) {
        const Fragment b = load_tokens(piece.rows, group, step);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          mma_half_sums(partial[tile][group], weights[tile].steps[step], b.pairs[0], b.pairs[1]);
          mma_half_sums(partial[tile][group + 1], weights[tile].steps[step], b.pairs[2], b.pairs[3]);
        }
      }
    }
#pragma unroll
    for (int group = 0; group < kPieceGroups; ++group) {
      const auto scales = load<float2>(piece.scales + 8 * group + 2 * own_pair());
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const float2 terms = unpack<half>(partial[i / 2][group][i % 2]);
        float* row = sums[i / 2][first + group] + i % 2 * 2;
        row[0] = fmaf(terms.x, scales.x, row[0]);
        row[1] = fmaf(terms.y, scales.y, row[1]);
      }
    }
  }
};

constexpr int kStages = 4;

}  // namespace

void gemm(const Queue& queue, const ProductArgs& args) {
  launch_portable<FloatSums>(queue, {args, args.in.data, kStages});
}

int64_t half_sums_operand_bytes(int64_t rows, int columns) { return rewritten_bytes<ScaledPiece>(rows, columns); }

void half_sums_gemm(const Queue& queue, const ProductArgs& product, std::byte* workspace) {
  const PortableArgs args{product, workspace, kStages};
  rewrite<ScaledPiece>(queue, args);
  launch_portable<HalfSums>(queue, args);
}

}  // namespace sluice::cuda
