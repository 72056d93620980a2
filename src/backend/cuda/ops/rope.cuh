#pragma once

// The arithmetic of RoPE, which has the same bits in every kernel that turns heads.

#include "backend/cuda/device/octet.cuh"
#include "backend/cuda/ops/rope_and_store.h"

namespace sluice::cuda {

enum Kind { kQuery, kKey, kValue };

struct NewToken {
  int sequence;
  int position;
  int64_t row;
  bool padding;
  int rope_shift;

  SLUICE_DEVICE static NewToken of(const Sequences& sequences, int sequence, int token) {
    const NewTokens span = sequences[sequence];
    return {sequence, span.past + token, span.first_row + token, token >= span.count,
            sequences.rope_shifts != nullptr ? sequences.rope_shifts[sequence] : 0};
  }
  SLUICE_DEVICE static NewToken of_block(const Sequences& sequences) {
    return of(sequences, blockIdx.x / sequences.tokens, blockIdx.x % sequences.tokens);
  }
};

template <class Source>
SLUICE_DEVICE float2 cos_and_sin(const Rotation& rotation, const NewToken& token, int pair) {
  int64_t position = rotation.positions != nullptr ? rotation.positions[token.row] : token.position + token.rope_shift;
  if (rotation.turns != nullptr) {
    const int axis = rotation.axes != nullptr ? static_cast<int>(rotation.axes[pair]) : 0;
    position = rotation.turns[axis * rotation.rows + token.row];
  }
  if (rotation.frequencies == nullptr) {
    const int64_t index = position * rotation.pairs + pair;
    return {static_cast<const Source*>(rotation.cos)[index], static_cast<const Source*>(rotation.sin)[index]};
  }
  float2 turn;
  sincosf(static_cast<float>(position) * rotation.frequencies[pair], &turn.y, &turn.x);
  return {turn.x * rotation.magnitude, turn.y * rotation.magnitude};
}

// A rotated element is own * cos + partner * sign * sin.
struct Pairing {
  int pair;
  int partner;
  float sign;

  SLUICE_DEVICE static Pairing of(const Rotation& rotation, int column) {
    if (rotation.adjacent) return {column / 2, column ^ 1, column % 2 == 0 ? -1.0F : 1.0F};
    if (column < rotation.pairs) return {column, column + rotation.pairs, -1};
    return {column - rotation.pairs, column - rotation.pairs, 1};
  }
};

// Normalises and turns one token's heads, where RopeArgs::is_plain. Neighbouring lanes hold a head, an octet each.
class HeadTurner {
 public:
  // By the whole block, before any thread makes one.
  template <class Source>
  SLUICE_DEVICE static void work_out_angles(const Rotation& rotation, const NewToken& token) {
    for (int at = threadIdx.x; at < 2 * rotation.pairs; at += blockDim.x) {
      const Pairing pairing = Pairing::of(rotation, at);
      const float2 turn = cos_and_sin<Source>(rotation, token, pairing.pair);
      angles().turns[at % 8][at / 8] = {turn.x, turn.y * pairing.sign};
    }
    __syncthreads();
  }

  SLUICE_DEVICE HeadTurner(const Rotation& rotation, int lanes)
      : rotation_(rotation),
        lanes_(lanes),
        column_((threadIdx.x & (lanes - 1)) * 8),
        partner_lane_(lane_index() - column_ / 8 + Pairing::of(rotation, column_).partner / 8) {
#pragma unroll
    for (int i = 0; i < 8; ++i) turns_[i] = column_ < 2 * rotation.pairs ? angles().turns[i][column_ / 8] : float2{};
  }

  SLUICE_DEVICE bool normalizes(const HeadSource& source) const {
    return source.norm != nullptr && column_ < source.norm_size;
  }
  template <class Source>
  SLUICE_DEVICE Octet norm_weights(const HeadSource& source) const {
    return normalizes(source) ? load_octet(static_cast<const Source*>(source.norm) + column_) : Octet{};
  }

  // These two are by the whole warp.
  SLUICE_DEVICE void normalize(Octet& x, const HeadSource& source, const Octet& weights) const {
    const float squares = across_lanes(normalizes(source) ? x.sum_of_squares() : 0, Plus{}, 1, lanes_);
    const float factor = rsqrtf(squares / source.norm_size + source.epsilon);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = normalizes(source) ? x[i] * factor * weights[i] : x[i];
  }
  SLUICE_DEVICE void turn(Octet& x, Kind kind) const {
    Octet partners;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      partners[i] = __shfl_sync(kAllLanes, rotation_.adjacent ? x[i ^ 1] : x[i], partner_lane_);
    if (kind == kValue || column_ >= 2 * rotation_.pairs) return;
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = fmaf(x[i], turns_[i].x, partners[i] * turns_[i].y);
  }

 private:
  struct Angles {
    float2 turns[8][32];  // [element of the octet][lane], which keeps a warp's accesses in different banks
  };
  SLUICE_DEVICE static Angles& angles() {
    __shared__ Angles memory;
    return memory;
  }

  const Rotation& rotation_;
  int lanes_;
  int column_;
  int partner_lane_;
  float2 turns_[8];
};

}  // namespace sluice::cuda
