// The GEMM on int8 tensor cores. A group of columns that shares a weight's scale is one integer product, which
// is then scaled and added in F32.

#include "backend/cuda/ops/gemm.cuh"

namespace sluice::cuda {
namespace {

using namespace gemm_parts;

// One slab of 32 tokens, as lanes read it. A lane's sums are of two neighbouring tokens.
struct alignas(16) Int8Piece {
  using Four = std::array<float, 4>;  // for each 32 columns, of both tokens

  uint32_t codes[kPieceRows][4][kSteps];  // [token][lane % 4][step]
  Four scales[kPieceRows / 2];
  Four code_sums[kPieceRows / 2];
  Four later_sums[kPieceRows / 2];  // of the second 16 columns alone

  SLUICE_DEVICE void write(int token, const float2 (&pairs)[kSteps][2]) {
    uint32_t own_codes[kSteps];
#pragma unroll
    for (int group = 0; group < kSteps / 2; ++group) {
      float largest = 0;
      float poison = 0;  // so that what is not finite stays so
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = pairs[2 * group + i / 2][i % 2];
        largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
        poison += 0 * (pair.x + pair.y);
      }
      largest = across_lanes(largest, Max{}, 1, 4);
      const float inverse = 127 / fmaxf(largest, 0x1p-30F);
      const auto code = [&](float value) { return __float2int_rn(value * inverse) & 0xff; };
      int sums[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int step = 2 * group + i;
        const float2 near = pairs[step][0], far = pairs[step][1];
        own_codes[step] = code(near.x) | code(near.y) << 8 | code(far.x) << 16 | code(far.y) << 24;
        sums[i] = across_lanes(__dp4a(static_cast<int>(own_codes[step]), 0x01010101, 0), Plus{}, 1, 4);
      }
      const int at = 2 * group + token % 2;
      scales[token / 2][at] = largest / 127 + across_lanes(poison, Plus{}, 1, 4);
      code_sums[token / 2][at] = static_cast<float>(sums[0] + sums[1]);
      later_sums[token / 2][at] = static_cast<float>(sums[1]);
    }
    store(codes[token][own_pair()], bits_as<uint4>(own_codes));
  }
};

// A lane's share of eight tokens of a piece.
struct Int8Tokens {
  Fragment codes;
  Int8Piece::Four scales, code_sums, later_sums;

  SLUICE_DEVICE Int8Tokens(const Int8Piece& piece, int group) {
    const auto own = [&](const Int8Piece::Four* all) {
      return bits_as<Int8Piece::Four>(load<float4>(all + 4 * group + own_pair()));
    };
    codes = bits_as<Fragment>(load<uint4>(piece.codes[8 * group + lane_index() / 4][own_pair()]));
    scales = own(piece.scales);
    code_sums = own(piece.code_sums);
    later_sums = own(piece.later_sums);
  }
};

// Slab::bytes, without the way through F16 for the two most usual kinds of codes.
template <class Slab>
SLUICE_DEVICE uint32_t codes_of(const Slab& slab, int step, int bottom) {
  if constexpr (std::is_same_v<typename Slab::SlabCodes, Codes<4>>) {
    const uint32_t codes = __byte_perm(slab.codes.low[step], 0, 0x3120) >> 4 * bottom & 0x0f0f0f0f;
    return Slab::Block::kZero == 0 ? codes : codes + (128U - Slab::Block::kZero) * 0x01010101 ^ 0x80808080;
  } else if constexpr (std::is_same_v<typename Slab::SlabCodes, Codes<8>>) {
    static_assert(Slab::Block::kZero == 128);
    return __byte_perm(slab.codes.words[2 * step], slab.codes.words[2 * step + 1], bottom == 0 ? 0x5410 : 0x7632) ^
           0x80808080;
  } else {
    return slab.bytes(step, bottom);
  }
}

// One slab of a tile, decoded.
template <class Slab>
class Int8Weights {
 public:
  SLUICE_DEVICE void decode(const Slab& slab) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) codes_[i] = codes_of(slab, i / 2, i % 2);
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      const int step = i / 2 * kRunSteps;
      scales_[i / 2][i % 2] = slab.scales.scale(step).exact(i % 2) * Slab::kCodeUnit;
      if constexpr (kHasOffset) offsets_[i / 2][i % 2] = slab.scales.offset(step).exact(i % 2);
    }
  }

  // Integer sums that start at the bits of kBias are the bits of kBias plus the sum, so the conversion to a float is
  // free.
  SLUICE_DEVICE void multiply(Sums& sums, const Int8Tokens& tokens) const {
    constexpr float kBias = 0x1.8p23F;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int step = run * kRunSteps;
      int products[4];
      mma_int8<16 * kRunSteps>(products, codes_ + 2 * step, tokens.codes.pairs + step, __float_as_int(kBias));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = step / 2 * 2 + i % 2;
        const float scale = scales_[run][i / 2];
        float term = fmaf(__int_as_float(products[i]), scale, -kBias * scale);
        if constexpr (kHasOffset) {
          float code_sum = tokens.code_sums[at];
          if constexpr (kRunSteps == 1)
            code_sum = step % 2 == 0 ? code_sum - tokens.later_sums[at] : tokens.later_sums[at];
          term = fmaf(offsets_[run][i / 2], code_sum, term);
        }
        sums[i] = fmaf(term, tokens.scales[at], sums[i]);
      }
    }
  }

 private:
  static constexpr int kRunSteps = std::min(Slab::Block::kGroup, 32) / 16;  // that share a scale
  static constexpr int kRuns = kSteps / kRunSteps;
  static constexpr bool kHasOffset = Slab::Scales::kHasOffset;

  uint32_t codes_[2 * kSteps];
  float scales_[kRuns][2];
  float offsets_[kRuns][2];
};

struct Int8 {
  static constexpr int kPieceBytes = sizeof(Int8Piece);
  static constexpr bool kTakesHalves = false, kTakesQuantized = true;
  template <class Slab>
  using Weights = Int8Weights<Slab>;

  template <class Slab, int kTiles, int kGroups>
  SLUICE_DEVICE static void multiply(const Int8Weights<Slab> (&weights)[kTiles], const std::byte* piece,
                                     Sums (&sums)[kTiles][kGroups], int first) {
#pragma unroll
    for (int group = 0; group < kPieceGroups; ++group) {
      const Int8Tokens tokens(*reinterpret_cast<const Int8Piece*>(piece), group);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) weights[tile].multiply(sums[tile][first + group], tokens);
    }
  }
};

}  // namespace

int64_t int8_operand_bytes(int64_t rows, int columns) { return rewritten_bytes<Int8Piece>(rows, columns); }

void int8_gemm(const Queue& queue, const ProductArgs& product, std::byte* workspace, int stages) {
  const PortableArgs args{product, workspace, stages};
  rewrite<Int8Piece>(queue, args);
  launch_portable<Int8>(queue, args);
}

}  // namespace sluice::cuda
