#pragma once

// A mixture of experts is the dense products again, on operands whose blocks each belong to one expert.

#include <optional>

#include "backend/cuda/gate_range.h"
#include "backend/cuda/int8_experts.h"
#include "backend/cuda/ops/experts.h"
#include "backend/cuda/product.h"

namespace sluice::cuda {

class ExpertLayer {
 public:
  ExpertLayer(Lowering& lowering, const Experts& op);

  KernelChoice names() const;
  void launch(const Batch& batch) const;

  // Whether the step needs no kernel for the Route before it, if launch_two_kernels is given that.
  bool can_route(const Batch& batch) const;
  // Whether those then have room for a shared expert's down product too.
  bool can_mix(const Batch& batch, const ProductArgs& shared) const;
  void launch_two_kernels(const Batch& batch, const RouteArgs& routing = {}, const ProductArgs& shared = {}) const;

 private:
  void launch_prefill(const Batch& batch) const;
  void launch_decode(const Batch& batch) const;
  bool is_direct(const Batch& batch) const;
  bool takes_two_kernels(const Batch& batch) const;

  // Returns the product of `matrix` with the tokens' rows, each copied to its line in blocks of `block_rows`.
  ProductArgs group(const Batch& batch, const Assignments& assignments, const Matrix& matrix, int block_rows) const;
  // Completes the first product's arguments with its epilogue.
  ProductArgs gate_and_up(ProductArgs product) const;
  // Gates the results of the first product, unless it has, and returns the product of `matrix` with them.
  ProductArgs down(const Batch& batch, ProductArgs first, const Matrix& matrix) const;

  static Operand in_lines(std::byte* data, int width, int block_rows);
  int gate_and_up_width() const { return has_gate_ ? 2 * hidden_width_ : hidden_width_; }
  void reserve(Activations& activations, int64_t lines);

  ProductInput in_;
  DeviceValue routes_;
  DeviceValue out_;
  int experts_;
  int used_;
  int hidden_width_;
  bool has_gate_;
  bool accumulate_;
  Gating gating_;
  ProductKernel kernel_;

  bool fuses_gate_ = false;
  Matrix gated_;
  Matrix down_;
  const float* gated_bias_ = nullptr;
  const float* down_bias_ = nullptr;
  const GateArgs::ExpertScales* matrix_scales_ = nullptr;
  GateRange range_;

  uint32_t* counts_ = nullptr;
  std::optional<Int8Experts> int8_;  // takes the place of launch_decode

  // A row a line.
  std::byte* inputs_ = nullptr;
  float* line_scales_ = nullptr;
  float* gate_scales_ = nullptr;  // two a line
  float* gate_and_up_ = nullptr;
  std::byte* hidden_ = nullptr;
  float* outputs_ = nullptr;

  int32_t* lines_ = nullptr;
  float* block_experts_ = nullptr;
  int32_t* block_tokens_ = nullptr;
  int32_t* filled_blocks_ = nullptr;
};

}  // namespace sluice::cuda
