#include <algorithm>
#include <bit>

#include "backend/cuda/ops/rope.cuh"
#include "base/arithmetic.h"
#include "plan/nibble_rounding.h"

namespace sluice::cuda {
namespace {

constexpr int kThreads = 128;

SLUICE_DEVICE int quantize(float value, float scale) { return scale > 0 ? __float2int_rn(value / scale) : 0; }

// Eight codes as a page holds them, and their group's scale.
struct Nibbles {
  uint32_t codes = 0x88888888;
  float scale = 0;
};

// As plan/nibble_rounding.h. By the whole warp, in which four lanes hold a group and come to the same sums.
SLUICE_DEVICE Nibbles round_to_nibbles(const Octet& x) {
  const auto across_group = [](float value, auto combine) {
    return across_lanes(value, combine, 1, PageRows::kGroup / 8);
  };
  float highest = 0;
  float lowest = 0;  // negated
  float poison = 0;  // so that what is not finite stays so
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    highest = fmaxf(highest, x[i]);
    lowest = fmaxf(lowest, -x[i]);
    poison += 0 * x[i];
  }
  highest = across_group(highest, Max{});
  lowest = across_group(lowest, Max{});
  const float extreme = highest > lowest ? highest : -lowest;
  const float inverse = fabsf(extreme) >= kLeastNibbleExtreme ? 1 / extreme : 0;

  Nibbles best;
  float best_fit = 0;
#pragma unroll
  for (int trial = 0; trial < kNibbleTrials; ++trial) {
    const float factor = -nibble_reach(trial) * inverse;
    uint32_t codes = 0;
    float products = 0;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float code = fminf(fmaxf(floorf(fmaf(x[i], factor, 0.5F)), -8.0F), 7.0F);
      codes |= static_cast<uint32_t>(code + 8) << (i % 4 * 8 + i / 4 * 4);
      products = fmaf(code, x[i], products);
      squares = fmaf(code, code, squares);
    }
    products = across_group(products, Plus{});
    const float scale = products / fmaxf(across_group(squares, Plus{}), 1);
    if (products * scale > best_fit) {
      best_fit = products * scale;
      best = {codes, scale};
    }
  }
  best.scale += across_group(poison, Plus{});
  return best;
}

// By the whole warp, whose heads may be of different kinds: the queries' scale, and the Hadamard transforms.
SLUICE_DEVICE void transform(const RopeArgs& args, int kind, int position, Octet& x) {
  if (kind == kQuery && args.query_period > 0) {
    const float scale = fmaf(args.query_gain, log1pf(static_cast<float>(position / args.query_period)), 1);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] *= scale;
  }
  if (args.key_hadamard > 0) {
    const Octet transformed = x.hadamard(args.key_hadamard);
    if (kind != kValue) x = transformed;
  }
  if (args.value_hadamard > 0) {
    const Octet transformed = x.hadamard(args.value_hadamard);
    if (kind == kValue) x = transformed;
  }
}

// By all of a padding token's blocks.
SLUICE_DEVICE void clear_padding(const RopeArgs& args, const NewToken& token) {
  wait_for_previous_kernel();
  if (args.padded_output.data == nullptr || blockIdx.y != 0) return;
  for (int at = threadIdx.x * 8; at < args.heads.queries * args.heads.size; at += kThreads * 8) {
    store(args.padded_output.at(token.row, at), uint4{});
  }
}

// A block takes one token and some of its heads. A head is a group of `lanes` lanes, each with eight elements.
struct FusedArgs {
  RopeArgs rope;
  int lanes;
};

