#pragma once

// Products of a weight matrix with each token's row. Weights are the tensor cores' 16-row operand, decoded to F16 in
// registers; sums are F32.

#include "backend/cuda/device/operand.h"
#include "backend/cuda/device/runtime.h"
#include "backend/cuda/weights/matrix.h"
#include "plan/activation.h"

namespace sluice::cuda {

// Makes a row (its RMS norm + residual) * scale, with the bits that combine() gives, and writes that to `out` too.
// Every block of a GEMV reads the residual, so `out` must be another place.
struct ResidualSum {
  const float* residual = nullptr;  // null: no sum
  float* out = nullptr;
  const float* weight = nullptr;
  float reciprocal_width = 0;
  float epsilon = 0;
  float scale = 1;

  static constexpr int kMostColumns = 4096;
};

// Rows of floats with the RMS norm that makes them an operand. Without a weight there is no norm, and nothing bounds a
// row, so each gets the power of two that suits its own largest element.
struct NormSource {
  const float* rows = nullptr;
  int width = 0;
  const float* weight = nullptr;
  float epsilon = 0;

  // With `gates`, a row is first combined: gated(its gate, the row). The norm then covers each `group` columns before
  // the gate, and the result is scaled as if there were none.
  const float* gates = nullptr;
  Activation gate_activation = Activation::Silu;
  int group = 0;
  int pitch = 0;  // of `rows`, unless it is their width

  ResidualSum sum;  // comes before the norm, and never with `gates`

  // Whether decode_norm and a GEMV's prologue take it, which `gates` and `sum` need. They keep a row in registers.
  static constexpr int kMostHeldColumns = 8192;
  static constexpr int kLargestGroup = 128;
  static constexpr bool can_be_held(int width) { return width % 4 == 0 && width <= kMostHeldColumns; }
};

// What becomes of the sums.
struct Epilogue {
  // These undo the scale of the whole input operand, and those of its rows if they have any.
  float scale = 1;
  const float* token_scales = nullptr;
  const float* token_gates = nullptr;  // only for the GEMV: a token's sums are multiplied by the sigmoid of its own

  // out[token][row] = sum + bias[row], added to what is there if `accumulate`
  float* out = nullptr;
  int width = 0;
  const float* bias = nullptr;
  bool accumulate = false;
  // If these are set, each part's rows go to a place of their own instead.
  struct Place {
    float* out = nullptr;
    int width = 0;
  };
  std::array<Place, Matrix::kMaxParts> places;

  // For a part with no such place, each of whose tiles holds eight gate rows above their up rows:
  // gated = gated(gate, up) * gated_scale, for SiLU or GELU
  Operand gated;
  float gated_scale = 1;
  const float* gated_scales = nullptr;  // if set, each token has its own instead
  Activation gate_activation = Activation::Silu;
};

// For a mixture of experts: each block of the operand has rows for one expert. The arrays are in device memory.
struct ExpertBlocks {
  const float* experts = nullptr;   // null: a dense product
  const int32_t* tokens = nullptr;  // null: every block is full
  const int32_t* filled = nullptr;  // how many blocks have rows, which then come first; null: not known
  bool settled = false;             // written before the previous kernel began, so they need no wait
  // Unless 0, `experts` is a Route's output with this many a token, and each route is a block of one row.
  int routes_per_token = 0;

  constexpr int token_of_block(int block) const { return routes_per_token > 0 ? block / routes_per_token : 0; }
};

struct ProductArgs {
  Matrix matrix;
  Operand in;
  int tokens = 0;
  Epilogue epilogue;
  ExpertBlocks blocks;
};

// The GEMV runs at the speed of memory, for one block of `in` a pass over the weights. A sum's order depends
// on the matrix alone, so a token has the same bits in any batch.
constexpr int kMostExpertBlockShift = 3;  // blocks for experts have up to 8 rows
int gemv_block_rows(const Gpu& gpu, int tokens);
void gemv(const Queue& queue, const ProductArgs& args);

// For one token, or for one route a block, the same bits as decode_norm() and then gemv(), in one kernel. It reads
// neither args.in nor token scales.
bool gemv_can_normalize(int tokens, int width);
void gemv(const Queue& queue, const ProductArgs& args, const NormSource& source);

// The rows of a block of a prompt's operand. Its product is in gemm.h.
constexpr int kGemmBlockRows = 128;

struct NormArgs {
  NormSource source;
  Operand out;
  int tokens = 0;
  float* token_scales = nullptr;  // for a source without a weight
};
void norm(const Queue& queue, const NormArgs& args);
// For the GEMV, and a source that can be held.
void decode_norm(const Queue& queue, const NormArgs& args);

// A row holds `width` gates and then their ups, or the ups alone. gated(gate, up), or else activation(up), gets the
// power of two that suits its largest element.
struct GateArgs {
  const float* rows = nullptr;
  int width = 0;
  Operand out;
  float* token_scales = nullptr;
  int tokens = 0;
  Gating gating;
  bool has_gates = true;

  // For experts whose matrices have scales. That of the down matrix goes into the row's own scale.
  struct ExpertScales {
    float gate, up, down;
  };
  const ExpertScales* expert_scales = nullptr;
  int experts = 0;
  const float* block_experts = nullptr;  // of each block of `out`; anything for an empty one
};
void gate_to_f16(const Queue& queue, const GateArgs& args);

}  // namespace sluice::cuda
