#include "backend/vulkan/self_check.h"

#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/log.h"
#include "plan/builder.h"

namespace sluice::vulkan {
namespace {

constexpr int kTokens = 40;
constexpr Heads kHeads{.queries = 2, .kv = 1, .size = 64};
constexpr int kWidth = 96;
constexpr double kTolerance = 0.01;  // of the relative error; rounding to F16 causes less than a tenth of it

// A product and attention, on numbers that look random.
class Layer {
 public:
  Layer() {
    constexpr int kRows = (kHeads.queries + 2 * kHeads.kv) * kHeads.size;
    numbers_.resize(size_t{kTokens + kRows} * kWidth);
    uint32_t state = 1;
    for (float& number : numbers_)
      number = static_cast<float>((state = state * 1664525 + 1013904223) >> 8) / 0x1p24F - 0.5F;
    const Weight table{"table", Format::F32, kTokens, kWidth, reinterpret_cast<const std::byte*>(numbers_.data())};
    const Weight matrix{"matrix", Format::F32, kRows, kWidth, table.row(kTokens)};
    PlanBuilder plan;
    const Value qkv = plan.linear({plan.embed(table)}, {{matrix}});
    const Value mixed =
        plan.attention(plan.rope_and_store(qkv, kHeads, {{1.0F}}, plan.kv_cache(kHeads)), {.scale = 0.5F});
    const Value shown = plan.select_rows(mixed);
    plan_ = std::move(plan).finish(shown);
  }

  // Every row of a prompt.
  std::vector<float> run(Gpu& gpu, const Tuning& tuning) const {
    const std::unique_ptr<Program> program = compile_program(
        gpu, tuning, plan_, {.positions = kPageTokens, .prompt_rows = kTokens, .outputs = kTokens, .pages = {1}});
    std::vector<Token> tokens(kTokens);
    std::iota(tokens.begin(), tokens.end(), 0);
    const PageId page = 0;
    Step step{.role = Role::Prompt, .runs = {{.tokens = tokens, .page_tables = {{&page, 1}}}}};
    for (int row = 0; row < kTokens; ++row) step.outputs.push_back({.row = row, .keep_logits = true});
    program->submit(step);
    std::vector<float> all;
    for (const OutputResult& result : program->collect())
      all.insert(all.end(), result.logits.begin(), result.logits.end());
    return all;
  }

 private:
  std::vector<float> numbers_;
  Plan plan_;
};

double relative_error(const std::vector<float>& got, const std::vector<float>& expected) {
  double errors = 0;
  double squares = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    errors += std::pow(got[i] - expected[i], 2);
    squares += std::pow(expected[i], 2);
  }
  return std::sqrt(errors / squares);
}

BackendOptions without(BackendOptions options, Feature feature) {
  options.disable(feature);
  return options;
}

}  // namespace

Tuning checked_tuning(Gpu& gpu, BackendOptions options) {
  const auto tuning = [&](const BackendOptions& chosen) { return tuning_for(gpu.device.adapter(), chosen); };
  if (!options.enabled(Feature::Fp16) && !options.is_on(kTextureWeights)) return tuning(options);

  const Layer layer;
  BackendOptions plain = without(options, Feature::Fp16);
  plain.set(kTextureWeights, "off");
  const std::vector<float> expected = layer.run(gpu, tuning(plain));
  const auto passes = [&](std::string_view feature, const BackendOptions& tried) {
    try {
      const double error = relative_error(layer.run(gpu, tuning(tried)), expected);
      require(error <= kTolerance, "its results are wrong, with a relative error of {:.2g}", error);
      return true;
    } catch (const Error& fault) {
      log::warn("turning off {} on {}: {}", feature, gpu.device.adapter().properties.deviceName, fault.what());
      return false;
    }
  };

  if (options.is_on(kTextureWeights) && !passes("--texture-weights", without(options, Feature::Fp16))) {
    options.set(kTextureWeights, "off");
  }
  if (tuning(options).coopmat) {
    if (passes("coopmat", options)) return tuning(options);
    options = without(options, Feature::Coopmat);
  }
  if (options.enabled(Feature::Fp16) && !passes("fp16", options)) options = without(options, Feature::Fp16);
  return tuning(options);
}

}  // namespace sluice::vulkan
