#include "setup/loading.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "base/log.h"
#include "engine/images.h"

namespace sluice {
namespace {

constexpr const char* kBareTemplate = "{% for message in messages %}{{ message.content }}{% endfor %}";

ChatTemplates chat_templates(const Model& model, const ChatArguments& arguments) {
  if (arguments.templates) return *arguments.templates;
  if (!arguments.template_file.empty()) return read_chat_template_file(arguments.template_file);
  return find_chat_templates(model.checkpoint());
}

bool is_given(const ChatArguments& chat) {
  const ChatDefaults& defaults = chat.defaults;
  return chat.templates || !chat.template_file.empty() || !defaults.template_kwargs.empty() || defaults.thinking ||
         defaults.reasoning_effort || defaults.reasoning_budget >= 0 || !defaults.reasoning_budget_message.empty() ||
         defaults.preserve_reasoning || defaults.reasoning_place != ReasoningPlace::Apart;
}

}  // namespace

ModelOptions model_options(const ModelArguments& arguments) {
  ModelOptions options = arguments.options;
  options.sizing.parallel = arguments.parallel.value_or(1);
  options.embedding.parallel = arguments.parallel.value_or(options.embedding.parallel);
  Placement& placement = options.sizing.placement;
  if (arguments.all_experts_in_host) placement.host_expert_layers = INT_MAX;
  if (options.device == "auto" && placement.gpu_layers == 0) options.device = "cpu";
  if (!options.vision.enabled && !options.vision.mmproj.empty()) log::info("--mmproj has no effect with --no-mmproj");
  const Settings::Entries& rope = options.overrides.of_family;
  const auto scaling = rope.find("rope.scaling.type");
  if (scaling != rope.end() && scaling->second == Settings::Entry(std::string("none")) &&
      rope.contains("rope.scaling.factor"))
    log::info("--rope-scale has no effect with --rope-scaling none");
  options.draft_path = arguments.draft.model;
  options.engine.draft = draft_options(arguments.draft, arguments.names_draft_file());
  return options;
}

std::unique_ptr<ChatCodec> open_codec(const Model& model, const ChatArguments& arguments) {
  // It holds no conversation, so the lack of a template is no cause for a warning.
  if (model.info().embedding) {
    if (is_given(arguments)) log::info("the chat flags have no effect: the model generates no text");
    return std::make_unique<ChatCodec>(model.tokenizer(), ChatTemplates{kBareTemplate}, ChatDefaults{});
  }
  ChatTemplates templates = chat_templates(model, arguments);
  if (const ImageProcessor* images = model.image_processor()) templates.image_placeholder = images->placeholder();
  return std::make_unique<ChatCodec>(model.tokenizer(), std::move(templates), arguments.defaults);
}

Request new_request(const Model& model, const SamplingArguments& sampling) {
  Request request = model.new_request();
  OptionTable table;
  declare(table, request);
  table.take_settings(sampling.settings);
  table.apply();
  check_sampler(request.sampler, request.penalty_window);
  request.dry.check();
  return request;
}

}  // namespace sluice
