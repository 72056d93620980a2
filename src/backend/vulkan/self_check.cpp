#include "backend/vulkan/self_check.h"

#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/half.h"
#include "base/log.h"
#include "checkpoint/blocks.h"
#include "plan/builder.h"

namespace sluice::vulkan {
namespace {

constexpr int kTokens = 40;
constexpr Heads kHeads{.queries = 2, .kv = 1, .size = 64};
constexpr int kWidth = 96;
constexpr double kTolerance = 0.02;  // of the relative error; rounding to bytes causes less than a fifth of it

// A product and attention, on numbers that look random.
class Layer {
 public:
  Layer() {
    constexpr int kRows = (kHeads.queries + 2 * kHeads.kv) * kHeads.size;
    numbers_.resize(size_t{kTokens + kRows} * kWidth);
    uint32_t state = 1;
    const auto next = [&] { return state = state * 1664525 + 1013904223; };
    for (float& number : numbers_) number = static_cast<float>(next() >> 8) / 0x1p24F - 0.5F;
    const Weight table{"table", Format::F32, kTokens, kWidth, reinterpret_cast<const std::byte*>(numbers_.data())};
    // The queries' weights are Q8_0, so that integer dot products take part. Their scales are subnormal, which a
    // driver must not flush.
    constexpr int kQueryRows = kHeads.queries * kHeads.size;
    blocks_.resize(kQueryRows * kWidth / blocks::Q8_0::kWeights);
    for (blocks::Q8_0& block : blocks_) {
      std::array<uint8_t, sizeof block> bytes{};
      for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(next() >> 24);
      block = std::bit_cast<blocks::Q8_0>(bytes);
      block.d = float_to_f16(0x1p-16F);
    }
    const Weight queries{
        "queries", Format::Q8_0, kQueryRows, kWidth, reinterpret_cast<const std::byte*>(blocks_.data()), 256};
    const Weight matrix{"matrix", Format::F32, kRows - kQueryRows, kWidth, table.row(kTokens)};
    PlanBuilder plan;
    const Value qkv = plan.linear({plan.embed(table)}, {{queries}, {matrix}});
    const Value mixed =
        plan.attention(plan.rope_and_store(qkv, kHeads, {{1.0F}}, plan.kv_cache(kHeads)), {.scale = 0.5F});
    const Value shown = plan.select_rows(mixed);
    plan_ = std::move(plan).finish(shown);
  }

  // Every row of a prompt, and its last again as a generated token.
  std::vector<float> run(Gpu& gpu, const Tuning& tuning) const {
    const std::unique_ptr<Program> program = compile_program(
        gpu, tuning, plan_, {.positions = kPageTokens, .prompt_rows = kTokens, .outputs = kTokens, .pages = {1}});
    std::vector<Token> tokens(kTokens);
    std::iota(tokens.begin(), tokens.end(), 0);
    const PageId page = 0;
    Step step{.role = Role::Prompt, .runs = {{.tokens = tokens, .page_tables = {{&page, 1}}}}};
    for (int row = 0; row < kTokens; ++row) step.outputs.push_back({.row = row, .keep_logits = true});
    std::vector<float> all;
    const auto add = [&] {
      program->submit(step);
      for (const OutputResult& result : program->collect())
        all.insert(all.end(), result.logits.begin(), result.logits.end());
    };
    add();
    step.role = Role::Generated;
    step.runs[0].position = kTokens - 1;
    step.runs[0].tokens = std::span(tokens).last(1);
    step.outputs.resize(1);
    add();
    return all;
  }

 private:
  std::vector<float> numbers_;
  std::vector<blocks::Q8_0> blocks_;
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
  if (!options.enabled(Feature::Fp16) && !tuning(options).integer_dots && !options.is_on(kTextureWeights))
    return tuning(options);

  const Layer layer;
  const auto in_floats = [](const BackendOptions& chosen) {
    return without(without(chosen, Feature::Fp16), Feature::IntDot);
  };
  BackendOptions plain = in_floats(options);
  plain.set(kTextureWeights, "off");
  const std::vector<float> expected = layer.run(gpu, tuning(plain));
  // Empty if there is none.
  const auto fault_of = [&](const BackendOptions& tried) -> std::string {
    try {
      const double error = relative_error(layer.run(gpu, tuning(tried)), expected);
      return error <= kTolerance ? "" : fmt::format("its results are wrong, with a relative error of {:.2g}", error);
    } catch (const Error& fault) {
      return fault.what();
    }
  };
  const auto passes = [&](std::string_view feature, const BackendOptions& tried) {
    const std::string fault = fault_of(tried);
    if (!fault.empty())
      log::warn("turning off {} on {}: {}", feature, gpu.device.adapter().properties.deviceName, fault);
    return fault.empty();
  };

  if (fault_of(options).empty()) return tuning(options);
  if (options.is_on(kTextureWeights) && !passes("--texture-weights", in_floats(options)))
    options.set(kTextureWeights, "off");
  if (tuning(options).coopmat && !passes("coopmat", without(options, Feature::IntDot)))
    options.disable(Feature::Coopmat);
  if (options.enabled(Feature::Fp16) && !passes("fp16", without(options, Feature::IntDot)))
    options.disable(Feature::Fp16);
  if (tuning(options).integer_dots && !passes("int-dot", options)) options.disable(Feature::IntDot);
  return tuning(options);
}

}  // namespace sluice::vulkan
