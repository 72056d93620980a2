#include <algorithm>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/loading.h"
#include "cli/op_summary.h"

namespace sluice::cli {
namespace {

KernelChoice kernels_of(const Model& model, size_t op) {
  const std::vector<KernelChoice>& kernels = model.memory().assessment.kernels;
  return op < kernels.size() ? kernels[op] : KernelChoice{};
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
    row(std::to_string(op), summarise_placed(model, op), device.name, kernels_of(model, op));
  }
}

void print_json(const Model& model) {
  const ModelInfo& info = model.info();
  const MemoryPlan& memory = model.memory();
  const MemoryUse& use = memory.assessment.memory;
  const Limits& limits = memory.model.limits;
  const std::string device = json_string(model.backend().device().name);
  const SamplerSettings sampler = model.new_request().sampler;
  print(R"({{"model": {{"name": {}, "family": {}, "parameters": {}, "layers": {}, "width": {}, "vocabulary": {}, )"
        R"("trained_context": {}}}, )",
        json_string(info.name), json_string(info.family), info.parameters, info.layers, info.width,
        model.plan().vocabulary(), info.trained_context);
  if (info.embedding) {
    print(R"("embedding": {{"pooling": "{}", "normalize": {}}}, )", pooling_name(info.embedding->pooling),
          info.embedding->normalize);
  }
  print(R"("sampling": {{"temperature": {}, "top_k": {}, "top_p": {}, "min_p": {}, "repeat_penalty": {}}}, )",
        sampler.temperature, sampler.top_k, sampler.top_p, sampler.min_p, sampler.repeat_penalty);
  print(R"("device": {}, "limits": {{"context": {}, "parallel": {}, "ubatch": {}, "sequence_tokens": {}}}, )", device,
        memory.context, limits.sequences, limits.prompt_rows, limits.positions);
  print(R"("memory": {{"weights": {}, "cache": {}, "workspace": {}, "total": {}, "available": {}, )"
        R"("driver": {}, "offloaded": {}}}, "refusals": [{}], )",
        use.weights, use.cache, use.workspace, use.total(), memory.available - memory.driver_bytes, memory.driver_bytes,
        use.offloaded, join(memory.assessment.refusals, json_string));
  const auto show_op = [&](const Op& op) {
    const auto index = static_cast<int>(&op - model.plan().ops.data());
    const OpSummary summary = summarise_placed(model, index);
    const KernelChoice kernels = kernels_of(model, index);
    return fmt::format(R"({{"op": "{}", "detail": {}, "device": {}, "prompt_kernel": {}, "generated_kernel": {}}})",
                       summary.name, json_string(summary.detail), device, json_string(kernels.prompt),
                       json_string(kernels.generated));
  };
  print("\"ops\": [{}]}}\n", join(model.plan().ops, show_op));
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
  (arguments.json ? print_json : print_text)(*model);
  model->memory().require_runnable();
}

}  // namespace sluice::cli
