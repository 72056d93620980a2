#pragma once

// Products for generated tokens in the arithmetic of common/int8_arithmetic.h, which the CPU can share. A visit is a
// token's route to one expert, or in a dense product the token itself.

#include "backend/common/int8_arithmetic.h"
#include "backend/cuda/ops/experts.h"
#include "backend/cuda/ops/linear.h"

namespace sluice::cuda {

// One row's activations over a strip, with zeros beyond its end.
struct alignas(16) Strip {
  int8_t rounded[int8::kStripColumns];  // eight for each lane, as mma takes them from a span's column
  float scales[int8::kStripSpans];
  int32_t half_sums[int8::kStripSpans][2];
  float values[int8::kStripColumns];
};

// Visits to one expert, which share the decoding of its weights.
struct VisitGroup {
  static constexpr int kMost = 4;
  int32_t expert;
  int32_t count;
  int32_t visits[kMost];
};

struct VisitGroups {
  int32_t* count = nullptr;
  VisitGroup* list = nullptr;  // has room for a group a visit
};

// Makes strips of floats or of an operand.
struct RoundArgs {
  NormSource source;  // its width is that of both
  Operand operand;    // if the source has no rows
  // If so, each of the source's rows has gates and then their ups, or the ups alone, and there is no norm.
  bool activates = false;
  bool has_gates = false;
  Gating gating;

  int rows = 0;
  Strip* out = nullptr;
  float* copy = nullptr;  // if set, gets the rows too, before they are rounded

  // Meanwhile, if there are any, the routes are grouped.
  Assignments routes;
  int experts = 0;
  VisitGroups groups;
};
void round_rows(const Queue& queue, const RoundArgs& args);

// A row's result is fma(its product, part.scale * scales[expert], bias[expert][row]).
struct Int8Matrix {
  Part part;  // an expert whose entry in expert_tiles is null is left out
  int slabs = 0;
  const float* scales = nullptr;
  const float* bias = nullptr;
};

// Adds up each token's routes, in their order: out = residual + the sum of weight * row
struct Mixing {
  float* out = nullptr;
  int width = 0;
  bool accumulate = false;
  const float* elsewhere = nullptr;  // in the host's memory: a row for each visit to an expert that was left out
};

// ---- For a few tokens, which seldom share an expert, a layer is these two kernels.

constexpr int kMostGatedWidth = 8192;
constexpr int kMostMixedRoutes = 16;

// out = gated(gate, up), a row a visit, where each tile holds eight gate rows above their up rows
struct GateRoutesArgs {
  Int8Matrix matrix;
  Assignments routes;
  const Strip* in = nullptr;  // a row a token; without any, each block makes its own of `source`
  NormSource source;
  Gating gating;
  Strip* out = nullptr;
};
void gate_routes(const Queue& queue, const GateRoutesArgs& args);

// It reads the routes and the experts' places before the previous kernel has ended.
struct MixRoutesArgs {
  Int8Matrix matrix;
  Assignments routes;
  const Strip* in = nullptr;  // a row a visit
  Mixing mixing;
};
void mix_routes(const Queue& queue, const MixRoutesArgs& args);

// ---- For any number, with the same bits.

// sums[visit * stride + row] = the row's result
struct BatchProductArgs {
  Int8Matrix matrix;
  VisitGroups groups;  // without any, the product is dense, and `tokens` are the visits
  int tokens = 0;
  const Strip* in = nullptr;
  int visits_per_row = 1;        // of `in`
  const float* share = nullptr;  // if set, only tiles_in_share are multiplied
  float* sums = nullptr;
  int stride = 0;
  bool interleaved = false;  // if so, the gates go to the first half of a visit's sums, and the ups to the second
};
void int8_batch_product(const Queue& queue, const BatchProductArgs& args);

struct MixVisitsArgs {
  Assignments routes;
  const float* sums = nullptr;
  std::byte* const* expert_tiles = nullptr;  // as in Part
  Mixing mixing;
};
void mix_visits(const Queue& queue, const MixVisitsArgs& args);

}  // namespace sluice::cuda
