#include "setup/loading.h"

#include <algorithm>
#include <charconv>
#include <climits>

#include "base/log.h"

namespace sluice {
namespace {

constexpr const char* kBareTemplate = "{% for message in messages %}{{ message.content }}{% endfor %}";

std::optional<int> to_integer(std::string_view text) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc{} && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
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

}  // namespace

ModelOptions model_options(const ModelArguments& arguments) {
  ModelOptions options = arguments.options;
  options.sizing.parallel = arguments.parallel.value_or(1);
  options.embedding.parallel = arguments.parallel.value_or(options.embedding.parallel);
  Placement& placement = options.sizing.placement;
  if (arguments.all_experts_in_host) placement.host_expert_layers = INT_MAX;
  if (options.device == "auto" && placement.gpu_layers == 0) options.device = "cpu";
  options.draft_path = arguments.draft.model;
  options.engine.draft = draft_options(arguments.draft);
  return options;
}

std::unique_ptr<ChatCodec> open_codec(const Model& model, const ChatArguments& arguments) {
  // It holds no conversation, so the lack of a template is no cause for a warning.
  if (model.info().embedding)
    return std::make_unique<ChatCodec>(model.tokenizer(), ChatTemplates{kBareTemplate}, ChatDefaults{});
  return std::make_unique<ChatCodec>(model.tokenizer(),
                                     arguments.template_file.empty() ? find_chat_templates(model.checkpoint())
                                                                     : read_chat_template_file(arguments.template_file),
                                     arguments.defaults);
}

Request new_request(const Model& model, const SamplingArguments& sampling) {
  Request request = model.new_request();
  OptionTable table;
  declare(table, request);
  table.take_settings(sampling.settings);
  table.apply();
  check_sampler(request.sampler, request.penalty_window);
  return request;
}

}  // namespace sluice