template <class Source, class Element, bool kTransforms>
__global__ void __launch_bounds__(kThreads) fused_kernel(const __grid_constant__ FusedArgs fused) {
  // Both are indexed [element of the octet][lane], which keeps a warp's accesses in different banks.
  __shared__ float2 turns[8][kMaxKeySize / 8];
  __shared__ float exchange[8][kThreads];
  __shared__ float squares_of_warp[kThreads / 32];
  let_next_kernel_start();
  const RopeArgs& args = fused.rope;
  const Heads& heads = args.heads;
  const NewToken token = NewToken::of_block(args.sequences);
  const int lane = threadIdx.x % fused.lanes;
  const int column = lane * 8;
  const int rotated = 2 * args.rotation.pairs;
  const int turning_lane = lane - args.rotation.first_column / 8;
  // A head of over 32 lanes spans warps.
  const auto sync_head = [&] {
    if (fused.lanes > 32) return __syncthreads();
    __syncwarp();
  };
  const int heads_per_turn = kThreads / fused.lanes;
  const int first_head = blockIdx.y * heads_per_turn;

  if (token.padding) return clear_padding(args, token);

  for (int at = threadIdx.x; at < rotated; at += kThreads) {
    const Pairing pairing = Pairing::of(args.rotation, at);
    const float2 turn = cos_and_sin<Source>(args.rotation, token, pairing.pair);
    turns[at % 8][at / 8] = {turn.x, turn.y * pairing.sign};
  }
  const PageId* table = args.sequences.table(token.sequence);
  const PageRows first_keys = args.cache.keys.page(table, token.sequence, 0, token.position);
  const PageRows first_values = args.cache.values.page(table, token.sequence, 0, token.position);
  __syncthreads();

  const int all_heads = heads.queries + args.stored * heads.kv;
  for (int base = first_head; base < all_heads; base += gridDim.y * heads_per_turn) {
    const int index = base + threadIdx.x / fused.lanes;
    const bool active = index < all_heads && column < heads.size;
    const int kind = index < heads.queries ? kQuery : index < heads.queries + heads.kv ? kKey : kValue;
    const int head = index - (kind == kQuery ? 0 : heads.queries + (kind - kKey) * heads.kv);
    const HeadSource& source = args.sources[kind];
    const bool normalizes = active && source.norm != nullptr && column < source.norm_size;
    const Octet weights = normalizes ? load_octet(static_cast<const Source*>(source.norm) + column) : Octet{};
    if (base == first_head) wait_for_previous_kernel();

    const Source* from =
        static_cast<const Source*>(source.rows) + token.row * source.pitch + head * heads.size + column;
    Octet x = active ? load_octet(from) : Octet{};
    float squares = across_lanes(normalizes ? x.sum_of_squares() : 0, Plus{}, 1, min(fused.lanes, 32));
    if (fused.lanes > 32) {
      if (lane_index() == 0) squares_of_warp[threadIdx.x / 32] = squares;
      __syncthreads();
      squares = 0;
      for (int at = 0; at < fused.lanes; at += 32) squares += squares_of_warp[(threadIdx.x - lane + at) / 32];
    }
    const float factor = rsqrtf(squares / source.norm_size + source.epsilon);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (normalizes) x[i] = x[i] * factor * weights[i];
      exchange[i][threadIdx.x] = x[i];
    }
    sync_head();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (kind != kValue && turning_lane >= 0 && 8 * turning_lane + i < rotated) {
        const unsigned partner = Pairing::of(args.rotation, 8 * turning_lane + i).partner;
        const float2 turn = turns[i][turning_lane];
        x[i] = fmaf(x[i], turn.x, exchange[partner % 8][threadIdx.x - turning_lane + partner / 8] * turn.y);
      }
    }
    if constexpr (kTransforms) transform(args, kind, token.position + token.rope_shift, x);
    const float scale = across_lanes(x.largest_magnitude(), Max{}, 1, PageRows::kGroup / 8) / 127;
    const Nibbles nibbles = kTransforms ? round_to_nibbles(x) : Nibbles{};
    if (!active) continue;

    if (kind == kQuery) {
      store(args.queries.at(token.row, head * heads.size + column), x.packed<Element>());
      continue;
    }
    const HeadCache& cache = kind == kKey ? args.cache.keys : args.cache.values;
    const PageRows page{(kind == kKey ? first_keys : first_values).data + head * cache.head_stride, heads.size};
    if (!cache.quantized) {
      store(page.elements(token.position, column), x.packed<Element>());
      continue;
    }
    if (kTransforms && cache.nibbles) {
      store(page.nibbles(token.position, column), nibbles.codes);
      if (column % PageRows::kGroup == 0) store(page.nibble_scale(token.position, column), __float2half(nibbles.scale));
      continue;
    }
    uint64_t codes = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) codes |= uint64_t{static_cast<uint8_t>(quantize(x[i], scale))} << (8 * i);
    store(page.codes(token.position, column), codes);
    if (column % PageRows::kGroup == 0) store(page.scale(token.position, column), __float2half(scale));
  }
}

