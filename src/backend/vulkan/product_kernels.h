#pragma once

// The shapes of the products' workgroups. None but a GEMV's slices changes a result's bits.

#include <vector>

#include "backend/vulkan/lowering.h"

namespace sluice::vulkan {

// How a GEMV's workgroup finds its matrix and its lines.
enum class Picking {
  ByPlace,   // there is one matrix, or one for each head
  ByRoutes,  // from a Route's output
  ByLogits,  // from a Route's input, so that it need not wait for the Route
  ByBlocks,  // from what group_experts made of the routes
  Mixing,    // it has all of a token's routes, and adds their results up by their weights
};

// What a product does besides multiplying. A token has `fan` lines, each with a matrix of its own.
struct ProductForm {
  Extent extent = Extent::Tokens;
  int fan = 1;
  int experts = 0;                     // unless 0, a token's routes pick its lines' matrices among these
  Picking picking = Picking::ByPlace;  // where the lines are not in blocks
  bool shares_input = false;           // whether the source has a line for each token, and not for each of its lines
  Value source;                        // if it is one of the plan's, other products may share its operand
  int source_pitch = 0;
  int target_pitch = 0;
  const Norm* norm = nullptr;
  DeviceGating gating;
  bool adds = false;
  bool shares_with_cpu = false;  // which in generated steps has the experts in the host's memory

  static ProductForm of(const Lowering& lowering, const Input& in, int target_pitch);
};

struct ProductKernel {
  const Pipeline* pipeline = nullptr;
  int rows = 0;  // of a workgroup
  int lines = 0;
  bool takes_lines_first = false;  // whether they are the grid's x, and the rows its y
};

// The lines of a block that one expert multiplies at once, or 0 if a step has too few for blocks to pay.
int expert_block_lines(const Tuning& tuning, bool prefill, int lines, int experts);
int most_expert_blocks(int block_lines, int lines, int experts);

// Of the operand that a part's GEMM takes, or that its GEMV does when nothing is fused.
Encoding encoding_for(const Tuning& tuning, const Part& part, bool prefill);
bool has_integer_gemv(const Tuning& tuning, const Part& part);

// Each is for more work than the one before.
std::vector<ProductKernel> gemv_kernels(const Lowering& lowering, const Part& part, int columns,
                                        const ProductForm& form);
std::vector<ProductKernel> gemm_kernels(const Lowering& lowering, const Part& part, int columns,
                                        const ProductForm& form);

}  // namespace sluice::vulkan
