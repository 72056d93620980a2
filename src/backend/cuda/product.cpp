#include "backend/cuda/product.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "backend/cuda/ops/gemm.h"
#include "backend/cuda/weights/streamer.h"
#include "base/error.h"

namespace sluice::cuda {
namespace {

std::string formats_of(std::span<const Weight> weights) {
  std::string formats;
  for (size_t index = 0; index < weights.size(); ++index) {
    const Format format = weights[index].format;
    if (index > 0 && format == weights[index - 1].format) continue;
    formats += fmt::format("{}{}{}", index > 0 ? "/" : "", traits(format).name,
                           tiled_format(format) != format ? " as F16" : "");
  }
  return formats;
}

bool is_quantized(Format format) { return tiled_format(format) != Format::F16; }

// Only the cards for data centres run F16 products with F32 sums at the full rate.
bool has_narrow_prompts(const Lowering& lowering) {
  const bool full_rate = lowering.gpu.wgmma || lowering.gpu.architecture == 80 || lowering.gpu.architecture / 10 == 10;
  return !full_rate && lowering.options.enabled(Feature::IntDot);
}

// Smaller matrices, such as routers, gain less from F16 sums than it costs to rewrite their input.
constexpr int64_t kLeastRowsForHalfSums = 1024;

// The product of the quantized parts alone, or of the others.
ProductArgs some_parts(const ProductArgs& all, bool quantized) {
  ProductArgs some = all;
  some.matrix.part_count = 0;
  for (int index = 0; index < all.matrix.part_count; ++index) {
    if (is_quantized(all.matrix.parts[index].format) != quantized) continue;
    some.epilogue.places[some.matrix.part_count] = all.epilogue.places[index];
    some.matrix.parts[some.matrix.part_count++] = all.matrix.parts[index];
  }
  return some;
}

}  // namespace

ProductKernel choose_product(Lowering& lowering, const ProductNeeds& needs) {
  using enum ProductKernel::Kind;
  const auto name = [&](std::string_view product) {
    return fmt::format("{}{} {}", needs.normed ? "norm, " : "", product, formats_of(needs.weights));
  };
  ProductKernel kernel;
  kernel.names_ = {name("GEMV mma"), name("GEMV mma")};
  if (needs.extent == ValueInfo::Rows::Outputs) return kernel;
  kernel.quantized_kind_ = kernel.unquantized_kind_ = lowering.gpu.wgmma ? Wgmma : Mma;
  kernel.names_.prompt = name(fmt::format("GEMM {}", lowering.instruction()));
  if (!has_narrow_prompts(lowering)) return kernel;

  const bool by_expert = needs.expert_lines > 0;
  const int64_t lines = by_expert ? needs.expert_lines : lowering.activations.capacity(needs.extent);
  const auto columns = static_cast<int>(std::ranges::max(needs.weights, {}, &Weight::columns).columns);
  int64_t unquantized_rows = 0;
  for (const Weight& weight : needs.weights) unquantized_rows += is_quantized(weight.format) ? 0 : weight.rows;
  int64_t bytes = 0;
  std::vector<std::string> arithmetics;
  if (std::ranges::any_of(needs.weights, is_quantized, &Weight::format)) {
    kernel.quantized_kind_ = Int8;
    bytes = int8_operand_bytes(lines, columns);
    if (by_expert) {
      kernel.int8_stages_ = expert_stages(lowering.options.value(kExpertStages), lowering.gpu.architecture,
                                          needs.weights.front().format, needs.weights.back().format);
    }
    arithmetics.push_back(by_expert ? fmt::format("int8 in {} stages", kernel.int8_stages_) : "int8");
  }
  if (unquantized_rows >= kLeastRowsForHalfSums) {
    kernel.unquantized_kind_ = HalfSums;
    bytes = half_sums_operand_bytes(lines, columns);
  }
  if (unquantized_rows > 0) arithmetics.emplace_back(kernel.unquantized_kind_ == HalfSums ? "mma in F16 sums" : "mma");
  kernel.workspace_ = lowering.activations.scratch(Scratch::Int8Operand, bytes);
  kernel.names_.prompt = name(fmt::format("GEMM {}", fmt::join(arithmetics, " and ")));
  return kernel;
}

// The wgmma kernel narrows its tiles for each block by itself.
int ProductKernel::expert_block_rows(int mean) const {
  return quantized_kind_ != Kind::Wgmma && mean <= 3 * kPieceRows / 2 ? kPieceRows : kGemmBlockRows;
}

void ProductKernel::launch(const Batch& batch, const ProductArgs& args) const {
  if (batch.shape.role == Role::Generated || quantized_kind_ == Kind::Gemv) return gemv(batch.queue, args);
  const auto multiply_by = [&](const Matrix& matrix) {
    ProductArgs own = args;
    own.matrix = matrix;
    if (quantized_kind_ == unquantized_kind_) return multiply(batch.queue, quantized_kind_, own);
    multiply(batch.queue, quantized_kind_, some_parts(own, true));
    multiply(batch.queue, unquantized_kind_, some_parts(own, false));
  };
  batch.streamer->use_staged(batch.queue.stream, args.matrix, multiply_by);
}

void ProductKernel::multiply(const Queue& queue, Kind kind, const ProductArgs& args) const {
  if (args.matrix.part_count == 0) return;
  switch (kind) {
    case Kind::Gemv: return gemv(queue, args);
    case Kind::Wgmma: return hopper_gemm(queue, args);
    case Kind::Mma: return gemm(queue, args);
    case Kind::Int8: return int8_gemm(queue, args, workspace_, int8_stages_);
    case Kind::HalfSums: return half_sums_gemm(queue, args, workspace_);
  }
}

KernelChoice ProductKernel::names(std::string_view rest) const {
  return {fmt::format("{}{}", names_.prompt, rest), fmt::format("{}{}", names_.generated, rest)};
}

ProductInput::ProductInput(Lowering& lowering, const Input& input)
    : operand_(lowering.activations[input.value]),
      is_prepared_here_(!operand_.is_operand),
      fuses_(lowering.options.enabled(Feature::Fusion)),
      sharing_(&lowering.sharing) {
  if (operand_.is_operand) return;
  source_ = {.rows = operand_.floats(), .width = operand_.width};
  is_ready_ = fuses_ && lowering.prepared_input != nullptr && same_input(*lowering.prepared_input, input);
  if (!is_ready_) {
    DeviceValue& fresh = lowering.prepared_operand;
    fresh = lowering.activations.scratch_operand(Scratch::Operand, operand_.width, operand_.extent);
    if (!input.norm) fresh.token_scales = lowering.workspace.take<float>(lowering.activations.capacity(fresh.extent));
    lowering.prepared_input = &input;
  }
  operand_ = lowering.prepared_operand;
  if (!input.norm) return;
  std::vector<float> weight = input.norm->weight;
  const float largest = std::abs(std::ranges::max(weight, {}, [](float value) { return std::abs(value); }));
  operand_.scale = scale_for_f16(largest * std::sqrt(static_cast<float>(weight.size())));
  for (float& value : weight) value *= operand_.scale;
  source_.weight = lowering.weights.floats(weight);
  source_.epsilon = input.norm->epsilon;
}

ProductInput ProductInput::reading(const DeviceValue& operand) const {
  ProductInput input = *this;
  input.operand_ = operand;
  input.is_prepared_here_ = false;
  return input;
}

ProductInput ProductInput::made_from(const NormSource& source) const {
  ProductInput input = *this;
  input.source_ = source;
  return input;
}

bool ProductInput::normalizes_in_product(const Batch& batch) const {
  return fuses_ && is_prepared_here_ && !operand_.is_prefill(batch) &&
         gemv_can_normalize(operand_.rows(batch), operand_.width);
}

void ProductInput::prepare(const Batch& batch) const {
  if (!is_prepared_here_ || is_ready_) return;
  const NormArgs args{source_, operand_.operand(batch), operand_.rows(batch), operand_.token_scales};
  if (!operand_.is_prefill(batch) && NormSource::can_be_held(source_.width)) return decode_norm(batch.queue, args);
  norm(batch.queue, args);
}

ProductArgs ProductInput::product(const Batch& batch, const Matrix& matrix, Epilogue epilogue) const {
  epilogue.scale = 1 / operand_.scale;
  epilogue.token_scales = operand_.token_scales;
  return {matrix, operand_.operand(batch), operand_.rows(batch), epilogue};
}

void ProductInput::multiply(const Batch& batch, const ProductKernel& kernel, const Matrix& matrix,
                            const Epilogue& epilogue) const {
  const ProductArgs args = product(batch, matrix, epilogue);
  if (matrix.offloaded >= 0 && !operand_.is_prefill(batch)) {
    // An earlier product may have kept the operand to itself.
    ProductInput afresh = *this;
    afresh.is_ready_ = false;
    afresh.prepare(batch);
    return sharing_->multiply(batch.queue, args, operand_.width);
  }
  if (normalizes_in_product(batch)) return gemv(batch.queue, args, source_);
  prepare(batch);
  kernel.launch(batch, args);
}

bool same_input(const Input& a, const Input& b) {
  if (a.value != b.value || a.norm.has_value() != b.norm.has_value()) return false;
  return !a.norm || (a.norm->epsilon == b.norm->epsilon && a.norm->weight == b.norm->weight);
}

bool can_fuse_gate(const Lowering& lowering, const Input& input, const Weight& gate, const Weight& up, Gating gating) {
  return lowering.options.enabled(Feature::Fusion) && !bounding_weights(lowering.plan, input).empty() &&
         gate.format == up.format && gate.scale == 1 && up.scale == 1 && !gating.clamped &&
         (gating.activation == Activation::Silu || gating.activation == Activation::Gelu);
}

}  // namespace sluice::cuda
