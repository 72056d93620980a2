#include "setup/loading.h"

#include <algorithm>
#include <charconv>
#include <climits>
#include <cstring>

#include "backend/common/features.h"
#include "base/log.h"
#include "base/strings.h"
#include "engine/expert_profile.h"

namespace sluice {
namespace {

constexpr int kMaxThreads = 1024;

std::optional<int> to_integer(std::string_view text) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc{} && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

ExpertStages expert_stages(const std::string& name) {
  if (name == "4") return ExpertStages::Four;
  if (name == "2") return ExpertStages::Two;
  require(name == "sm86", "--expert-stages takes 4, 2 or sm86, not '{}'", name);
  return ExpertStages::Sm86;
}

BackendOptions backend_options(const ModelArguments& arguments) {
  require(arguments.threads >= -1 && arguments.threads <= kMaxThreads, "-t must be from 1 to {}, not {}", kMaxThreads,
          arguments.threads);
  BackendOptions options{.threads = std::max(0, arguments.threads),
                         .expert_stages = expert_stages(arguments.expert_stages),
                         .texture_weights = arguments.texture_weights};
  disable_features(options, arguments.disable);
  return options;
}

Format cache_format(const std::string& name) {
  for (const Format format : {Format::F16, Format::BF16, Format::Q8_0}) {
    if (to_lower_ascii(name) == to_lower_ascii(traits(format).name)) return format;
  }
  fail("the cache type {} is not supported; -ctk and -ctv each take f16, bf16 or q8_0, in any pair", name);
}

DraftOptions draft_options(const DraftArguments& arguments) {
  DraftOptions options{.source = arguments.model.empty() ? DraftOptions::Source::Lookup : DraftOptions::Source::Model,
                       .min_tokens = arguments.min_tokens};
  // In llama.cpp, --draft N is --draft-max N.
  const std::optional<int> length = to_integer(arguments.source);
  options.max_tokens = arguments.max_tokens.value_or(length.value_or(std::max(options.max_tokens, options.min_tokens)));
  if (length || arguments.source.empty()) return options;

  require(arguments.source != "mtp",
          "--draft mtp is not supported: sluice does not run a model's multi-token-prediction head; use lookup or -md");
  if (arguments.source == "none") {
    options.source = DraftOptions::Source::None;
  } else if (arguments.source == "lookup") {
    options.source = DraftOptions::Source::Lookup;
  } else {
    require(arguments.source == "model", "--draft takes none, lookup or model, not '{}'", arguments.source);
    options.source = DraftOptions::Source::Model;
  }
  if (!arguments.model.empty() && options.source != DraftOptions::Source::Model) {
    log::info("-md has no effect with --draft {}", arguments.source);
  }
  return options;
}

std::optional<int64_t> cache_ram(const ModelArguments& arguments) {
  constexpr int64_t kNoLimit = int64_t{1} << 40;
  if (!arguments.cache_ram_mib) return std::nullopt;
  const int64_t mib = *arguments.cache_ram_mib;
  require(mib >= -1, "--cache-ram must be 0 or more MiB, or -1 for no limit, not {}", mib);
  return (mib == -1 ? kNoLimit : std::min(mib, kNoLimit)) << 20;
}

// None if the choice is left to sluice.
std::optional<int> gpu_layers(const std::string& text) {
  if (text.empty() || text == "auto") return std::nullopt;
  if (text == "all") return INT_MAX;
  const std::optional<int> layers = to_integer(text);
  if (!layers) fail("-ngl takes a number, auto or all, not '{}'", text);
  return *layers < 0 ? std::nullopt : layers;
}

// llama.cpp spells them CUDA0, Vulkan1 and none.
std::string device_name(const ModelArguments& arguments) {
  const std::string& name = arguments.device;
  if (name == "none" || (name == "auto" && gpu_layers(arguments.placement.gpu_layers) == 0)) return "cpu";
  for (const auto& [theirs, ours] : {std::pair{"CUDA", "cuda"}, {"Vulkan", "vulkan"}}) {
    if (!name.starts_with(theirs)) continue;
    if (const auto index = to_integer(name.substr(std::strlen(theirs)))) return fmt::format("{}:{}", ours, *index);
  }
  return name;
}

Offload::Worker expert_worker(const std::string& name) {
  if (name == "auto") return Offload::Worker::Faster;
  if (name == "cpu") return Offload::Worker::Cpu;
  require(name == "gpu", "--host-experts takes auto, cpu or gpu, not '{}'", name);
  return Offload::Worker::Gpu;
}

Placement placement(const PlacementArguments& arguments) {
  const double percent = arguments.resident_percent.value_or(0);
  require(percent >= 0 && percent <= 100, "--resident-experts must be from 0 to 100, not {}", percent);
  require(arguments.host_expert_layers.value_or(0) >= 0, "-ncmoe must be 0 or more");
  return {.gpu_layers = gpu_layers(arguments.gpu_layers),
          .host_expert_layers = arguments.all_experts_in_host ? INT_MAX : arguments.host_expert_layers,
          .resident_percent = arguments.resident_percent,
          .profile = arguments.profile.empty() ? ExpertUsage{} : read_expert_profile(arguments.profile),
          .worker = expert_worker(arguments.worker),
          .adapts = arguments.adapts,
          .profile_to_write = arguments.profile_to_write};
}

}  // namespace

ModelOptions model_options(const ModelArguments& arguments) {
  require(arguments.context >= 0, "-c must be 0 (the default) or more, not {}", arguments.context);
  require(arguments.prompt_rows.value_or(1) >= 1, "-ub must be 1 or more");
  const int64_t vram_mib = arguments.vram_mib.value_or(0);
  require(!arguments.vram_mib || (vram_mib >= 1 && vram_mib < int64_t{1} << 40), "--vram cannot be {} MiB", vram_mib);
  return {.draft_path = arguments.draft.model,
          .device = device_name(arguments),
          .backend = backend_options(arguments),
          .key_format = cache_format(arguments.key_format),
          .value_format = cache_format(arguments.value_format),
          .sizing = {.context = arguments.context,
                     .parallel = arguments.parallel.value_or(1),
                     .unified = arguments.unified,
                     .prompt_rows = arguments.prompt_rows.value_or(0),
                     .memory_cap = vram_mib << 20,
                     .placement = placement(arguments.placement)},
          .engine = {.draft = draft_options(arguments.draft), .cache_ram = cache_ram(arguments)}};
}

std::unique_ptr<ChatCodec> open_codec(const Model& model, const ChatArguments& arguments) {
  return std::make_unique<ChatCodec>(model.tokenizer(),
                                     arguments.template_file.empty() ? find_chat_templates(model.checkpoint())
                                                                     : read_chat_template_file(arguments.template_file),
                                     ChatDefaults{arguments.template_kwargs, arguments.reasoning_budget});
}

Request new_request(const Model& model, const SamplingArguments& sampling) {
  Request request = model.new_request();
  SamplerSettings& sampler = request.sampler;
  sampler.temperature = sampling.temperature.value_or(sampler.temperature);
  sampler.top_k = sampling.top_k == -1 ? 0 : sampling.top_k.value_or(sampler.top_k);
  sampler.top_p = sampling.top_p.value_or(sampler.top_p);
  sampler.min_p = sampling.min_p.value_or(sampler.min_p);
  sampler.repeat_penalty = sampling.repeat_penalty.value_or(sampler.repeat_penalty);
  sampler.frequency_penalty = sampling.frequency_penalty.value_or(sampler.frequency_penalty);
  sampler.presence_penalty = sampling.presence_penalty.value_or(sampler.presence_penalty);
  if (const int64_t seed = sampling.seed.value_or(-1); seed != -1) sampler.seed = static_cast<uint64_t>(seed);
  request.penalty_window =
      sampling.penalty_window == -1 ? kMaxPenaltyWindow : sampling.penalty_window.value_or(request.penalty_window);
  if (sampling.ignore_eos) request.stop_tokens.clear();
  check_sampler(sampler, request.penalty_window);
  return request;
}

}  // namespace sluice
