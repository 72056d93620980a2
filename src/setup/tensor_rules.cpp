#include "setup/tensor_rules.h"

#include <array>
#include <memory>
#include <regex>
#include <set>

namespace sluice {
namespace {

// The rules are tried on the usual names, so that they are checked before a model is fetched.
constexpr int kMaxLayers = 256;
constexpr std::array kExpertNames = {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps", "ffn_gate_up_exps"};
constexpr std::array kDenseNames = {"attn_q",         "attn_k",       "attn_v",        "attn_qkv", "attn_output",
                                    "ssm_out",        "ffn_gate",     "ffn_up",        "ffn_down", "ffn_gate_inp",
                                    "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"};
// These are the first to leave a device that is short of room, with a rule or without.
constexpr std::array kTableNames = {"token_embd.weight", "per_layer_token_embd.weight"};

struct Rule {
  std::string text;
  std::regex pattern;
  bool to_host = false;
  bool has_matched = false;
};

Rule parse_rule(const std::string& flag, const std::string& text) try {
  const size_t equals = text.rfind('=');
  if (equals == std::string::npos) throw UsageError(fmt::format("{} takes PATTERN=CPU, not '{}'", flag, text));
  const std::string place = text.substr(equals + 1);
  const bool to_host = place.starts_with("CPU") || place.ends_with("_Host");
  require(to_host || place == "CUDA0" || place == "Vulkan0",
          "{} cannot place weights on {}: cards take whole layers, which -ts shares out", flag, place);
  return {text, std::regex(text.substr(0, equals)), to_host};
} catch (const std::regex_error&) {
  throw UsageError(fmt::format("{} has a broken regular expression in '{}'", flag, text));
}

// Null if the weight stays on the device.
const Rule* rule_to_host(std::vector<Rule>& rules, const std::string& name) {
  for (Rule& rule : rules) {
    if (!std::regex_search(name, rule.pattern)) continue;
    rule.has_matched = true;
    return rule.to_host ? &rule : nullptr;
  }
  return nullptr;
}

std::set<int> host_layers(const std::string& flag, std::vector<Rule>& rules) {
  const auto require_on_device = [&](const std::string& name) {
    if (const Rule* rule = rule_to_host(rules, name)) {
      fail("{} {} would keep {} in RAM, and only experts can be chosen by name; -ngl keeps whole layers there", flag,
           rule->text, name);
    }
  };
  std::set<int> layers;
  for (int layer = 0; layer < kMaxLayers; ++layer) {
    for (const char* name : kDenseNames) require_on_device(fmt::format("blk.{}.{}.weight", layer, name));
    for (const char* name : kExpertNames) {
      if (rule_to_host(rules, fmt::format("blk.{}.{}.weight", layer, name)) != nullptr) layers.insert(layer);
    }
  }
  require_on_device("output.weight");
  for (const char* name : kTableNames) rule_to_host(rules, name);
  for (const Rule& rule : rules) require(rule.has_matched || !rule.to_host, "{} {} names no experts", flag, rule.text);
  return layers;
}

}  // namespace

OptionReader tensor_rules(Placement& placement) {
  return [&placement, rules = std::make_shared<std::vector<Rule>>()](const OptionValue& value) {
    for (const std::string& text : split_list(value.text, ',')) rules->push_back(parse_rule(value.name, text));
    placement.named_expert_layers = host_layers(value.name, *rules);
  };
}

}  // namespace sluice
