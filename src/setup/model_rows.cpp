// The options that choose a model, and say where and how it runs.

#include <algorithm>
#include <climits>
#include <cstring>

#include "backend/devices.h"
#include "engine/expert_profile.h"
#include "setup/arguments.h"
#include "setup/tensor_rules.h"

namespace sluice {
namespace {

constexpr int kMaxThreads = 1024;

// llama.cpp spells them CUDA0, Vulkan1 and none.
std::string device_name(const std::string& name) {
  if (name == "none") return "cpu";
  for (const auto& [theirs, ours] : {std::pair{"CUDA", "cuda"}, {"Vulkan", "vulkan"}}) {
    const std::string index = name.starts_with(theirs) ? name.substr(std::strlen(theirs)) : "";
    if (!index.empty()) return fmt::format("{}:{}", ours, index);
  }
  return name;
}

std::string device_names(const std::string& list) {
  std::string names;
  for (const std::string& name : split_list(list, ',')) names += (names.empty() ? "" : ",") + device_name(name);
  return names;
}

// As in llama.cpp, commas or slashes separate them.
std::vector<double> shares_of(OptionValue value) {
  std::ranges::replace(value.text, '/', ',');
  value.repeats = false;
  const auto shares = value.as<std::vector<double>>();
  const auto is_share = [](double share) { return share >= 0 && share <= 1e15; };
  require(std::ranges::all_of(shares, is_share), "{} takes numbers from 0 on, such as 3,1, and not '{}'", value.name,
          value.text);
  return shares;
}

// None if the choice is left to sluice.
std::optional<int> gpu_layers(const OptionValue& value) try {
  if (value.text == "auto") return std::nullopt;
  const int layers = value.text == "all" ? INT_MAX : value.as<int>();
  return layers < 0 ? std::nullopt : std::optional(layers);
} catch (const UsageError&) {
  if (value.text.find_first_not_of("0123456789") == std::string::npos) throw;
  fail("{} takes a number, auto or all, not '{}'", value.name, value.text);
}

OptionReader cache_format(Format& target) {
  return one_of<Format>(target,
                        {{"f16", Format::F16}, {"bf16", Format::BF16}, {"q8_0", Format::Q8_0}, {"q4_0", Format::Q4_0}});
}

void declare_cards(OptionTable& table, CardChoice& cards) {
  table
      .add("-sm,--split-mode", "none|layer", one_of<bool>(cards.may_split, {{"none", false}, {"layer", true}}),
           "Keep to one GPU, or share the layers among several (default)")
      .variable("LLAMA_ARG_SPLIT_MODE");
  const auto shares = [&](const OptionValue& value) { cards.shares = shares_of(value); };
  table.add("-ts,--tensor-split", "SHARES", shares, "Each GPU's share of the layers, such as 3,1")
      .variable("LLAMA_ARG_TENSOR_SPLIT");
  table.add("-mg,--main-gpu", "N", cards.main, "The GPU that is taken first")
      .at_least(0)
      .variable("LLAMA_ARG_MAIN_GPU");
}

void declare_memory(OptionTable& table, ModelArguments& model) {
  ModelOptions& options = model.options;
  Sizing& sizing = options.sizing;
  table.heading("Context and memory");
  table.add("-c,--ctx-size", "N", sizing.context, "Context tokens, in all sequences together")
      .at_least(0)
      .key("context")
      .variable("LLAMA_ARG_CTX_SIZE");
  if (table.find_flag("--parallel") == nullptr) {  // bench has its own, which is a list
    const auto parallel = [&](const OptionValue& value) {
      model.parallel = value.as<int>() == -1 ? std::nullopt : std::optional(value.as<int>());
    };
    table.add("-np,--parallel", "N", parallel, "Sequences that run at once; -1 is the default")
        .variable("LLAMA_ARG_N_PARALLEL");
  }
  table
      .add("--kv-unified,-kvu,!--no-kv-unified,!-no-kvu", "", sizing.unified,
           "One pool of -c tokens (default), or -c / -np each")
      .variable("LLAMA_ARG_KV_UNIFIED");
  table.add("-ub,--ubatch-size", "N", sizing.prompt_rows, "Prompt tokens a step")
      .at_least(1)
      .variable("LLAMA_ARG_UBATCH");
  table
      .add("-ctk,--cache-type-k", "f16|bf16|q8_0|q4_0", cache_format(options.key_format),
           "Format of cached keys (default f16)")
      .variable("LLAMA_ARG_CACHE_TYPE_K");
  table.add("-ctv,--cache-type-v", "f16|bf16|q8_0|q4_0", cache_format(options.value_format), "Format of cached values")
      .variable("LLAMA_ARG_CACHE_TYPE_V");
  const auto vram = [&](const OptionValue& value) { sizing.memory_cap = mebibytes(value, 1); };
  table.add("--vram", "MIB", vram, "A cap on device memory").key("vram_mib");
}

void declare_cache(OptionTable& table, EngineOptions& engine) {
  const auto ram = [&](const OptionValue& value) { engine.cache_ram = mebibytes(value, -1); };
  table.add("--cache-ram,-cram", "MIB", ram, "RAM for conversations that leave the device: 0 none, -1 no limit")
      .key("cache_ram_mib")
      .variable("LLAMA_ARG_CACHE_RAM");
  table.add("--cache-dir,--slot-save-path", "DIR", engine.cache_dir, "Keep conversations on disk, across restarts")
      .variable("LLAMA_ARG_SLOT_SAVE_PATH");
  const auto disk = [&](const OptionValue& value) { engine.cache_disk = mebibytes(value, -1); };
  table.add("--cache-disk", "MIB", disk, "The most that they take there: -1 no limit (default 32768)");
}

void declare_placement(OptionTable& table, ModelArguments& model) {
  using Worker = Offload::Worker;
  Placement& placement = model.options.sizing.placement;
  table.heading("Weights in RAM (by default, as few as make the model fit)");
  const auto layers = [&](const OptionValue& value) { placement.gpu_layers = gpu_layers(value); };
  table.add("-ngl,--n-gpu-layers,--gpu-layers", "N", layers, "Layers on the GPU; 0 runs on the CPU")
      .variable("LLAMA_ARG_N_GPU_LAYERS");
  table.add("--cpu-moe,-cmoe", "", model.all_experts_in_host, "Keep all experts in RAM").variable("LLAMA_ARG_CPU_MOE");
  table.add("-ncmoe,--n-cpu-moe", "N", placement.host_expert_layers, "Keep the experts of the first N layers in RAM")
      .at_least(0)
      .key("cpu_moe_layers")
      .variable("LLAMA_ARG_N_CPU_MOE");
  table.add("-ot,--override-tensor", "PATTERN=CPU", tensor_rules(placement), "Keep the experts with such names in RAM")
      .variable("LLAMA_ARG_OVERRIDE_TENSOR");
  table.add("--resident-experts", "PERCENT", placement.resident_percent, "Experts on the GPU").at_least(0).at_most(100);
  const auto profile = [&](const OptionValue& value) {
    placement.profile = value.text.empty() ? ExpertUsage{} : read_expert_profile(value.text);
  };
  table.add("--expert-profile", "FILE", profile, "Keep the most used experts on the GPU");
  table.add("--save-expert-profile", "FILE", placement.profile_to_write, "Write such a profile of this run");
  table.add("--adapt-experts,!--no-adapt-experts", "", placement.adapts,
            "Keep the experts in demand on the GPU (default)");
  table.add("--host-experts", "auto|cpu|gpu",
            one_of<Worker>(placement.worker, {{"auto", Worker::Faster}, {"cpu", Worker::Cpu}, {"gpu", Worker::Gpu}}),
            "Who computes the weights in RAM (auto: both at once)");
}

void declare_vision(OptionTable& table, VisionOptions& vision) {
  table.heading("Images");
  table.add("--mmproj,-mm", "FILE", vision.mmproj, "The image encoder of a GGUF model; -hf finds it")
      .variable("LLAMA_ARG_MMPROJ");
  table.add("--mmproj-auto,!--no-mmproj,!--no-mmproj-auto", "", vision.enabled, "Load the image encoder (default)")
      .variable("LLAMA_ARG_MMPROJ_AUTO");
  table.add("--mmproj-offload,!--no-mmproj-offload", "", vision.offload, "Keep its weights on the GPU (default)")
      .variable("LLAMA_ARG_MMPROJ_OFFLOAD");
  // For llama.cpp, -1 is the model's own.
  const auto tokens = [](int& target) {
    return [&target](const OptionValue& value) { target = std::max(0, value.as<int>()); };
  };
  table.add("--image-min-tokens", "N", tokens(vision.min_tokens), "The fewest tokens that an image becomes")
      .at_least(-1)
      .variable("LLAMA_ARG_IMAGE_MIN_TOKENS");
  table.add("--image-max-tokens", "N", tokens(vision.max_tokens), "The most")
      .at_least(-1)
      .variable("LLAMA_ARG_IMAGE_MAX_TOKENS");
}

void declare_embedding(OptionTable& table, EmbeddingOptions& embedding) {
  table.heading("Embeddings and reranking (the model's files normally tell)");
  table.add("--embeddings,--embedding", "", embedding.required, "The model must give vectors or scores")
      .variable("LLAMA_ARG_EMBEDDINGS");
  const auto reranking = [&](const OptionValue& value) {
    if (value.as<bool>()) embedding.pooling = Pooling::Rank;
  };
  table.add("--reranking,--rerank", "", reranking, "The same as --pooling rank").variable("LLAMA_ARG_RERANKING");
  table
      .add("--pooling", "mean|cls|last|rank",
           one_of<std::optional<Pooling>>(
               embedding.pooling,
               {{"mean", Pooling::Mean}, {"cls", Pooling::First}, {"last", Pooling::Last}, {"rank", Pooling::Rank}}),
           "How a text's tokens become one result")
      .variable("LLAMA_ARG_POOLING");
  table.add("--embd-normalize", "2|-1", one_of<std::optional<bool>>(embedding.normalize, {{"2", true}, {"-1", false}}),
            "Scale vectors to length 1, or do not");
}

}  // namespace

void declare(OptionTable& table, hub::PullOptions& hub) {
  table.add("-hff,--hf-file", "NAME", hub.file, "The GGUF file of the repository, in place of :QUANT")
      .variable("LLAMA_ARG_HF_FILE");
  table.add("-hft,--hf-token", "TOKEN", hub.token, "For a private or gated model, in place of HF_TOKEN");
  table.add("--offline", "", hub.offline, "Use the hub's cache alone").variable("LLAMA_ARG_OFFLINE");
}

void declare(OptionTable& table, ModelSource& source) {
  table.heading("Model");
  table.add("-m,--model", "PATH", source.path, "A GGUF file or a Hugging Face model folder")
      .key("path")
      .variable("LLAMA_ARG_MODEL");
  table.add("-hf,-hfr,--hf-repo", "REPO[:QUANT]", source.repository, "The same from the hub")
      .excludes("--model")
      .key("repository")
      .variable("LLAMA_ARG_HF_REPO");
  declare(table, source.hub);
}

void declare(OptionTable& table, std::string& device, BackendOptions& backend) {
  table.heading("Device");
  const auto names = [&](const OptionValue& value) { device = device_names(value.text); };
  table.add("--device,-dev", "NAMES", names, "auto (default), cpu, cuda[:N] or vulkan[:N], or several: cuda:0,cuda:1")
      .offers("auto|cpu|cuda|vulkan")
      .variable("LLAMA_ARG_DEVICE");
  const auto threads = [&](const OptionValue& value) { backend.threads = std::max(0, value.as<int>()); };
  table.add("-t,--threads", "N", threads, "CPU threads")
      .at_least(-1)
      .at_most(kMaxThreads)
      .variable("LLAMA_ARG_THREADS");
  const auto disable = [&](const OptionValue& value) { disable_features(backend, value.text); };
  table.add("--disable", "LIST", disable, "Back-end features to turn off").variable("SLUICE_DISABLE");
  for (const BackendSetting& setting : backend_settings()) {
    const auto read = [&backend, setting](const OptionValue& value) {
      if (setting.values.empty()) return backend.set(setting, value.as<bool>() ? "on" : "off");
      const std::vector<std::string> values = split_list(setting.values, '|');
      backend.set(setting, values[index_among(value, values)]);
    };
    table.add(fmt::format("--{}", setting.name), std::string(setting.values), read, std::string(setting.help));
  }
}

void declare(OptionTable& table, ModelArguments& model) {
  declare(table, model.source);
  declare(table, model.options.device, model.options.backend);
  declare_cards(table, model.options.sizing.cards);
  declare_memory(table, model);
  declare_cache(table, model.options.engine);
  declare_placement(table, model);
  declare(table, model.options.overrides);
  declare_drafting(table, model.draft);
  table
      .add("-hfd,-hfrd,--hf-repo-draft,--spec-draft-hf", "REPO[:QUANT]", model.source.draft_repository,
           "A draft model from the hub")
      .excludes("--model-draft")
      .variable("LLAMA_ARG_SPEC_DRAFT_HF_REPO");
  declare_vision(table, model.options.vision);
  declare_embedding(table, model.options.embedding);
}

}  // namespace sluice
