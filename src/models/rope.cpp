#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "models/vision/tower.h"

namespace sluice::models {
namespace {

constexpr int kMaxPositions = std::numeric_limits<int>::max();
constexpr int kDefaultContext = 2048;
constexpr double kTurn = 2 * std::numbers::pi;

int stated_context(Reader& model) { return model.count("context_length", kMaxPositions, kDefaultContext); }

int original_context(Reader& model) {
  return model.count("rope.scaling.original_context_length", kMaxPositions, stated_context(model));
}

// GGUF files from before the type had a key are scaled linearly.
std::string scaling_type(Reader& model) { return model.get<std::string>("rope.scaling.type", "linear"); }

// Between a pair's own frequency (kept = 1) and that frequency slowed by `factor` (kept = 0).
double blend(double frequency, double factor, double kept) {
  return std::lerp(frequency / factor, frequency, std::clamp(kept, 0.0, 1.0));
}

void scale_linearly(Reader& model, std::vector<double>& frequencies) {
  const char* key = model.mentions("rope.scale_linear") ? "rope.scale_linear" : "rope.scaling.factor";
  const double factor = model.positive_or_none(key);
  if (factor == 0) return;
  for (double& frequency : frequencies) frequency /= factor;
}

// Pairs that turn often within the original context are kept, those that turn seldom are slowed.
void scale_as_llama3(Reader& model, std::vector<double>& frequencies) {
  const double factor = model.positive("rope.scaling.factor");
  const double few = model.positive("rope.scaling.low_freq_factor");
  const double many = model.positive("rope.scaling.high_freq_factor");
  if (many < few) model.refuse("rope.scaling.high_freq_factor", "it must not be below low_freq_factor");
  const double context = original_context(model);
  for (double& frequency : frequencies) {
    const double turns = context * frequency / kTurn;
    frequency = blend(frequency, factor, turns >= many ? 1 : (turns - few) / (many - few));
  }
}

double yarn_factor(Reader& model) {
  const double implied = static_cast<double>(stated_context(model)) / original_context(model);
  return model.positive("rope.scaling.factor", static_cast<float>(implied));
}

// The same idea as Llama 3's, but the ramp is linear in the pair's index (arXiv 2309.00071).
void scale_as_yarn(Reader& model, double base, bool rounds_ramp, std::vector<double>& frequencies) {
  const double factor = yarn_factor(model);
  const auto pairs = static_cast<double>(frequencies.size());
  const auto pair_that_turns = [&](double turns) {
    return pairs * std::log(original_context(model) / (turns * kTurn)) / std::log(base);
  };
  double first = pair_that_turns(model.positive("rope.scaling.yarn_beta_fast", 32));
  double last = pair_that_turns(model.positive("rope.scaling.yarn_beta_slow", 1));
  if (model.get<bool>("rope.scaling.yarn_truncate", rounds_ramp)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double ramp = last == first ? 0.001 : last - first;
  for (size_t i = 0; i < frequencies.size(); ++i) {
    frequencies[i] = blend(frequencies[i], factor, 1 - (static_cast<double>(i) - first) / ramp);
  }
}

float yarn_magnitude(Reader& model) {
  const double growth = 0.1 * std::log(std::max(yarn_factor(model), 1.0));
  const double mscale = model.get<float>("rope.scaling.mscale", 0);
  const double all_dimensions = model.get<float>("rope.scaling.mscale_all_dim", 0);
  const double magnitude =
      mscale > 0 && all_dimensions > 0 ? (1 + mscale * growth) / (1 + all_dimensions * growth) : 1 + growth;
  // Neither transformers nor llama.cpp reads these two, which some configs have and converters copy.
  model.ignore("rope.scaling.yarn_attn_factor");
  model.ignore("rope.scaling.yarn_ext_factor");
  return model.positive("rope.scaling.attention_factor", static_cast<float>(magnitude));
}

// GGUF files carry Llama 3's scaling in this form.
void divide_by_stored_factors(Reader& model, std::vector<double>& frequencies) {
  const std::vector<float> divisors = model.top().vector("rope_freqs");
  require(divisors.size() == frequencies.size(), "weight rope_freqs.weight has {} values, but RoPE turns {} pairs",
          divisors.size(), frequencies.size());
  for (size_t i = 0; i < frequencies.size(); ++i) frequencies[i] /= divisors[i];
}

double read_base(Reader& model, std::string_view key, float fallback) {
  const double base = model.get<float>(key, fallback);
  if (base <= 1) model.refuse(key, "it must be above 1");
  return base;
}

std::vector<double> plain_frequencies(double base, int rotated) {
  require(rotated % 2 == 0, "RoPE turns pairs, so it cannot turn {} elements of a head", rotated);
  std::vector<double> frequencies(rotated / 2);
  for (int i = 0; i < rotated / 2; ++i) frequencies[i] = std::pow(base, -2.0 * i / rotated);
  return frequencies;
}

// The pairs take position, row and column in turn, until the last two have had their counts (arXiv 2511.21631).
std::vector<Rope::Axis> read_axes(Reader& model, int pairs) {
  const char* key = model.is_folder() ? "rope.scaling.mrope_section" : "rope.dimension_sections";
  const bool is_qwen3_vl = model.architecture().starts_with("qwen3vl");
  const auto sections = model.get(key, is_qwen3_vl ? std::vector{24, 20, 20} : std::vector{11, 11, 10});
  if (sections.size() < 3) model.refuse(key, "it must count the pairs of three axes");
  std::vector<Rope::Axis> axes(pairs, Rope::Axis::Position);
  for (int pair = 0; pair < pairs; ++pair) {
    if (pair / 3 < sections[pair % 3]) axes[pair] = static_cast<Rope::Axis>(pair % 3);
  }
  return axes;
}

}  // namespace

Rope read_rope(Reader& model, const Heads& heads, Rope::Pairing pairing, const RopeConventions& conventions) {
  const std::string type = scaling_type(model);
  const double share = model.positive("rope.partial_rotary_factor", 1);
  if (share > 1 || (share < 1 && !conventions.may_be_partial && type != "proportional")) {
    model.refuse("rope.partial_rotary_factor", "this family turns whole heads");
  }
  const auto turning = static_cast<int>(heads.size * share);
  const int rotated = model.count("rope.dimension_count", heads.size, type == "proportional" ? heads.size : turning);
  const double base = read_base(model, "rope.freq_base", conventions.base);
  std::vector<double> frequencies = plain_frequencies(base, rotated);
  if (model.top().has("rope_freqs")) divide_by_stored_factors(model, frequencies);

  Rope rope{.pairing = pairing, .magnitude = model.positive("rope.scaling.attn_factor", 1)};
  if (type == "linear") {
    scale_linearly(model, frequencies);
  } else if (type == "proportional") {
    scale_linearly(model, frequencies);
    std::fill(frequencies.begin() + std::min(turning, rotated) / 2, frequencies.end(), 0);
  } else if (type == "llama3") {
    scale_as_llama3(model, frequencies);
  } else if (type == "yarn") {
    scale_as_yarn(model, base, conventions.rounds_yarn_ramp, frequencies);
    rope.magnitude *= yarn_magnitude(model);
  } else if (type != "none" && type != "default") {
    model.refuse("rope.scaling.type", "sluice implements linear, llama3, proportional and yarn RoPE scaling");
  }
  if (model.tower() != nullptr && model.tower()->traits().has_axes) rope.axes = read_axes(model, rotated / 2);
  require(type == "yarn" || type == "llama3" ||
              !model.checkpoint().overrides().of_family.contains("rope.scaling.original_context_length"),
          "--yarn-orig-ctx needs --rope-scaling yarn");
  // Files give these whatever the type.
  stated_context(model);
  model.ignore("rope.scaling.original_context_length");
  model.ignore("rope.scaling.factor");
  model.ignore("rope.scaling.finetuned");

  for (const double frequency : frequencies) {
    require(frequency >= 0 && frequency <= std::numeric_limits<float>::max(),
            "the model's RoPE scaling gives a frequency of {:g}", frequency);
    rope.frequencies.push_back(static_cast<float>(frequency));
  }
  return rope;
}

Rope read_sliding_rope(Reader& model, const Heads& heads) {
  const int rotated = model.count("rope.dimension_count_swa", heads.size, heads.size);
  const std::vector<double> frequencies =
      plain_frequencies(read_base(model, "rope.freq_base_swa", RopeConventions{}.base), rotated);
  return {.frequencies = {frequencies.begin(), frequencies.end()}};
}

int trained_context(Reader& model) {
  const int stated = stated_context(model);
  if (scaling_type(model) != "yarn") return stated;
  // Qwen's instructions for long contexts add the scaling, and leave the stated length as it was.
  return static_cast<int>(std::clamp<double>(original_context(model) * yarn_factor(model), stated, kMaxPositions));
}

}  // namespace sluice::models
