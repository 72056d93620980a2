// The options that replace settings of the model's own files.

#include "setup/arguments.h"

namespace sluice {
namespace {

// KEY=TYPE:VALUE, as llama.cpp spells one.
void add_override(const std::string& flag, const std::string& text, SettingOverrides& overrides) {
  const size_t equals = text.find('=');
  const size_t colon = text.find(':', equals);
  if (equals == 0 || colon == std::string::npos) {
    throw UsageError(fmt::format("{} takes KEY=TYPE:VALUE, not '{}'", flag, text));
  }
  const std::string type = text.substr(equals + 1, colon - equals - 1);
  const OptionValue value{flag, text.substr(colon + 1)};
  Settings::Entry& entry = overrides.by_key[text.substr(0, equals)];
  if (type == "int") {
    entry = value.as<int64_t>();
  } else if (type == "float") {
    entry = value.as<double>();
  } else if (type == "bool") {
    entry = value.as<bool>();
  } else if (type == "str") {
    entry = value.text;
  } else {
    throw UsageError(fmt::format("{} takes the type int, float, bool or str, not '{}'", flag, type));
  }
}

}  // namespace

void declare(OptionTable& table, SettingOverrides& overrides) {
  Settings::Entries& own = overrides.of_family;
  // llama.cpp's defaults, 0 and -1, leave the model's own value.
  const auto positive = [&own]<class Number>(const char* key, Number /*kind*/) {
    return [&own, key](const OptionValue& value) {
      own.erase(key);
      if (value.as<Number>() > 0) own[key] = value.as<Number>();
    };
  };
  table.heading("Longer contexts, and other changes to the model's settings");
  const auto scaling = [&](const OptionValue& value) {
    index_among(value, {"none", "linear", "yarn"});
    own["rope.scaling.type"] = to_lower_ascii(value.text);
  };
  table.add("--rope-scaling", "none|linear|yarn", scaling, "How RoPE is stretched")
      .variable("LLAMA_ARG_ROPE_SCALING_TYPE");
  table.add("--rope-scale", "X", positive("rope.scaling.factor", 0.0), "By this factor")
      .at_least(0)
      .variable("LLAMA_ARG_ROPE_SCALE");
  const auto inverse = [&](const OptionValue& value) {
    if (value.as<double>() > 0) own["rope.scaling.factor"] = 1 / value.as<double>();
  };
  table.add("--rope-freq-scale", "X", inverse, "By 1 / X").at_least(0).variable("LLAMA_ARG_ROPE_FREQ_SCALE");
  table.add("--rope-freq-base", "X", positive("rope.freq_base", 0.0), "RoPE's base")
      .at_least(0)
      .variable("LLAMA_ARG_ROPE_FREQ_BASE");
  table
      .add("--yarn-orig-ctx", "N", positive("rope.scaling.original_context_length", int64_t{}),
           "The context before YaRN stretches it")
      .at_least(0)
      .variable("LLAMA_ARG_YARN_ORIG_CTX");
  table
      .add("--yarn-beta-fast", "X", positive("rope.scaling.yarn_beta_fast", 0.0),
           "Pairs that turn more often in it are kept (default 32)")
      .variable("LLAMA_ARG_YARN_BETA_FAST");
  table
      .add("--yarn-beta-slow", "X", positive("rope.scaling.yarn_beta_slow", 0.0),
           "Those that turn less often are fully slowed (default 1)")
      .variable("LLAMA_ARG_YARN_BETA_SLOW");
  table.add("--yarn-attn-factor", "X", positive("rope.scaling.attn_factor", 0.0), "Multiplies RoPE's magnitude")
      .variable("LLAMA_ARG_YARN_ATTN_FACTOR");
  const auto mix = [](const OptionValue& value) {
    require(value.as<double>() < 0 || value.as<double>() == 1,
            "{} is not supported: YaRN's ramp is always whole; --rope-scaling linear has none", value.name);
  };
  table.add("--yarn-ext-factor", "X", mix, "").variable("LLAMA_ARG_YARN_EXT_FACTOR");
  const auto by_key = [&](const OptionValue& value) {
    for (const std::string& item : split_list(value.text, ',')) add_override(value.name, item, overrides);
  };
  table.add("--override-kv", "KEY=TYPE:VALUE", by_key, "Any setting, by its GGUF key; TYPE is int, float, bool or str");
}

}  // namespace sluice
