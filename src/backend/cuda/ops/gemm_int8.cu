// The GEMM on int8 tensor cores. A group of columns that shares a weight's scale is one integer product, which
// is then scaled and added in F32.

#include "backend/cuda/device/octet.cuh"
#include "backend/cuda/ops/gemm.cuh"

namespace sluice::cuda {
namespace {

using namespace gemm_parts;

constexpr int kTiles = 2;

// One slab of a block's activations, as lanes read it. A lane's sums are of two neighbouring tokens.
struct alignas(16) Int8Slab {
  uint32_t codes[kGemmBlockRows][4][kSteps];  // [token][lane % 4][step]
  alignas(16) float scales[kGemmBlockRows / 2][kSteps / 2][2];
  alignas(16) float code_sums[kGemmBlockRows / 2][kSteps][2];
};

struct Int8Args {
  ProductArgs product;
  Int8Slab* slabs;  // [block of tokens][slab]
};

// A block takes one slab, and four lanes a token.
__global__ void __launch_bounds__(4 * kGemmBlockRows) quantize_kernel(const __grid_constant__ Int8Args args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const ProductArgs& product = args.product;
  if (TokenBlock(product, blockIdx.x).empty()) return;
  Int8Slab& out = args.slabs[int64_t{blockIdx.x} * product.matrix.slabs + blockIdx.y];
  const int token = threadIdx.x / 4;
  const int lane = lane_index();
  uint32_t codes[kSteps];
#pragma unroll
  for (int group = 0; group < kSteps / 2; ++group) {
    float2 pairs[4];
    float largest = 0;
    float poison = 0;  // so that what is not finite stays so
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = blockIdx.y * kSlabColumns + pair_column(lane, 2 * group + i / 2, i % 2 * 2);
      pairs[i] = unpack<half>(load<uint32_t>(product.in.at(int64_t{blockIdx.x} * kGemmBlockRows + token, column)));
      largest = fmaxf(largest, fmaxf(fabsf(pairs[i].x), fabsf(pairs[i].y)));
      poison += 0 * (pairs[i].x + pairs[i].y);
    }
    largest = across_lanes(largest, Max{}, 1, 4);
    out.scales[token / 2][group][token % 2] = largest / 127 + across_lanes(poison, Plus{}, 1, 4);
    const auto code = [&](float value) { return __float2int_rn(value * (127 / fmaxf(largest, 0x1p-30F))) & 0xff; };
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int step = 2 * group + i;
      const float2 near = pairs[2 * i], far = pairs[2 * i + 1];
      codes[step] = code(near.x) | code(near.y) << 8 | code(far.x) << 16 | code(far.y) << 24;
      const int sum = across_lanes(__dp4a(static_cast<int>(codes[step]), 0x01010101, 0), Plus{}, 1, 4);
      out.code_sums[token / 2][step][token % 2] = static_cast<float>(sum);
    }
  }
  store(out.codes[token][lane % 4], bits_as<uint4>(codes));
}

// One slab of a tile, decoded.
template <class Slab>
class Int8Weights {
 public:
  SLUICE_DEVICE void decode(const Slab& slab) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) codes_[i] = slab.bytes(i / 2, i % 2);
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      const int step = i / 2 * kRunSteps;
      scales_[i / 2][i % 2] = slab.scales.scale(step).exact(i % 2) * Slab::kCodeUnit;
      if constexpr (kHasOffset) offsets_[i / 2][i % 2] = slab.scales.offset(step).exact(i % 2);
    }
  }

  // For eight tokens. Integer sums that start at the bits of kBias are the bits of kBias plus the sum, so the
  // conversion to a float is free.
  SLUICE_DEVICE void multiply(Sums& sums, const uint32_t* codes, const float* scales, const float* code_sums) const {
    constexpr float kBias = 0x1.8p23F;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int step = run * kRunSteps;
      int products[4];
      mma_int8<16 * kRunSteps>(products, codes_ + 2 * step, codes + step, __float_as_int(kBias));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = scales_[run][i / 2];
        float term = fmaf(__int_as_float(products[i]), scale, -kBias * scale);
        if constexpr (kHasOffset) {
          const float* own = code_sums + 2 * step + i % 2;
          term = fmaf(offsets_[run][i / 2], kRunSteps == 1 ? own[0] : own[0] + own[2], term);
        }
        sums[i] = fmaf(term, scales[step / 2 * 2 + i % 2], sums[i]);
      }
    }
  }

 private:
  static constexpr int kRunSteps = Slab::Block::kGroup / 16;  // that share a scale
  static constexpr int kRuns = kSteps / kRunSteps;
  static constexpr bool kHasOffset = Slab::Scales::kHasOffset;

  uint32_t codes_[2 * kSteps];
  float scales_[kRuns][2];
  float offsets_[kRuns][2];
};

