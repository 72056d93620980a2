#include <algorithm>

#include <nlohmann/json.hpp>
#include <string>
#include "base/log.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/loading.h"
#include "cli/op_summary.h"
#include "plan/cutting.h"

namespace sluice::cli {
namespace {

KernelChoice kernels_of(const Model& model, size_t op) {
  const std::vector<KernelChoice>& kernels = model.memory().assessment.kernels;
  return op < kernels.size() ? kernels[op] : KernelChoice{};
}

const std::string& card_name(const Model& model, int op) {
  const MemoryPlan& memory = model.memory();
  return memory.cards.at(card_of(model.plan(), memory.model.limits.split, op)).name;
}

// Empty if the op's weights are all on the device.
std::string offloaded_part(const Model& model, int op) {
  const Offload& offload = model.memory().model.limits.offload;
  if (std::ranges::binary_search(offload.ops, op)) return ", in RAM";
  const auto experts = offload.experts.find(op);
  return experts == offload.experts.end() ? "" : fmt::format(", {} in RAM", experts->second.size());
}

OpSummary summarise_placed(const Model& model, int op) {
  OpSummary summary = summarise(model.plan(), model.plan().ops[op]);
  summary.detail += offloaded_part(model, op);
  return summary;
}

std::string describe_results(const ModelInfo& info) {
  const EmbeddingInfo& embedding = info.embedding.value();
  if (embedding.reranks()) return "a score for a query and a document";
  return fmt::format("vectors of {} by {} pooling, {}normalized", info.width, pooling_name(embedding.pooling),
                     embedding.normalize ? "" : "not ");
}

void print_text(const Model& model) {
  const ModelInfo& info = model.info();
  const DeviceInfo& device = model.backend().device();
  const Limits& limits = model.memory().model.limits;
  const SamplerSettings sampler = model.new_request().sampler;
  print("model     {} ({}), {:.2f} M parameters\n", info.name, info.family, static_cast<double>(info.parameters) / 1e6);
  print("shape     {} layers of width {}, vocabulary {}, trained on {} tokens\n", info.layers, info.width,
        model.plan().vocabulary(), info.trained_context);
  if (info.embedding) {
    print("gives     {}\n", describe_results(info));
  } else {
    print("sampling  --temp {} --top-k {} --top-p {} --min-p {} --repeat-penalty {}\n", sampler.temperature,
          sampler.top_k, sampler.top_p, sampler.min_p, sampler.repeat_penalty);
  }
  print("device    {} ({})\n", device.name, device.description);
  print("limits    -c {} -np {} -ub {}, {} tokens a sequence\n", model.memory().context, limits.sequences,
        limits.prompt_rows, limits.positions);
  print("memory    {}\n", model.memory().summary());
  for (const std::string& refusal : model.memory().assessment.refusals) print("refused   {}\n", refusal);

  const std::string prompt_heading = "kernel for prompts";
  const std::string generated_heading = "for generation";
  size_t prompt_width = prompt_heading.size();
  size_t generated_width = generated_heading.size();
  for (const KernelChoice& kernels : model.memory().assessment.kernels) {
    prompt_width = std::max(prompt_width, kernels.prompt.size());
    generated_width = std::max(generated_width, kernels.generated.size());
  }
  const auto row = [&](std::string_view index, const OpSummary& op, std::string_view where,
                       const KernelChoice& kernels) {
    print("{:>4}  {:14}  {:7}  {:{}}  {:{}}  {}\n", index, op.name, where, kernels.prompt, prompt_width,
          kernels.generated, generated_width, op.detail);
  };
  print("\n");
  row("", {"op", "on"}, "device", {prompt_heading, generated_heading});
  for (int op = 0; op < std::ssize(model.plan().ops); ++op) {
    row(std::to_string(op), summarise_placed(model, op), card_name(model, op), kernels_of(model, op));
  }
}

// So that 0.8 is not written as 0.800000011920929.
double shortest(float value) { return std::stod(fmt::format("{}", value)); }

nlohmann::ordered_json report_of(const Model& model) {
  const ModelInfo& info = model.info();
  const MemoryPlan& memory = model.memory();
  const MemoryUse& use = memory.assessment.memory;
  const Limits& limits = memory.model.limits;
  const std::string& device = model.backend().device().name;
  const SamplerSettings sampler = model.new_request().sampler;
  nlohmann::ordered_json report;
  report["model"] = {{"name", info.name},
                     {"family", info.family},
                     {"parameters", info.parameters},
                     {"layers", info.layers},
                     {"width", info.width},
                     {"vocabulary", model.plan().vocabulary()},
                     {"trained_context", info.trained_context}};
  if (info.embedding) {
    report["embedding"] = {{"pooling", pooling_name(info.embedding->pooling)},
                           {"normalize", info.embedding->normalize}};
  }
  report["sampling"] = {{"temperature", shortest(sampler.temperature)},
                        {"top_k", sampler.top_k},
                        {"top_p", shortest(sampler.top_p)},
                        {"min_p", shortest(sampler.min_p)},
                        {"repeat_penalty", shortest(sampler.repeat_penalty)}};
  report["device"] = device;
  report["limits"] = {{"context", memory.context},
                      {"parallel", limits.sequences},
                      {"ubatch", limits.prompt_rows},
                      {"sequence_tokens", limits.positions}};
  report["memory"] = {{"weights", use.weights},
                      {"cache", use.cache},
                      {"workspace", use.workspace},
                      {"total", use.total()},
                      {"available", memory.available - memory.driver_bytes},
                      {"driver", memory.driver_bytes},
                      {"offloaded", use.offloaded}};
  for (size_t card = 0; card < limits.split.size(); ++card) {
    report["split"].push_back({{"device", memory.cards[card].name},
                               {"layers", limits.split[card]},
                               {"total", memory.assessment.shares[card].total()},
                               {"available", memory.cards[card].budget()}});
  }
  report["refusals"] = memory.assessment.refusals;
  for (int op = 0; op < std::ssize(model.plan().ops); ++op) {
    const OpSummary summary = summarise_placed(model, op);
    const KernelChoice kernels = kernels_of(model, op);
    report["ops"].push_back({{"op", summary.name},
                             {"detail", summary.detail},
                             {"device", card_name(model, op)},
                             {"prompt_kernel", kernels.prompt},
                             {"generated_kernel", kernels.generated}});
  }
  return report;
}

}  // namespace

void execute(const InspectArguments& arguments) {
  ModelOptions options = model_options(arguments.model);
  options.with_tokenizer = false;
  const auto model = open_model(arguments.model.source, options);
  if (has_tokenizer(model->checkpoint())) {
    const Tokenizer readable(model->checkpoint());
  } else {
    log::warn("the model has no tokenizer, so only logits and bench can run it");
  }
  if (arguments.json) {
    print_json(report_of(*model));
  } else {
    print_text(*model);
  }
  model->memory().require_runnable();
}

}  // namespace sluice::cli
