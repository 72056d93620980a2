#include "backend/vulkan/product.h"

#include <algorithm>

#include "base/error.h"

namespace sluice::vulkan {
namespace {

constexpr int kGemmThreads = 256;
constexpr int kFrugalLines = 16;
// A prompt takes the larger blocks once there are about enough of them to occupy a large GPU.
constexpr int kEnoughBlocks = 96;

struct ProductArguments {
  Address weights, table, source, factors, bias, row_scales, target, routes;
  int rows, columns, group, tokens, fan, shares_input, source_pitch, target_pitch, first_column, adds;
  float epsilon;
  DeviceGating gating;
};

struct PrepareArguments {
  Address source, norm, operand, scales;
  int columns, source_pitch, operand_pitch, halves;
  float epsilon;
};

// The fewest slices that need no more rounds than the most would.
int slices_for(const Tuning& tuning, int columns) {
  const int units = ceil_div(columns, kUnitColumns);
  return round_up(ceil_div(units, ceil_div(units, tuning.most_slices)), std::min(tuning.most_slices, 4));
}

// More tiles share each load of the input; fewer make more workgroups, and take fewer registers.
int tiles_for(const Tuning& tuning, const Packing& packing, int64_t all_rows, int tokens) {
  const int64_t weight = all_rows * tokens;
  const int wanted = tuning.frugal || weight >= 16384 ? 4 : weight >= 4096 ? 2 : 1;
  return std::min(wanted, 8 / std::max(packing.quads, 1));
}

}  // namespace

ProductForm ProductForm::of(const Lowering& lowering, const Input& in, int target_pitch) {
  return {.extent = lowering[in.value].extent,
          .source_pitch = lowering[in.value].width,
          .target_pitch = target_pitch,
          .norm = in.norm ? &*in.norm : nullptr};
}

int expert_block_lines(const Tuning& tuning, int lines, int experts) {
  if (tuning.frugal && !tuning.coopmat) return kFrugalLines;
  return !tuning.frugal && lines > 40 * experts ? 64 : 32;
}

int most_expert_blocks(int block_lines, int lines, int experts) {
  return std::min(lines, lines / block_lines + experts);
}

Product::Product(Lowering& lowering, Matrix matrix, const ProductForm& form)
    : tuning_(lowering.tuning), matrix_(std::move(matrix)), form_(form) {
  if (form.norm != nullptr) norm_ = lowering.weights.put(form.norm->weight);
  const bool may_prefill = form.extent == Extent::Tokens;
  if (may_prefill || !tuning_.fuses) {
    const int64_t lines = lowering.most_rows(form.extent) * (form.shares_input ? 1 : form.fan);
    lowering.reserve(Scratch::Operand, lines * operand_pitch() * (tuning_.half_operands ? 2 : 4));
    lowering.reserve(Scratch::Scales, lines * 4);
    prepare_ = lowering.pipeline({"prepare", {tuning_.row_threads()}});
  }
  for (const Part& part : matrix_.parts) {
    Variants& variants = variants_.emplace_back();
    add_gemv(lowering, part, variants.gemv);
    if (!may_prefill) continue;
    const auto add = [&](int rows, int lines) { variants.gemm.push_back(gemm_variant(lowering, part, rows, lines)); };
    if (tuning_.frugal && !tuning_.coopmat) {
      add(64, kFrugalLines);
    } else if (tuning_.frugal || form.experts != 0) {
      add(128, 32);
      if (!tuning_.frugal) add(128, 64);
    } else {
      add(64, tuning_.coopmat ? 64 : 32);
      add(128, tuning_.coopmat ? 128 : 64);
    }
  }
}

int Product::operand_pitch() const { return round_up(matrix_.columns, 2 * kUnitColumns); }

Kernel Product::kernel_for(const std::string& shader, const Part& part, int threads, bool half_input) const {
  Kernel kernel = part.kernel(shader, threads, tuning_.fixes_groups);
  kernel.constants.insert(kernel.constants.end(), {tuning_.fixes_shapes ? part.rows : 0,
                                                   tuning_.fixes_shapes ? matrix_.columns : 0, half_input});
  return kernel;
}

void Product::add_gemv(Lowering& lowering, const Part& part, std::vector<Variant>& variants) const {
  const int slices = slices_for(tuning_, matrix_.columns);
  const int threads = slices * kTileRows;
  const int64_t most_tokens =
      form_.experts != 0 || tuning_.frugal ? 1 : std::min<int64_t>(lowering.most_decode_rows(form_.extent), 8);
  const bool normalises = tuning_.fuses && form_.norm != nullptr;
  for (int tokens = 1; tokens < 2 * most_tokens; tokens *= 2) {
    const int shared_bytes = tokens * (16 * 9 * slices + 4 * threads + 160) + 4 * part.packing.table_words + 64;
    if (tokens > 1 && shared_bytes > tuning_.shared_bytes) break;
    const int tiles = tiles_for(tuning_, part.packing, int64_t{part.rows} * form_.fan, tokens);
    Kernel kernel = kernel_for("matvec", part, threads, !tuning_.fuses && tuning_.half_operands);
    const bool aligned = !tuning_.fuses || (matrix_.columns % 4 == 0 && form_.source_pitch % 4 == 0);
    kernel.constants.insert(kernel.constants.end(), {tokens, tiles, normalises, aligned});
    variants.push_back({lowering.pipeline(kernel), tiles * kTileRows, tokens});
  }
}

Product::Variant Product::gemm_variant(Lowering& lowering, const Part& part, int rows, int lines) const {
  const int room = tuning_.shared_bytes - 4 * part.packing.table_words - 8 * lines - 64;
  if (!tuning_.coopmat) {
    const auto fits = [&] { return 16 * (8 * rows + 9 * lines) <= room; };
    if (!fits()) rows = 64;
    require(fits(), "a product needs more than the device's {} bytes of shared memory", tuning_.shared_bytes);
    Kernel kernel = kernel_for("matmul_tiled", part, tuning_.frugal ? rows : kGemmThreads, tuning_.half_operands);
    kernel.constants.insert(kernel.constants.end(), {rows, lines, 1});
    return {lowering.pipeline(kernel), rows, lines};
  }

  const auto [m, n, k] = *tuning_.coopmat;
  const int depth = 16 * 9 * (rows + lines) <= room ? 2 : 1;
  require(16 * 5 * (rows + lines) <= room, "cooperative matrices need more shared memory; use --disable coopmat");
  int patch_lines = lines;
  int patch_rows = rows;
  for (int patches = 1; patches < kGemmThreads / tuning_.subgroup_size; patches *= 2)
    (patch_rows / n >= patch_lines / m ? patch_rows : patch_lines) /= 2;
  Kernel kernel = kernel_for("matmul_coopmat", part, kGemmThreads, true);
  kernel.subgroup_size = tuning_.subgroup_size;
  kernel.constants.insert(kernel.constants.end(),
                          {rows, lines, depth, m, n, k, tuning_.subgroup_size, patch_lines, patch_rows});
  return {lowering.pipeline(kernel), rows, lines};
}

KernelChoice Product::kernels() const {
  const std::string gemv = tuning_.label(tuning_.fuses ? "matvec" : "prepare + matvec");
  if (form_.extent == Extent::Outputs) return {gemv, gemv};
  return {tuning_.label(tuning_.coopmat ? "prepare + coopmat matmul" : "prepare + tiled matmul"), gemv};
}

const Product::Variant& Product::choose(size_t part, bool prefill, int tokens) const {
  const std::vector<Variant>& variants = prefill ? variants_[part].gemm : variants_[part].gemv;
  if (prefill && form_.experts == 0) {
    const Variant& large = variants.back();
    const int64_t blocks =
        int64_t{ceil_div(matrix_.parts[part].rows, large.rows)} * ceil_div(tokens, large.lines) * form_.fan;
    return tokens > variants.front().lines && blocks >= kEnoughBlocks ? large : variants.front();
  }
  const int lines = prefill ? expert_block_lines(tuning_, tokens * form_.fan, form_.experts) : tokens;
  return *std::find_if(variants.begin(), variants.end() - 1, [&](const Variant& each) { return each.lines >= lines; });
}

void Product::prepare(const Batch& batch, Address source) const {
  const PrepareArguments arguments{.source = source,
                                   .norm = norm_,
                                   .operand = batch.scratch[Scratch::Operand],
                                   .scales = batch.scratch[Scratch::Scales],
                                   .columns = matrix_.columns,
                                   .source_pitch = form_.source_pitch,
                                   .operand_pitch = operand_pitch(),
                                   .halves = tuning_.half_operands,
                                   .epsilon = form_.norm != nullptr ? form_.norm->epsilon : 0};
  batch.recorder.dispatch(prepare_, arguments, {form_.shares_input ? 1 : form_.fan, batch.count(form_.extent)},
                          {{source}, {arguments.operand}});
}

void Product::record(const Batch& batch, Address source, Address target, Address routes) const {
  const bool prefill = batch.is_prefill(form_.extent);
  const bool prepared = prefill || !tuning_.fuses;
  const int tokens = batch.count(form_.extent);
  if (prepared) prepare(batch, source);
  for (size_t index = 0; index < matrix_.parts.size(); ++index) {
    const Part& part = matrix_.parts[index];
    const ProductArguments arguments{.weights = part.weights.address,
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
                                     .source_pitch = prepared ? operand_pitch() : form_.source_pitch,
                                     .target_pitch = form_.target_pitch,
                                     .first_column = part.first_row / (form_.gating.kind != 0 ? 2 : 1),
                                     .adds = form_.adds,
                                     .epsilon = form_.norm != nullptr ? form_.norm->epsilon : 0,
                                     .gating = form_.gating};
    const Variant& variant = choose(index, prefill, tokens);
    Grid grid{ceil_div(part.rows, variant.rows), ceil_div(tokens, variant.lines), form_.fan};
    if (prefill && form_.experts != 0)
      grid = {grid.x, most_expert_blocks(variant.lines, tokens * form_.fan, form_.experts)};
    batch.recorder.dispatch(variant.pipeline, arguments, grid,
                            {{arguments.source, routes}, {target}, index > 0, part.weights.texture},
                            int64_t{part.rows} * matrix_.columns * tokens * form_.fan);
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
