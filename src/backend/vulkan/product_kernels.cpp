#include "backend/vulkan/product_kernels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <string>

#include "base/error.h"

namespace sluice::vulkan {
namespace {

constexpr int kFrugalLines = 16;
constexpr int kMostGemvLines = 8;
constexpr int kGemvBlockLines = 4;
constexpr int kTallRows = 16384;

// One part of a product, for which kernels are being chosen.
struct Site {
  const Lowering& lowering;
  const Tuning& tuning;
  const Part& part;
  int columns;
  const ProductForm& form;

  int units() const { return ceil_div(columns, kUnitColumns); }
  // A tall matrix's first rows would have left the cache when the next lines came for them.
  bool takes_lines_first() const { return form.experts == 0 && part.rows > kTallRows; }
  // That a row's unit takes as it is loaded.
  int unit_registers() const { return 4 * part.packing.quads + part.packing.words + 2; }
  // Of shared memory, beside the table of levels.
  int room() const { return tuning.shared_bytes - 4 * part.packing.table_words - 64; }

  // With the constants of shaders/product.glsl.
  Kernel kernel(const std::string& shader, int threads, bool half_input) const {
    Kernel kernel = part.kernel(shader, threads, tuning.fixes_groups);
    kernel.constants.insert(kernel.constants.end(),
                            {tuning.fixes_shapes ? part.rows : 0, tuning.fixes_shapes ? columns : 0, half_input});
    return kernel;
  }
};

// The fewest slices that need no more steps than the most would. A token's experts share the most if they are mixed.
int slices_for(const Site& site) {
  const bool mixes = site.form.picking == Picking::Mixing;
  const int most = std::max(site.tuning.most_slices / (mixes ? site.form.fan : 1), 1);
  const int fewest = ceil_div(site.units(), ceil_div(site.units(), most));
  return mixes ? fewest : round_up(fewest, std::min(most, 4));
}

// More tiles share each load of the input; fewer make more workgroups, and take fewer registers.
int tiles_for(const Site& site, int tokens, Picking picking) {
  const int64_t weight = int64_t{site.part.rows} * (picking == Picking::Mixing ? 1 : site.form.fan) * tokens;
  const int wanted = site.tuning.frugal || weight >= 10000 ? 4 : weight >= 4096 ? 2 : 1;
  return std::min({wanted, tokens == kMostGemvLines ? 2 : 4, 8 / std::max(site.part.packing.quads, 1)});
}

// Its pipeline is null and its lines are 0 if it needs too much shared memory.
ProductKernel gemv_kernel(const Site& site, int tokens, Picking picking) {
  const auto& [lowering, tuning, part, columns, form] = site;
  const bool integers = has_integer_gemv(tuning, part);
  const int bands = picking == Picking::Mixing ? form.fan : 1;
  const int slices = slices_for(site);
  const int steps = ceil_div(site.units(), slices);
  const int tiles = tiles_for(site, tokens, picking);
  const int experts = picking == Picking::ByLogits ? form.experts : 1;

  const int lines = tokens * bands;
  const int step_bytes = lines * slices * (integers ? 96 : 160);
  const int room = site.room() - lines * (160 + 4 * slices) - 12 * experts - 8 * form.fan;
  if (room < std::max(step_bytes, 128 * lines * slices)) return {};
  // A larger stage would leave room for fewer workgroups on a processor.
  const int most_staged = std::clamp(std::min(room, 24 << 10) / step_bytes, 1, steps);
  const int step_registers = tiles * site.unit_registers();
  // More workgroups hide the memory's delay better than more loads in each, unless there are too few rows for that.
  const int registers = part.rows * form.fan <= 512 ? 72 : 12;
  const int ahead = tuning.frugal ? 1 : std::clamp(registers / step_registers, 1, std::min(most_staged, 4));
  const bool all_at_once = most_staged == steps && round_up(steps, ahead) * step_bytes <= room;
  const int depth = all_at_once ? round_up(steps, ahead) : round_down(most_staged, ahead);

  Kernel kernel = site.kernel(integers ? "matvec_integers" : "matvec", kTileRows * slices * bands,
                              !tuning.fuses && tuning.half_operands);
  const bool aligned = !tuning.fuses || (columns % 4 == 0 && form.source_pitch % 4 == 0);
  kernel.constants.insert(kernel.constants.end(),
                          {tokens, tiles, tuning.fuses && form.norm != nullptr, aligned, ahead,
                           tuning.frugal ? std::min(4, room / step_bytes) : depth, static_cast<int>(picking),
                           form.experts != 0 ? form.fan : 1, experts});
  return {lowering.pipeline(kernel), tiles * kTileRows, tokens};
}

struct Block {
  int rows;
  int lines;
  int threads;
};

// Halves the block's longer side until its stage fits. Experts' blocks keep their lines.
Block fitted(const Site& site, Block block, int row_bytes, int line_bytes) {
  while (block.rows * row_bytes + block.lines * (line_bytes + 8) > site.room()) {
    int& side = site.form.experts == 0 && block.lines >= block.rows ? block.lines : block.rows;
    side /= 2;
    require(block.rows >= 64, "a product needs more than the device's {} bytes of shared memory",
            site.tuning.shared_bytes);
  }
  return block;
}

// With the constants of shaders/matmul.glsl, and those of cooperative matrices in their midst.
Kernel block_kernel(const Site& site, const std::string& shader, const Block& block, int depth, int unit_pieces,
                    const std::array<int, 6>& coopmat = {}) {
  const int unit_registers = site.unit_registers() * ceil_div(block.rows * depth, block.threads);
  const int piece_registers = 4 * ceil_div(block.lines * depth * unit_pieces, block.threads);
  const int spare = !site.tuning.coopmat ? 32 : site.tuning.many_registers ? 48 : 24;  // registers, for the weights
  const auto rounds_for = [&](int registers, int each) {
    return site.tuning.frugal ? 1 : static_cast<int>(std::bit_floor<unsigned>(std::clamp(registers / each, 1, 4)));
  };
  Kernel kernel = site.kernel(shader, block.threads, site.tuning.half_operands);
  kernel.constants.insert(kernel.constants.end(), {block.rows, block.lines, depth});
  kernel.constants.insert(kernel.constants.end(), coopmat.begin(), coopmat.end());
  kernel.constants.insert(
      kernel.constants.end(),
      {rounds_for(spare, unit_registers), rounds_for(spare > 24 ? 16 : 8, piece_registers), site.takes_lines_first()});
  return kernel;
}

ProductKernel coopmat_kernel(const Site& site, Block wanted) {
  const int subgroup_size = site.tuning.subgroup_size;
  const auto [m, n, k] = *site.tuning.coopmat;
  auto [rows, lines, threads] = fitted(site, wanted, 144, 144);
  threads = std::min(threads, rows / n * (lines / m) * subgroup_size);
  int patch_lines = lines;
  int patch_rows = rows;
  for (int patches = 1; patches < threads / subgroup_size; patches *= 2)
    (patch_rows / n >= patch_lines / m ? patch_rows : patch_lines) /= 2;
  Kernel kernel = block_kernel(site, "matmul_coopmat", {rows, lines, threads}, 2, 4,
                               {m, n, k, subgroup_size, patch_lines, patch_rows});
  kernel.subgroup_size = subgroup_size;
  return {site.lowering.pipeline(kernel), rows, lines, site.takes_lines_first()};
}

ProductKernel gemm_kernel(const Site& site, Block wanted) {
  if (site.tuning.coopmat) return coopmat_kernel(site, wanted);
  const bool integers = encoding_for(site.tuning, site.part, true) == Encoding::Bytes;
  const Block block = integers ? fitted(site, wanted, 96, 96) : fitted(site, wanted, 128, 144);
  const Kernel kernel = integers ? block_kernel(site, "matmul_integers", block, 2, 3)
                                 : block_kernel(site, "matmul_tiled", block, 1, site.tuning.half_operands ? 4 : 8);
  return {site.lowering.pipeline(kernel), block.rows, block.lines, site.takes_lines_first()};
}

std::vector<Block> blocks_for(const Site& site) {
  const Tuning& tuning = site.tuning;
  const bool has_large_patches = tuning.coopmat && tuning.many_registers;
  if (tuning.frugal) return {tuning.coopmat ? Block{64, 32, 128} : Block{64, kFrugalLines, 64}};
  if (site.form.experts != 0) return {{128, 32, has_large_patches ? 128 : 256}, {128, 64, 256}};
  if (has_large_patches) return {{64, 64, 128}, {128, 128, 256}, {128, 128, 128}};
  if (tuning.coopmat) return {{64, 64, 128}, {128, 128, 256}};
  if (encoding_for(tuning, site.part, true) == Encoding::Bytes) return {{64, 32, 128}, {128, 64, 256}};
  return {{64, 32, 256}, {128, 64, 256}};
}

}  // namespace

ProductForm ProductForm::of(const Lowering& lowering, const Input& in, int target_pitch) {
  return {.extent = lowering[in.value].extent,
          .source = in.value,
          .source_pitch = lowering[in.value].width,
          .target_pitch = target_pitch,
          .norm = in.norm ? &*in.norm : nullptr};
}

int expert_block_lines(const Tuning& tuning, bool prefill, int lines, int experts) {
  if (!prefill) return lines >= 2 * std::max(experts, 64) ? kGemvBlockLines : 0;
  if (tuning.frugal && !tuning.coopmat) return kFrugalLines;
  return !tuning.frugal && lines > 40 * experts ? 64 : 32;
}

int most_expert_blocks(int block_lines, int lines, int experts) {
  return std::min(lines, lines / block_lines + experts);
}

bool has_integer_gemv(const Tuning& tuning, const Part& part) {
  return tuning.integer_dots && part.packing.scales != Packing::Scales::None;
}

Encoding encoding_for(const Tuning& tuning, const Part& part, bool prefill) {
  if (!tuning.half_operands) return Encoding::Floats;
  if (prefill && tuning.coopmat) return Encoding::CrossedHalves;
  return prefill && has_integer_gemv(tuning, part) ? Encoding::Bytes : Encoding::Halves;
}

std::vector<ProductKernel> gemv_kernels(const Lowering& lowering, const Part& part, int columns,
                                        const ProductForm& form) {
  const Site site{lowering, lowering.tuning, part, columns, form};
  const auto most_tokens = static_cast<int>(lowering.most_decode_rows(form.extent));
  std::vector<ProductKernel> kernels{gemv_kernel(site, 1, form.picking)};
  if (form.experts != 0 && expert_block_lines(site.tuning, false, most_tokens * form.fan, form.experts) != 0)
    kernels.push_back(gemv_kernel(site, kGemvBlockLines, Picking::ByBlocks));
  require(kernels.front().lines != 0 && kernels.back().lines != 0,
          "a product needs more than the device's {} bytes of shared memory", site.tuning.shared_bytes);
  if (form.experts != 0 || site.tuning.frugal) return kernels;
  for (int tokens = 2; tokens < 2 * std::min(most_tokens, kMostGemvLines); tokens *= 2) {
    if (const ProductKernel kernel = gemv_kernel(site, tokens, form.picking); kernel.lines != 0)
      kernels.push_back(kernel);
  }
  return kernels;
}

std::vector<ProductKernel> gemm_kernels(const Lowering& lowering, const Part& part, int columns,
                                        const ProductForm& form) {
  const Site site{lowering, lowering.tuning, part, columns, form};
  std::vector<ProductKernel> kernels;
  for (const Block& block : blocks_for(site)) kernels.push_back(gemm_kernel(site, block));
  return kernels;
}

}  // namespace sluice::vulkan
