#pragma once

#include <optional>

#include "backend/vulkan/lowering.h"

namespace sluice::vulkan {

// What a product does besides multiplying. A token has `fan` lines, each with a matrix of its own.
struct ProductForm {
  Extent extent = Extent::Tokens;
  int fan = 1;
  int experts = 0;            // unless 0, a token's routes pick its lines' matrices among these
  bool shares_input = false;  // whether the source has a line for each token, and not for each of its lines
  int source_pitch = 0;
  int target_pitch = 0;
  const Norm* norm = nullptr;
  DeviceGating gating;
  bool adds = false;

  static ProductForm of(const Lowering& lowering, const Input& in, int target_pitch);
};

// The lines of a block, for a prompt's experts.
int expert_block_lines(const Tuning& tuning, int lines, int experts);
int most_expert_blocks(int block_lines, int lines, int experts);

// A matrix with its kernels: a tiled GEMM for prefill, and the GEMV for the rest.
class Product {
 public:
  Product(Lowering& lowering, Matrix matrix, const ProductForm& form);

  KernelChoice kernels() const;
  // `routes` is a Route's output or, in a prefill step, the blocks that were made of it.
  void record(const Batch& batch, Address source, Address target, Address routes = 0) const;

 private:
  struct Variant {
    const Pipeline* pipeline = nullptr;
    int rows = 0;  // of a workgroup
    int lines = 0;
  };
  struct Variants {
    std::vector<Variant> gemv;  // each for more lines than the one before
    std::vector<Variant> gemm;
  };

  Kernel kernel_for(const std::string& shader, const Part& part, int threads, bool half_input) const;
  void add_gemv(Lowering& lowering, const Part& part, std::vector<Variant>& variants) const;
  Variant gemm_variant(Lowering& lowering, const Part& part, int rows, int lines) const;
  const Variant& choose(size_t part, bool prefill, int tokens) const;
  void prepare(const Batch& batch, Address source) const;
  int operand_pitch() const;

  const Tuning& tuning_;
  Matrix matrix_;
  ProductForm form_;
  Address norm_ = 0;
  const Pipeline* prepare_ = nullptr;
  std::vector<Variants> variants_;  // of each part
};

// gated(gate * in, up * in): one product where the two can be interleaved, and otherwise two and a gate. Without
// gate matrices it is activation(up * in).
class GatedProduct {
 public:
  GatedProduct(Lowering& lowering, const Source& gate, const Source& up, const Gating& gating, const ProductForm& form);

  KernelChoice kernels() const;
  void record(const Batch& batch, Address source, Address target, Address routes = 0) const;

 private:
  std::optional<Product> gate_;  // if it is a product of its own
  std::optional<Product> up_;
  ProductForm form_;
  Activation activation_;
  bool fused_ = false;
  const Pipeline* combine_ = nullptr;
};

}  // namespace sluice::vulkan
