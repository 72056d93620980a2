#include "cli/idle_flags.h"

#include <algorithm>
#include <string_view>

namespace sluice::cli {
namespace {

struct IdleFlags {
  const char* reason;
  std::vector<std::string_view> flags;
  std::vector<std::string_view> sections;  // each by one flag under its heading
};

IdleFlags idle_tiers() {
  return {"only run and serve keep conversations", {"--cache-ram", "--cache-dir", "--cache-disk"}};
}
IdleFlags idle_drafting() { return {"no text is generated", {}, {"--draft"}}; }
IdleFlags idle_encoder() { return {"no image is read", {}, {"--mmproj"}}; }

template <class Arguments>
std::vector<IdleFlags> idle_flags(const Arguments& /*arguments*/) {
  return {};
}

std::vector<IdleFlags> idle_flags(const RunArguments& run) {
  if (!run.raw) return {};
  return {{"--raw uses no chat template", {}, {"--chat-template"}}};
}

std::vector<IdleFlags> idle_flags(const ServeArguments& serve) {
  if (serve.worker || serve.model.source.empty()) return {};
  return {{"the server has one model", {"--models-max", "--models-autoload", "--models-memory-margin"}}};
}

std::vector<IdleFlags> idle_flags(const BenchArguments& bench) {
  if (bench.image_sizes.empty()) {
    return {idle_tiers(), idle_encoder(), {"a test computes all of its tokens", {"--cache-prompt", "--ignore-eos"}}};
  }
  return {idle_tiers(),
          {"--image-size times images alone",
           {"--n-prompt", "--n-gen", "--n-depth", "--parallel", "--timeline", "--spec-synth-len"},
           {"--draft", "--temp"}}};
}

std::vector<IdleFlags> idle_flags(const LogitsArguments& logits) {
  if (logits.images.empty()) return {idle_tiers(), idle_drafting(), idle_encoder()};
  return {idle_tiers(), idle_drafting()};
}

std::vector<IdleFlags> idle_flags(const PerplexityArguments& /*perplexity*/) {
  return {idle_tiers(),
          idle_drafting(),
          idle_encoder(),
          {"chunks are computed one at a time", {"--parallel", "--kv-unified"}}};
}

// The first long one, if it has any.
std::string_view plainest_name(const Option& row) {
  const auto name = std::ranges::find_if(row.names, [](const std::string& each) { return each.starts_with("--"); });
  return name == row.names.end() ? row.names.front() : *name;
}

}  // namespace

void note_idle_flags(const OptionTable& table, const Command& command, std::vector<std::string>& notices) {
  for (const IdleFlags& idle : std::visit([](const auto& arguments) { return idle_flags(arguments); }, command)) {
    for (const Option& row : table.rows()) {
      const auto names_it = [&](std::string_view flag) { return row.has_flag(flag); };
      const auto heads_it = [&](std::string_view flag) { return table.find_flag(flag)->heading == row.heading; };
      const bool is_idle = std::ranges::any_of(idle.flags, names_it) || std::ranges::any_of(idle.sections, heads_it);
      if (is_idle && table.is_given(row.names.front()))
        notices.push_back(fmt::format("{} has no effect: {}", plainest_name(row), idle.reason));
    }
  }
}

}  // namespace sluice::cli
