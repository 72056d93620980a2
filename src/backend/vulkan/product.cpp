#include "backend/vulkan/product.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace sluice::vulkan {
namespace {

// A prompt takes the larger blocks once there are about enough of them to occupy a large GPU.
constexpr int kEnoughBlocks = 96;
// From about here a processor has two at once, and then fewer threads in each do better.
constexpr int kManyBlocks = 144;
// A slow card does about this many multiplications while a byte crosses a slow bus.
constexpr int kWorkOfBusByte = 256;

enum class Placing { InOrder, Scattered, OnDeviceOnly };

struct ProductArguments {
  Address weights, table, source, factors, bias, row_scales, target, routes;
  int rows, columns, group, tokens, fan, shares_input, source_pitch, target_pitch, first_column, adds;
  float epsilon;
  DeviceGating gating;
  Placing placing;
};

struct FetchArguments {
  Address source, target;
  int pieces;
};

struct PrepareArguments {
  Address source, norm, operand, scales;
  int columns, source_pitch;
  float epsilon;
};

int operand_pitch(const Matrix& matrix) { return round_up(matrix.columns, 2 * kUnitColumns); }

int unit_bytes(Encoding encoding) { return encoding == Encoding::Floats ? 128 : encoding == Encoding::Bytes ? 48 : 64; }

}  // namespace

Product::Product(Lowering& lowering, Matrix matrix, const ProductForm& form)
    : tuning_(lowering.tuning), matrix_(std::move(matrix)), form_(form) {
  if (form.norm != nullptr) {
    norm_ = lowering.weights.put_norm(form.norm->weight);
    epsilon_ = form.norm->epsilon;
  }
  const auto may_prepare = [&](Encoding encoding) {
    const int64_t lines = lowering.most_rows(form.extent) * (form.shares_input ? 1 : form.fan);
    lowering.reserve(Scratch::Operand, lines * operand_pitch(matrix_) / kUnitColumns * unit_bytes(encoding));
    lowering.reserve(Scratch::Scales, lines * 4);
    const bool aligned = matrix_.columns % 4 == 0 && form.source_pitch % 4 == 0;
    preparers_[encoding] = lowering.pipeline(
        {"prepare", {tuning_.row_threads(), static_cast<int>(encoding), aligned, form.norm != nullptr}});
  };
  for (const Part& part : matrix_.parts) {
    Kernels& kernels = kernels_.emplace_back();
    kernels.gemv = gemv_kernels(lowering, part, matrix_.columns, form);
    if (!tuning_.fuses) may_prepare(encoding_for(tuning_, part, false));
    if (form.extent != Extent::Tokens) continue;
    kernels.gemm = gemm_kernels(lowering, part, matrix_.columns, form);
    may_prepare(encoding_for(tuning_, part, true));
    if (part.bytes_in_host == 0) continue;
    lowering.reserve(Scratch::Weights, part.bytes_in_host);
    fetcher_ = lowering.pipeline({"copy_memory", {tuning_.row_threads()}});
  }
}

KernelChoice Product::kernels() const {
  const Part& part = matrix_.parts.front();
  const std::string gemv = tuning_.label(
      fmt::format("{}{}matvec", tuning_.fuses ? "" : "prepare + ", has_integer_gemv(tuning_, part) ? "integer " : ""));
  if (form_.extent == Extent::Outputs) return {gemv, gemv};
  const char* plain = encoding_for(tuning_, part, true) == Encoding::Bytes ? "int8" : "tiled";
  return {tuning_.label(fmt::format("prepare + {} matmul", tuning_.coopmat ? "coopmat" : plain)), gemv};
}

const ProductKernel& Product::choose(size_t part, bool prefill, int tokens, int block_lines) const {
  const std::vector<ProductKernel>& kernels = prefill ? kernels_[part].gemm : kernels_[part].gemv;
  if (prefill && form_.experts == 0) {
    const ProductKernel& large = kernels.back();
    const int64_t blocks =
        int64_t{ceil_div(matrix_.parts[part].rows, large.rows)} * ceil_div(tokens, large.lines) * form_.fan;
    if (tokens <= kernels.front().lines || blocks < kEnoughBlocks) return kernels.front();
    return kernels.size() > 2 && blocks < kManyBlocks ? kernels[1] : large;
  }
  const int lines = form_.experts != 0 ? block_lines : tokens;
  return *std::find_if(kernels.begin(), kernels.end() - 1, [&](const auto& each) { return each.lines >= lines; });
}

void Product::prepare(const Batch& batch, Address source, Encoding encoding) const {
  const Operand wanted{form_.source, norm_, epsilon_, encoding};
  if (std::exchange(batch.operand, wanted) == wanted && wanted.source != Value{}) return;
  const PrepareArguments arguments{.source = source,
                                   .norm = norm_,
                                   .operand = batch.scratch[Scratch::Operand],
                                   .scales = batch.scratch[Scratch::Scales],
                                   .columns = matrix_.columns,
                                   .source_pitch = form_.source_pitch,
                                   .epsilon = epsilon_};
  batch.recorder.dispatch(preparers_.at(encoding), arguments,
                          {form_.shares_input ? 1 : form_.fan, batch.count(form_.extent)},
                          {{source}, {arguments.operand}});
}

