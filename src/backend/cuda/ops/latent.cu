#include "backend/cuda/ops/attention_merge.cuh"
#include "backend/cuda/ops/head_gemv.cuh"
#include "backend/cuda/ops/latent.h"
#include "backend/cuda/ops/rope.cuh"

namespace sluice::cuda {
namespace {

SLUICE_DEVICE void store_half(std::byte* to, float value) { store(to, __float2half(value)); }

// The columns of one token's head that turn, a pair a lane. Making it needs nothing of the previous kernel.
class TurningPair {
 public:
  SLUICE_DEVICE TurningPair(const Rotation& rotation, const NewToken& token) {
    const int pair = min(lane_index(), rotation.pairs - 1);  // spare lanes repeat the last
    first_ = rotation.adjacent ? 2 * pair : pair;
    second_ = Pairing::of(rotation, first_).partner;
    turn_ = cos_and_sin<float>(rotation, token, pair);
  }

  // Columns are counted from the first that turns.
  SLUICE_DEVICE float2 read(auto value_at) const { return {value_at(first_), value_at(second_)}; }
  SLUICE_DEVICE void write(float2 x, auto place_of) const {
    store_half(place_of(first_), fmaf(x.x, turn_.x, x.y * -turn_.y));
    store_half(place_of(second_), fmaf(x.y, turn_.x, x.x * turn_.y));
  }

 private:
  int first_;
  int second_;
  float2 turn_;
};

// By one warp: normalises and turns a token's latent, and appends it to the cache.
SLUICE_DEVICE void store_latent(const RopeArgs& rope, const NewToken& token) {
  constexpr int kTurns = kMaxValueSize / (8 * 32);
  const HeadSource& source = rope.sources[kKey];
  const float* from = static_cast<const float*>(source.rows) + token.row * source.pitch;
  const PageRows page = rope.cache.keys.page(rope.sequences.table(token.sequence), token.sequence, 0, token.position);
  const TurningPair pair(rope.rotation, token);
  const auto column = [](int turn) { return 8 * (32 * turn + lane_index()); };
  const auto read_row = [&](const float* row, Octet(&octets)[kTurns]) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn)
      octets[turn] = column(turn) < source.norm_size ? load_octet(row + column(turn)) : Octet{};
  };
  Octet weights[kTurns];
  read_row(static_cast<const float*>(source.norm), weights);
  wait_for_previous_kernel();

  Octet x[kTurns];
  read_row(from, x);
  const float2 turning = pair.read([&](int at) { return from[source.norm_size + at]; });
  float squares = 0;
#pragma unroll
  for (const Octet& octet : x) squares += across_lanes(octet.sum_of_squares(), Plus{});
  const float factor = rsqrtf(squares / source.norm_size + source.epsilon);
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
#pragma unroll
    for (int i = 0; i < 8; ++i) x[turn][i] = x[turn][i] * factor * weights[turn][i];
    if (column(turn) < source.norm_size) store(page.elements(token.position, column(turn)), x[turn].packed<half>());
  }
  pair.write(turning, [&](int at) { return page.elements(token.position, source.norm_size + at); });
}

struct TurningArgs {
  HeadGemvArgs product;
  RopeArgs rope;
};

// The grid has one head more than the queries, for the latent.
template <class Slab>
__global__ void __launch_bounds__(kHeadGemvThreads) turning_kernel(const __grid_constant__ TurningArgs args) {
  extern __shared__ __align__(128) std::byte memory[];
  let_next_kernel_start();
  const HeadLines& lines = args.product.lines;
  const RopeArgs& rope = args.rope;
  const int first_token = HeadGemv<Slab>::first_token();
  if (HeadGemv<Slab>::head() == lines.heads) {
    if (blockIdx.x != 0 || first_token + warp_index() >= lines.tokens) return;
    if (const NewToken token = NewToken::of(rope.sequences, first_token + warp_index(), 0); !token.padding)
      store_latent(rope, token);
    return;
  }
  const HeadGemv<Slab> product(args.product, memory);
  const auto query = [&](int token, int column) {
    return rope.queries.at(first_token + token, product.head() * rope.heads.size + column);
  };
  if (const int token = product.passing_token(); token >= 0) {
    const TurningPair pair(rope.rotation, NewToken::of(rope.sequences, first_token + token, 0));
    const int first_passed = product.head() * lines.head_size() + lines.columns;
    wait_for_previous_kernel();
    pair.write(pair.read([&](int at) { return element(lines.in, first_token + token, first_passed + at); }),
               [&](int at) { return query(token, lines.rows + at); });
  }
  wait_for_previous_kernel();
  product.stage_inputs();
  product.multiply([&](int token, int row, float value) { store_half(query(token, row), value); });
}

struct MergingArgs {
  HeadGemvArgs product;
  DecodeArgs attention;
};

// Each of a head's blocks adds its segments up.
template <class Slab>
__global__ void __launch_bounds__(kHeadGemvThreads) merging_kernel(const __grid_constant__ MergingArgs args) {
  extern __shared__ __align__(128) std::byte memory[];
  __shared__ __align__(16) half result[kMaxValueSize];
  let_next_kernel_start();
  const HeadLines& lines = args.product.lines;
  const HeadGemv<Slab> product(args.product, memory);
  const SegmentMerger<true> merger(args.attention, 0, product.head());
  wait_for_previous_kernel();

  if (4 * 32 * warp_index() < lines.columns) {
    const uint2 quad = merger.is_idle() ? uint2{} : merger.merge();
    if (merger.has_columns()) store(result + merger.column(), quad);
  }
  __syncthreads();
  product.stage_rows([&](int column) { return column < lines.columns ? load_octet(result + column) : Octet{}; });
  product.multiply([&](int, int row, float value) { lines.out[product.head() * lines.rows + row] = value; });
}

}  // namespace

bool head_gemv_can_turn(const RopeArgs& rope) {
  const Rotation& rotation = rope.rotation;
  return rotation.first_column > 0 && rotation.pairs > 0 && rotation.pairs <= 32 && !rope.transforms() &&
         !rope.cache.keys.quantized && rope.cache.element == ElementType::F16;
}

void head_gemv_and_rope(const Queue& queue, const Matrix& matrix, const HeadLines& lines, const RopeArgs& rope) {
  const HeadGemvArgs product = HeadGemvArgs::of(matrix, lines);
  LaunchShape shape = product.shape();
  ++shape.blocks.y;
  with_slab_type(product.part.format, [&]<class Slab>(std::type_identity<Slab>) {
    launch(queue, turning_kernel<Slab>, shape, {product, rope});
  });
}

void attention_and_head_gemv(const Queue& queue, const AttentionArgs& attention, const DecodeWorkspace& workspace,
                             const Matrix& matrix, const HeadLines& lines) {
  const MergingArgs args{HeadGemvArgs::of(matrix, lines), decode_args(attention, workspace)};
  attend_to_one_tokens_segments(queue, args.attention);
  with_slab_type(args.product.part.format, [&]<class Slab>(std::type_identity<Slab>) {
    launch(queue, merging_kernel<Slab>, args.product.shape(), args);
  });
}

}  // namespace sluice::cuda