// The usual case of a prompt, at the speed of memory and with the bits of fused_kernel. A block takes a token, and a
// thread asks for its octets of several heads at once.
template <class Source, class Element>
__global__ void __launch_bounds__(kThreads) plain_kernel(const __grid_constant__ FusedArgs fused) {
  constexpr int kHeadsAtOnce = 6;
  let_next_kernel_start();
  const RopeArgs& args = fused.rope;
  const Heads& heads = args.heads;
  const NewToken token = NewToken::of_block(args.sequences);
  if (token.padding) return clear_padding(args, token);
  const int column = (threadIdx.x & (fused.lanes - 1)) * 8;
  const int heads_per_turn = kThreads / fused.lanes;
  const int all_heads = heads.queries + args.stored * heads.kv;
  const auto kind_of = [&](int index) {
    return index < heads.queries ? kQuery : index < heads.queries + heads.kv ? kKey : kValue;
  };
  const auto head_of = [&](int index) {
    return index - (index < heads.queries ? 0 : heads.queries + (kind_of(index) - kKey) * heads.kv);
  };
  const PageId* table = args.sequences.table(token.sequence);
  std::byte* keys = args.cache.keys.page(table, token.sequence, 0, token.position).elements(token.position, column);
  std::byte* values = args.cache.values.page(table, token.sequence, 0, token.position).elements(token.position, column);
  wait_for_previous_kernel();

  for (int base = 0; base < all_heads; base += kHeadsAtOnce * heads_per_turn) {
    const int first = base + threadIdx.x / fused.lanes;
    uint4 raw[kHeadsAtOnce][sizeof(Source) / 2];
#pragma unroll
    for (int turn = 0; turn < kHeadsAtOnce; ++turn) {
      const int index = min(first + turn * heads_per_turn, all_heads - 1);
      const HeadSource& source = args.sources[kind_of(index)];
      const auto* from = reinterpret_cast<const uint4*>(
          static_cast<const Source*>(source.rows) + token.row * source.pitch + head_of(index) * heads.size + column);
      for (int part = 0; part < sizeof(Source) / 2; ++part) raw[turn][part] = from[part];
    }
    if (base == 0) HeadTurner::work_out_angles<Source>(args.rotation, token);
    const HeadTurner turner(args.rotation, fused.lanes);

#pragma unroll
    for (int turn = 0; turn < kHeadsAtOnce; ++turn) {
      if (base + turn * heads_per_turn >= all_heads) break;
      const int index = first + turn * heads_per_turn;
      const Kind kind = kind_of(index);
      const HeadSource& source = args.sources[kind];
      Octet x = load_octet(reinterpret_cast<const Source*>(raw[turn]));
      if (__any_sync(kAllLanes, turner.normalizes(source)))
        turner.normalize(x, source, turner.norm_weights<Source>(source));
      turner.turn(x, kind);
      const int head = head_of(index);
      std::byte* to = kind == kQuery ? args.queries.at(token.row, head * heads.size + column)
                      : kind == kKey ? keys + head * args.cache.keys.head_stride
                                     : values + head * args.cache.values.head_stride;
      if (index < all_heads) store(to, x.packed<Element>());
    }
  }
}

// A block takes one head of one token.
template <class Source, class Element, Kind kKind>
__global__ void unfused_kernel(const __grid_constant__ RopeArgs args) {
  const NewToken token = NewToken::of_block(args.sequences);
  const int size = args.heads.size;
  const int head = blockIdx.y;
  const int column = threadIdx.x;
  if (column >= size) return;
  if (token.padding) {
    if (kKind == kQuery && args.padded_output.data != nullptr) {
      store(args.padded_output.at(token.row, head * size + column), uint16_t{0});
    }
    return;
  }

  const HeadSource& source = args.sources[kKind];
  const Source* row = static_cast<const Source*>(source.rows) + token.row * source.pitch + head * size;
  float squares = 0;
  for (int at = 0; source.norm != nullptr && at < source.norm_size; ++at) squares = fmaf(row[at], row[at], squares);
  const auto normalized = [&](int at) -> float {
    if (source.norm == nullptr || at >= source.norm_size) return row[at];
    return float{row[at]} * rsqrtf(squares / source.norm_size + source.epsilon) *
           float{static_cast<const Source*>(source.norm)[at]};
  };
  float x = normalized(column);
  if (const int turning = column - args.rotation.first_column;
      kKind != kValue && turning >= 0 && turning < 2 * args.rotation.pairs) {
    const Pairing pairing = Pairing::of(args.rotation, turning);
    const float2 turn = cos_and_sin<Source>(args.rotation, token, pairing.pair);
    x = fmaf(x, turn.x, normalized(args.rotation.first_column + pairing.partner) * pairing.sign * turn.y);
  }

  if constexpr (kKind == kQuery) {
    store(args.queries.at(token.row, head * size + column), Element(x));
  } else {
    const HeadCache& cache = kKind == kKey ? args.cache.keys : args.cache.values;
    const PageRows page = cache.page(args.sequences.table(token.sequence), token.sequence, head, token.position);
    if (!cache.quantized) return store(page.elements(token.position, column), Element(x));
    const float scale = across_lanes(fabsf(x), Max{}) / 127;
    store(page.codes(token.position, column), static_cast<int8_t>(quantize(x, scale)));
    if (column % PageRows::kGroup == 0) store(page.scale(token.position, column), __float2half(scale));
  }
}

