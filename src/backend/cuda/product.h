#pragma once

// What the lowerings of dense and expert products share.

#include <span>
#include <string>

#include "backend/cuda/lowering.h"
#include "backend/cuda/ops/linear.h"

namespace sluice::cuda {

// The products of one op, as far as the choice of their kernel depends on them.
struct ProductNeeds {
  ValueInfo::Rows extent = ValueInfo::Rows::Tokens;
  std::span<const Weight> weights;  // for experts, one expert's, with the down matrix last
  bool normed = false;
  int64_t expert_lines = 0;  // the most rows of an operand whose blocks have matrices of their own; 0: it is dense
};

// The kernel that an op's products run in each step. Only choose_product makes one.
class ProductKernel {
 public:
  void launch(const Batch& batch, const ProductArgs& args) const;
  // The rows of a block of experts' lines in a prompt, where an expert has `mean` tokens.
  int expert_block_rows(int mean) const;
  // For `inspect`. `rest` names what the op does besides.
  KernelChoice names(std::string_view rest) const;

 private:
  friend ProductKernel choose_product(Lowering& lowering, const ProductNeeds& needs);
  enum class Kind { Gemv, Wgmma, Mma, Int8, HalfSums };
  ProductKernel() = default;

  void multiply(const Queue& queue, Kind kind, const ProductArgs& args) const;

  // For a prompt's quantized and unquantized parts. Generated tokens always take the GEMV.
  Kind quantized_kind_ = Kind::Gemv;
  Kind unquantized_kind_ = Kind::Gemv;
  int int8_stages_ = 4;
  std::byte* workspace_ = nullptr;
  KernelChoice names_;
};

// The choice depends on the card and the weights, and never on the number of tokens.
ProductKernel choose_product(Lowering& lowering, const ProductNeeds& needs);

// Makes a product's input an F16 operand. Real models pass that range, so each operand is scaled by a power of two,
// chosen at load from a bound that no input can exceed. That needs no pass over the activations, and is the same for
// every batch.
class ProductInput {
 public:
  ProductInput(Lowering& lowering, const Input& input);

  const DeviceValue& operand() const { return operand_; }

  // The same product's input, if a fusion leaves the operand ready, or has it made from other rows.
  ProductInput reading(const DeviceValue& operand) const;
  ProductInput made_from(const NormSource& source) const;

  // Whether the GEMV makes its operand itself in this step, given source().
  bool normalizes_in_product(const Batch& batch) const;
  const NormSource& source() const { return source_; }

  // Fills the operand, unless an earlier op did.
  void prepare(const Batch& batch) const;

  // A dense product's arguments, and the whole of it.
  ProductArgs product(const Batch& batch, const Matrix& matrix, Epilogue epilogue) const;
  void multiply(const Batch& batch, const ProductKernel& kernel, const Matrix& matrix, const Epilogue& epilogue) const;

 private:
  DeviceValue operand_;
  NormSource source_;
  bool is_prepared_here_;
  bool is_ready_ = false;  // an earlier product has left the operand
  bool fuses_;
  const WorkSharing* sharing_;
};

bool same_input(const Input& a, const Input& b);

// Weights w such that the input is w times a row whose root mean square is at most 1. Empty if nothing bounds it.
std::vector<float> bounding_weights(const Plan& plan, const Input& input);

// Whether the gate can be the product's epilogue, which needs interleaved weights and a bound on its result.
bool can_fuse_gate(const Lowering& lowering, const Input& input, const Weight& gate, const Weight& up, Gating gating);

}  // namespace sluice::cuda
