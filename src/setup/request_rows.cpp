// The options that shape each reply.

#include <memory>
#include <nlohmann/json.hpp>

#include "setup/arguments.h"

namespace sluice {
namespace {

// 15043+1 or 15043-inf, as llama.cpp spells one.
LogitBias logit_bias(const std::string& name, const std::string& text) {
  const size_t sign = text.find_first_of("+-");
  if (sign == 0 || sign == std::string::npos) {
    throw UsageError(fmt::format("{} takes a token id, a sign and a bias, such as 15043-1.5, not '{}'", name, text));
  }
  return {OptionValue{name, text.substr(0, sign)}.as<int>(), OptionValue{name, text.substr(sign)}.as<float>()};
}

// As a shell leaves it: the two characters \n stand for a line break, and likewise \r, \t, \\, \' and \".
std::string without_escapes(std::string_view text) {
  constexpr std::string_view kLetters = "nrt\\'\"";
  constexpr std::string_view kMeanings = "\n\r\t\\'\"";
  std::string plain;
  for (size_t at = 0; at < text.size(); ++at) {
    const size_t escape = text[at] == '\\' && at + 1 < text.size() ? kLetters.find(text[at + 1]) : kLetters.npos;
    if (escape != kLetters.npos) ++at;
    plain += escape == kLetters.npos ? text[at] : kMeanings[escape];
  }
  return plain;
}

void declare_dry(OptionTable& table, DrySettings& dry) {
  table.add("--dry-multiplier", "X", dry.multiplier, "DRY's penalty for carrying on a repeat (default 0: off)");
  table.add("--dry-base", "X", dry.base, "Its growth with each further token (default 1.75)");
  table.add("--dry-allowed-length", "N", dry.allowed_length, "The longest repeat that is free (default 2)");
  table.add("--dry-penalty-last-n", "N", dry.window, "Tokens that DRY searches; -1 all (default 64)");
  const auto breaker = [&](const OptionValue& value) {
    if (!value.repeats || value.text == "none") dry.breakers.clear();
    if (value.text != "none") dry.breakers.push_back(without_escapes(value.text));
  };
  table.add("--dry-sequence-breaker", "TEXT", breaker, "Ends a repeat; give it once for each text, or none");
}

void declare_reasoning(OptionTable& table, ChatDefaults& defaults) {
  using Place = ReasoningPlace;
  const auto thinking = [&](const OptionValue& value) {
    defaults.thinking = value.text == "auto" || value.text == "-1" ? std::nullopt : std::optional(value.as<bool>());
  };
  table
      .add("--reasoning,-rea", "[on|off|auto]", thinking, "Whether the model reasons (default: as its template has it)")
      .variable("LLAMA_ARG_REASONING");
  const auto effort = [&](const OptionValue& value) {
    index_among(value, {"default", "none", "minimal", "low", "medium", "high", "xhigh", "max"});
    defaults.reasoning_effort = parse_reasoning_effort(to_lower_ascii(value.text));
  };
  table.add("--reasoning-effort", "LEVEL", effort, "How much, from none to max")
      .offers("none|minimal|low|medium|high|xhigh|max")
      .variable("LLAMA_ARG_REASONING_EFFORT");
  table.add("--reasoning-budget", "N", defaults.reasoning_budget, "Tokens of reasoning: 0 none, -1 no limit (default)")
      .variable("LLAMA_ARG_THINK_BUDGET");
  table
      .add("--reasoning-budget-message", "TEXT", defaults.reasoning_budget_message,
           "Ends reasoning that runs out of them")
      .variable("LLAMA_ARG_THINK_BUDGET_MESSAGE");
  table
      .add("--reasoning-preserve,!--no-reasoning-preserve", "", defaults.preserve_reasoning,
           "Show the model its reasoning of earlier turns")
      .variable("LLAMA_ARG_REASONING_PRESERVE");
  table
      .add("--reasoning-format", "auto|deepseek|none|deepseek-legacy",
           one_of<Place>(defaults.reasoning_place, {{"auto", Place::Apart},
                                                    {"deepseek", Place::Apart},
                                                    {"none", Place::Content},
                                                    {"deepseek-legacy", Place::Both}}),
           "none puts reasoning in the content, and deepseek-legacy there too")
      .variable("LLAMA_ARG_THINK");
}

std::string joined_objects(const std::string& earlier, const OptionValue& value) {
  auto joined = nlohmann::ordered_json::parse(earlier, nullptr, false);
  const auto later = nlohmann::ordered_json::parse(value.text, nullptr, false);
  require(joined.is_object() && later.is_object(), "each {} must be a JSON object", value.name);
  joined.update(later);
  return joined.dump();
}

}  // namespace

// Ranges are checked by check_sampler, which the server's requests pass through too.
void declare(OptionTable& table, Request& request) {
  SamplerSettings& sampler = request.sampler;
  table.heading("Sampling (defaults come from the model)");
  table.add("--temp,--temperature", "X", sampler.temperature, "0 always takes the likeliest token")
      .variable("LLAMA_ARG_TEMPERATURE");
  const auto top_k = [&](const OptionValue& value) { sampler.top_k = value.as<int>() == -1 ? 0 : value.as<int>(); };
  table.add("--top-k", "N", top_k, "Keep the N likeliest tokens; 0 keeps all").variable("LLAMA_ARG_TOP_K");
  table.add("--top-p", "X", sampler.top_p, "Keep the likeliest tokens that hold X of the probability")
      .variable("LLAMA_ARG_TOP_P");
  table.add("--min-p", "X", sampler.min_p, "Keep tokens at least X times as likely as the best")
      .variable("LLAMA_ARG_MIN_P");
  table.add("--repeat-penalty", "X", sampler.repeat_penalty, "Divides the logits of recent tokens")
      .variable("LLAMA_ARG_REPEAT_PENALTY");
  table.add("--frequency-penalty", "X", sampler.frequency_penalty, "Subtracted for each recent occurrence")
      .variable("LLAMA_ARG_FREQUENCY_PENALTY");
  table.add("--presence-penalty", "X", sampler.presence_penalty, "Subtracted once from recent tokens")
      .variable("LLAMA_ARG_PRESENCE_PENALTY");
  table.add("--repeat-last-n", "N", request.penalty_window, "Tokens that count as recent; -1 all (default 64)");
  table.add("--top-n-sigma,--top-nsigma", "X", sampler.top_n_sigma,
            "Keep logits within X standard deviations of the best");
  table.add("--typical-p,--typical", "X", sampler.typical_p,
            "Keep the most typical tokens that hold X of the probability");
  table.add("--xtc-probability", "X", sampler.xtc_probability, "How often XTC drops the likeliest tokens");
  table.add("--xtc-threshold", "X", sampler.xtc_threshold, "The probability from which XTC drops one (default 0.1)");
  declare_dry(table, request.dry);
  const auto biases = [&](const OptionValue& value) {
    for (const std::string& item : split_list(value.text, ',')) request.biases.push_back(logit_bias(value.name, item));
  };
  table.add("-l,--logit-bias", "ID+BIAS", biases, "Added to a token's logit; ID-inf bans it");
  const auto seed = [&sampler, random = sampler.seed](const OptionValue& value) {
    sampler.seed = value.as<int64_t>() == -1 ? random : static_cast<uint64_t>(value.as<int64_t>());
  };
  table.add("-s,--seed", "N", seed, "The same seed gives the same reply (default: random)");
  const auto ignore_eos = [&request, ends = request.stop_tokens](const OptionValue& value) {
    request.stop_tokens = value.as<bool>() ? std::vector<Token>() : ends;
  };
  table.add("--ignore-eos", "", ignore_eos, "Go on past the end of the reply");
  table
      .add("--cache-prompt,!--no-cache-prompt", "", request.reuse_cache,
           "Reuse what earlier prompts computed (default)")
      .variable("LLAMA_ARG_CACHE_PROMPT");
}

void declare(OptionTable& table, SamplingArguments& sampling) {
  const auto trial = std::make_shared<Request>();  // so that a value of the wrong type fails before a model is opened
  OptionTable request_table;
  declare(request_table, *trial);
  for (Option row : request_table.rows()) {
    const std::string key = row.names.front().substr(row.names.front().find_first_not_of('-'));
    row.read = [&sampling, trial, key, read = row.read](const OptionValue& value) {
      read(value);
      sampling.settings.push_back({key, value.text});
    };
    table.add(std::move(row));
  }
}

void declare(OptionTable& table, ChatArguments& chat) {
  ChatDefaults& defaults = chat.defaults;
  table.heading("Chat");
  table.add("--chat-template-file", "FILE", chat.template_file, "A Jinja template in place of the model's")
      .variable("LLAMA_ARG_CHAT_TEMPLATE_FILE");
  const auto kwargs = [&all = defaults.template_kwargs](const OptionValue& value) {
    all = value.repeats ? joined_objects(all, value) : value.text;
  };
  table.add("--chat-template-kwargs", "JSON", kwargs, "Variables for the template")
      .variable("LLAMA_ARG_CHAT_TEMPLATE_KWARGS");
  const auto source = [&](const OptionValue& value) {
    chat.templates = value.text.empty() ? std::nullopt : std::optional(read_chat_template(value.text));
  };
  table.add("--chat-template", "JINJA", source, "The template itself, or chatml")
      .offers("chatml")
      .excludes("--chat-template-file")
      .variable("LLAMA_ARG_CHAT_TEMPLATE");
  declare_reasoning(table, defaults);
}

}  // namespace sluice