__global__ void copy_past_kernel(const __grid_constant__ CopyPastArgs args) {
  const int sequence = blockIdx.x / args.kv_heads;
  const int head = blockIdx.x % args.kv_heads;
  const auto* from = reinterpret_cast<const uint4*>(args.from.page(nullptr, sequence, head, 0).data);
  auto* to = reinterpret_cast<uint4*>(args.to.page(nullptr, sequence, head, 0).data);
  const int64_t octets = args.to.size / 8;
  const int64_t kept = min(args.sequences[sequence].past, args.past_capacity) * octets;
  for (int64_t at = blockIdx.y * blockDim.x + threadIdx.x; at < args.sequences.capacity * octets;
       at += gridDim.y * blockDim.x) {
    to[at] = at < kept ? from[at] : uint4{};
  }
}

// Calls visit.template operator()<Source, Element>().
void with_types(const RopeArgs& args, auto visit) {
  const bool f16 = args.cache.element == ElementType::F16;
  if (args.float_sources && f16) return visit.template operator()<float, half>();
  if (args.float_sources) return visit.template operator()<float, bfloat16>();
  if (f16) return visit.template operator()<half, half>();
  visit.template operator()<bfloat16, bfloat16>();
}

}  // namespace

void rope_and_store(const Queue& queue, const RopeArgs& args) {
  const int lanes = static_cast<int>(std::bit_ceil(static_cast<unsigned>(args.heads.size / 8)));
  const int tokens = args.sequences.count * args.sequences.tokens;
  // A few tokens spread their heads over many blocks. Many tokens keep them together, to share the angles.
  const int turns = ceil_div(args.heads.queries + args.stored * args.heads.kv, kThreads / lanes);
  const dim3 blocks(tokens, std::clamp(8 * queue.gpu.multiprocessors / tokens, 1, turns));
  with_types(args, [&]<class Source, class Element>() {
    if (tokens >= 2 * queue.gpu.multiprocessors && args.is_plain())
      return launch(queue, plain_kernel<Source, Element>, {.blocks = dim3(tokens), .threads = kThreads},
                    FusedArgs{args, lanes});
    auto* kernel = fused_kernel<Source, Element, false>;
    if constexpr (std::is_same_v<Source, float>) {
      if (args.transforms()) kernel = fused_kernel<Source, Element, true>;
    }
    launch(queue, kernel, {.blocks = blocks, .threads = kThreads}, FusedArgs{args, lanes});
  });
}

void rope_and_store_unfused(const Queue& queue, const RopeArgs& args) {
  const auto shape = [&](int heads) {
    return LaunchShape{.blocks = dim3(args.sequences.count * args.sequences.tokens, heads),
                       .threads = round_up(args.heads.size, 32)};
  };
  with_types(args, [&]<class Source, class Element>() {
    launch(queue.fenced(), unfused_kernel<Source, Element, kQuery>, shape(args.heads.queries), args);
    if (args.stored >= kKey) launch(queue.fenced(), unfused_kernel<Source, Element, kKey>, shape(args.heads.kv), args);
    if (args.stored >= kValue)
      launch(queue.fenced(), unfused_kernel<Source, Element, kValue>, shape(args.heads.kv), args);
  });
}

void copy_past(const Queue& queue, const CopyPastArgs& args) {
  const dim3 blocks(args.sequences.count * args.kv_heads,
                    std::min(ceil_div(args.sequences.capacity, kPageTokens), 1024));
  launch(queue.fenced(), copy_past_kernel, {.blocks = blocks, .threads = 256}, args);
}

}  // namespace sluice::cuda
