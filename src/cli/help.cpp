#include "cli/help.h"

#include <algorithm>

namespace sluice::cli {
namespace {

constexpr size_t kNamesWidth = 34;

std::string help_line(const std::string& names, const std::string& help) {
  if (names.size() < kNamesWidth) return fmt::format("  {:{}}{}\n", names, kNamesWidth, help);
  return fmt::format("  {}\n  {:{}}{}\n", names, "", kNamesWidth, help);
}

std::string list_examples(const std::vector<const char*>& examples) {
  std::string text = "\nExamples:\n";
  for (const char* example : examples) text += fmt::format("  {}\n", example);
  return text;
}

// The short ones first.
std::vector<std::string> flags_of(const Option& row) {
  std::vector<std::string> flags = row.names;
  flags.insert(flags.end(), row.negations.begin(), row.negations.end());
  std::stable_partition(flags.begin(), flags.end(), [](const std::string& flag) { return !flag.starts_with("--"); });
  return flags;
}

}  // namespace

std::string program_help(const std::vector<CommandHelp>& commands) {
  std::string text =
      "Runs open-weight language models on this machine.\nUsage: sluice COMMAND [OPTIONS]\n\nCommands:\n";
  for (const CommandHelp& command : commands) text += fmt::format("  {:12}{}\n", command.name, command.summary);
  return text + list_examples({"sluice run -hf HuggingFaceTB/SmolLM2-135M-Instruct", "sluice serve -m model.gguf",
                               "sluice run --help", "sluice --version"});
}

std::string command_help(const CommandHelp& command, const OptionTable& table) {
  std::string usage = fmt::format("{}\nUsage: sluice {} [OPTIONS]", command.summary, command.name);
  std::string text;
  std::string heading;
  for (const Option& row : table.rows()) {
    if (row.help.empty()) continue;
    if (row.is_positional()) usage += ' ' + row.names.front();
    if (row.heading != heading) text += fmt::format("\n{}:\n", row.heading);
    heading = row.heading;
    std::string names;
    for (const std::string& flag : flags_of(row)) names += (names.empty() ? "" : ",") + flag;
    if (!row.placeholder.empty()) names += ' ' + row.placeholder;
    text +=
        help_line(names, row.variable_name.empty() ? row.help : fmt::format("{} [{}]", row.help, row.variable_name));
  }
  return usage + '\n' + text + list_examples(command.examples);
}

std::string completions(const OptionTable& table, std::string_view previous) {
  std::string lines;
  if (const Option* option = table.find_flag(previous); option != nullptr && !option->placeholder.empty()) {
    for (const std::string& value : option->completions) lines += value + '\n';
    return lines;
  }
  for (const Option& row : table.rows()) {
    if (row.help.empty() || row.is_positional()) continue;
    for (const std::string& flag : flags_of(row)) lines += flag + '\n';
  }
  return lines;
}

}  // namespace sluice::cli