template <class Slab>
SLUICE_DEVICE void multiply_tiles(auto& staged, const std::byte* const (&tiles)[kTiles], int slabs, int tokens,
                                  Sums (&sums)[kTiles][kGroups]) {
  constexpr int kGroupsAtOnce = 4;
  const int lane = kept(lane_index());
  Slab packed[kTiles];
  read_slab(packed, tiles, 0, slabs, lane);
#pragma unroll 1
  for (int slab = 0; slab < slabs; ++slab) {
    Int8Weights<Slab> weights[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) weights[tile].decode(packed[tile]);
    read_slab(packed, tiles, slab + 1, slabs, lane);
    const auto& in = *reinterpret_cast<const Int8Slab*>(staged.take(slab));
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      // Most experts have only a few tokens.
      if (group % kGroupsAtOnce == 0 && 8 * group >= tokens) break;
      const auto codes = bits_as<Fragment>(load<uint4>(in.codes[8 * group + lane / 4][lane % 4]));
      const auto scales = bits_as<std::array<float, 4>>(load<float4>(in.scales[4 * group + lane % 4]));
      const Octet code_sums = load_octet(in.code_sums[4 * group + lane % 4][0]);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        weights[tile].multiply(sums[tile][group], codes.pairs, scales.data(), code_sums.values);
    }
  }
}

template <int kStages>
using Ring = StagedSlabs<kStages, sizeof(Int8Slab)>;

template <int kStages>
__global__ void __launch_bounds__(kThreads, 1) int8_kernel(const __grid_constant__ Int8Args int8) {
  extern __shared__ __align__(1024) std::byte memory[];
  let_next_kernel_start();
  const ProductArgs& args = int8.product;
  const Share<kTiles> share(args);
  const TokenBlock tokens(args, share.token_block);
  if (tokens.empty()) return;
  const Part& part = args.matrix.parts[share.part];
  const std::byte* tiles[kTiles];
  share.find_tiles(args.matrix, tokens.expert, tiles);

  stage_codebook<kThreads>(part);
  const int slabs = args.matrix.slabs;
  Ring<kStages> staged(memory, reinterpret_cast<const std::byte*>(int8.slabs + int64_t{share.token_block} * slabs),
                       slabs);
  Sums sums[kTiles][kGroups] = {};
  with_slab_type(part.format, [&]<class Slab>(std::type_identity<Slab>) {
    if constexpr (!std::is_same_v<Slab, HalfSlab>)
      multiply_tiles<Slab>(staged, tiles, slabs, tokens.end - tokens.begin, sums);
  });
  share.write(args, tokens, sums);
}

template <int kStages>
void launch_stages(const Queue& queue, const Int8Args& args) {
  launch(queue, int8_kernel<kStages>,
         {.blocks = dim3(block_count(args.product, kTiles)),
          .threads = kThreads,
          .shared_bytes = Ring<kStages>::kBytes + args.product.matrix.codebook_bytes(),
          .needs_l1 = true},
         args);
}

}  // namespace

int64_t int8_operand_bytes(int64_t rows, int columns) {
  return ceil_div(rows, kGemmBlockRows) * ceil_div(columns, kSlabColumns) * sizeof(Int8Slab);
}

void int8_gemm(const Queue& queue, const ProductArgs& product, std::byte* int8_operand, int stages) {
  const Int8Args args{product, reinterpret_cast<Int8Slab*>(int8_operand)};
  const dim3 slabs(ceil_div(product.tokens, kGemmBlockRows), product.matrix.slabs);
  launch(queue, quantize_kernel, {.blocks = slabs, .threads = 4 * kGemmBlockRows}, args);
  if (stages == 2) return launch_stages<2>(queue, args);
  launch_stages<4>(queue, args);
}

}  // namespace sluice::cuda