// A prompt's blocks would each read their rows over the bus again.
Address Product::fetched(const Batch& batch, const Part& part) const {
  const FetchArguments arguments{part.weights.address, batch.scratch[Scratch::Weights],
                                 static_cast<int>(part.bytes_in_host / 16)};
  batch.recorder.dispatch(fetcher_, arguments, {std::min(ceil_div(arguments.pieces, tuning_.row_threads()), 1024)},
                          {{}, {arguments.target}}, kWorkOfBusByte * part.bytes_in_host);
  return arguments.target;
}

void Product::record(const Batch& batch, Address source, Address target, Address routes) const {
  const bool prefill = batch.is_prefill(form_.extent);
  const bool prepared = prefill || !tuning_.fuses;
  const int tokens = batch.count(form_.extent);
  const int lines = tokens * form_.fan;
  const int block_lines = form_.experts != 0 ? expert_block_lines(tuning_, prefill, lines, form_.experts) : 0;
  const bool mixes = form_.picking == Picking::Mixing && block_lines == 0;
  const Placing scattered =
      form_.shares_with_cpu && batch.role == Role::Generated ? Placing::OnDeviceOnly : Placing::Scattered;
  for (size_t index = 0; index < matrix_.parts.size(); ++index) {
    const Part& part = matrix_.parts[index];
    const Encoding encoding = encoding_for(tuning_, part, prefill);
    const bool has_input = index > 0 && (!prepared || encoding == batch.operand.encoding);
    if (prepared && !has_input) prepare(batch, source, encoding);
    const Address copy = prefill && part.bytes_in_host != 0 ? fetched(batch, part) : 0;
    const ProductArguments arguments{.weights = copy != 0 ? copy : part.weights.address,
                                     .table = part.table,
                                     .source = prepared ? batch.scratch[Scratch::Operand] : source,
                                     .factors = prepared ? batch.scratch[Scratch::Scales] : norm_,
                                     .bias = part.bias,
                                     .row_scales = part.row_scales,
                                     .target = target,
                                     .routes = routes,
                                     .rows = part.rows,
                                     .columns = matrix_.columns,
                                     .group = part.packing.group,
                                     .tokens = tokens,
                                     .fan = form_.fan,
                                     .shares_input = form_.shares_input,
                                     .source_pitch = prepared ? operand_pitch(matrix_) : form_.source_pitch,
                                     .target_pitch = form_.target_pitch,
                                     .first_column = part.first_row / (form_.gating.kind != 0 ? 2 : 1),
                                     .adds = form_.adds && (form_.experts == 0 || mixes),
                                     .epsilon = epsilon_,
                                     .gating = form_.gating,
                                     .placing = part.is_scattered ? scattered : Placing::InOrder};
    const ProductKernel& kernel = choose(index, prefill, tokens, block_lines);
    Grid grid{ceil_div(part.rows, kernel.rows), ceil_div(tokens, kernel.lines), mixes ? 1 : form_.fan};
    if (kernel.takes_lines_first) std::swap(grid.x, grid.y);
    if (block_lines != 0) grid = {grid.x, most_expert_blocks(block_lines, lines, form_.experts)};
    batch.recorder.dispatch(kernel.pipeline, arguments, grid,
                            {{arguments.source, routes, copy}, {target}, has_input && copy == 0, part.weights.texture},
                            int64_t{part.rows} * matrix_.columns * lines);
  }
}

GatedProduct::GatedProduct(Lowering& lowering, const Source& gate, const Source& up, const Gating& gating,
                           const ProductForm& form)
    : form_(form), activation_(gating.activation) {
  const bool has_gate = !gate.matrices.empty();
  const bool sigmoidal = is_sigmoidal(gating.activation);
  if (has_gate) form_.gating = DeviceGating::of(gating);
  if (has_gate && sigmoidal && lowering.tuning.fuses && WeightStore::packed_alike(gate, up)) {
    up_.emplace(lowering, lowering.weights.interleaved(gate, up), form_);
    fused_ = true;
    return;
  }
  if (has_gate) {
    gate_.emplace(lowering, lowering.weights.stacked({&gate, 1}), form);
    lowering.reserve(Scratch::Gates, 4 * lowering.most_rows(form.extent) * form.fan * form.target_pitch);
  }
  up_.emplace(lowering, lowering.weights.stacked({&up, 1}), form);
  combine_ = lowering.pipeline({"combine", {lowering.tuning.row_threads(), !has_gate || !sigmoidal}});
}

KernelChoice GatedProduct::kernels() const {
  const KernelChoice product = up_->kernels();
  const char* rest = gate_ ? ", twice, + combine" : " + combine";
  if (fused_) rest = ", gated";
  return {product.prompt + rest, product.generated + rest};
}

void GatedProduct::record(const Batch& batch, Address source, Address target, Address routes) const {
  up_->record(batch, source, target, routes);
  if (fused_) return;
  const Address gates = gate_ ? batch.scratch[Scratch::Gates] : 0;
  if (gate_) gate_->record(batch, source, gates, routes);
  const int columns = form_.fan * form_.target_pitch;
  const CombineArguments arguments{.source = target,
                                   .gate = gates,
                                   .target = target,
                                   .source_pitch = columns,
                                   .columns = columns,
                                   .stretch = CombineArguments::kPlainStretch,
                                   .gate_columns = columns,
                                   .scale = 1,
                                   .gating = form_.gating,
                                   .activation = activation_code(gate_ ? Activation::Identity : activation_)};
  batch.recorder.dispatch(combine_, arguments, {ceil_div(columns, arguments.stretch), batch.count(form_.extent)},
                          {{gates}, {target}});
}

}  // namespace sluice::vulkan
