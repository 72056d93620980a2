#pragma once

#include <map>
#include <optional>

#include "backend/vulkan/product_kernels.h"

namespace sluice::vulkan {

// A matrix with its kernels: a tiled GEMM for prefill, and the GEMV for the rest.
class Product {
 public:
  Product(Lowering& lowering, Matrix matrix, const ProductForm& form);

  KernelChoice kernels() const;
  // `routes` is what the form's picking needs or, where the step has blocks of lines, those blocks.
  void record(const Batch& batch, Address source, Address target, Address routes = 0) const;

 private:
  struct Kernels {
    std::vector<ProductKernel> gemv;
    std::vector<ProductKernel> gemm;
  };

  const ProductKernel& choose(size_t part, bool prefill, int tokens, int block_lines) const;
  Address fetched(const Batch& batch, const Part& part) const;
  void prepare(const Batch& batch, Address source, Encoding encoding) const;

  const Tuning& tuning_;
  Matrix matrix_;
  ProductForm form_;
  Address norm_ = 0;
  float epsilon_ = 0;
  std::map<Encoding, const Pipeline*> preparers_;
  const Pipeline* fetcher_ = nullptr;
  std::vector<Kernels> kernels_;  // of each part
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
