#include "backend/cuda/product.h"

#include <algorithm>
#include <cmath>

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

// Hopper's F16 rate is not reduced, so int8 gains nothing there.
bool takes_int8(const Lowering& lowering, const ProductNeeds& needs) {
  const auto is_quantized = [](const Weight& weight) { return tiled_format(weight.format) != Format::F16; };
  return needs.expert_lines > 0 && !lowering.gpu.wgmma && lowering.options.enabled(Feature::IntDot) &&
         std::ranges::all_of(needs.weights, is_quantized);
}

}  // namespace

ProductKernel choose_product(Lowering& lowering, const ProductNeeds& needs) {
  const auto name = [&](std::string_view product) {
    return fmt::format("{}{} {}", needs.normed ? "norm, " : "", product, formats_of(needs.weights));
  };
  ProductKernel kernel;
  kernel.names_ = {name("GEMV mma"), name("GEMV mma")};
  if (needs.extent == ValueInfo::Rows::Outputs) return kernel;
  if (!takes_int8(lowering, needs)) {
    kernel.prompt_kind_ = ProductKernel::Kind::Gemm;
    kernel.names_.prompt = name(fmt::format("GEMM {}", lowering.instruction()));
    return kernel;
  }
  const auto columns = static_cast<int>(std::ranges::max(needs.weights, {}, &Weight::columns).columns);
  kernel.prompt_kind_ = ProductKernel::Kind::Int8Gemm;
  kernel.int8_stages_ = expert_stages(lowering.options.value(kExpertStages), lowering.gpu.architecture,
                                      needs.weights.front().format, needs.weights.back().format);
  kernel.int8_operand_ =
      lowering.activations.scratch(Scratch::Int8Operand, int8_operand_bytes(needs.expert_lines, columns));
  kernel.names_.prompt = name(fmt::format("GEMM int8 in {} stages", kernel.int8_stages_));
  return kernel;
}

void ProductKernel::launch(const Batch& batch, const ProductArgs& args) const {
  if (batch.shape.role == Role::Generated || prompt_kind_ == Kind::Gemv) return gemv(batch.queue, args);
  const auto multiply = [&](const Matrix& matrix) {
    ProductArgs own = args;
    own.matrix = matrix;
    if (prompt_kind_ == Kind::Int8Gemm) return int8_gemm(batch.queue, own, int8_operand_, int8_stages_);
    gemm(batch.queue, own);
  };
  // A step that streams multiplies by a copy of an offloaded matrix.
  if (batch.streamer != nullptr) return batch.streamer->use_staged(batch.queue.stream, args.matrix, multiply);
  multiply(args.matrix);
}

KernelChoice ProductKernel::names(std::string_view rest) const {
  return {fmt::format("{}{}", names_.prompt, rest), fmt::format("{}{}", names_.generated, rest)};
}

ProductInput::ProductInput(Lowering& lowering, const Input& input)
    : operand_(lowering.activations[input.value]),
      is_prepared_here_(!operand_.is_operand),
      fuses_(lowering.options.enabled(Feature::Fusion)) {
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

void ProductInput::multiply(const Batch& batch, const ProductKernel& kernel, const Matrix& matrix,
                            Epilogue epilogue) const {
  epilogue.scale = 1 / operand_.scale;
  epilogue.token_scales = operand_.token_scales;
  const ProductArgs args{matrix, operand_.operand(batch), operand_.rows(batch), epilogue};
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
