#include "cli/command_line.h"

#include <algorithm>
#include <string_view>

#include "base/log.h"
#include "cli/console.h"
#include "cli/foreign_flags.h"
#include "cli/help.h"
#include "cli/idle_flags.h"
#include "setup/outputs.h"

namespace sluice::cli {
namespace {

struct CommandEntry {
  CommandHelp help;
  Command arguments;  // with their defaults
};

std::vector<CommandEntry> all_commands() {
  return {
      {{"run",
        "Answer a prompt, or chat",
        {"sluice run -hf HuggingFaceTB/SmolLM2-135M-Instruct -p 'Why is the sky blue?'", "sluice run -m model.gguf",
         "git diff | sluice run -m model.gguf -p 'Write a commit message for this change.'"}},
       RunArguments{}},
      {{"serve",
        "Serve the OpenAI and Anthropic APIs, and a chat page",
        {"sluice serve -m model.gguf",
         "sluice serve -m model.gguf -c 65536 -np 8 --host 0.0.0.0 --api-key-file keys.txt"}},
       ServeArguments{}},
      {{"bench", "Time prompts and generation", {"sluice bench -m model.gguf -p 512,4096 -n 128 -d 0,8192 -o jsonl"}},
       BenchArguments{}},
      {{"inspect",
        "Show a model, its kernels and the memory it will take",
        {"sluice inspect -m model.gguf -c 32768 -ctk q8_0 -ctv q8_0"}},
       InspectArguments{}},
      {{"logits",
        "Write the logits of a list of tokens",
        {"sluice logits -m model.gguf --tokens-file ids.txt -o logits.npy"}},
       LogitsArguments{}},
      {{"tokenize", "Print the token ids of a text", {"sluice tokenize -m model.gguf -p 'Once upon a time' > ids.txt"}},
       TokenizeArguments{}},
      {{"perplexity",
        "Measure the perplexity of a text",
        {"sluice perplexity -m model.gguf -f wiki.test.raw --chunks 20"}},
       PerplexityArguments{}},
      {{"pull",
        "Download a model from the hub",
        {"sluice pull HuggingFaceTB/SmolLM2-135M-Instruct", "sluice pull OWNER/NAME-GGUF:Q4_K_M"}},
       PullArguments{}},
      {{"list", "List the models in the hub's cache", {"sluice list"}}, ListArguments{}},
      {{"rm", "Delete a model from the hub's cache", {"sluice rm OWNER/NAME-GGUF:Q4_K_M"}}, RemoveArguments{}},
      {{"devices", "List the devices, and why any is unusable", {"sluice devices"}}, DevicesArguments{}},
      {{"check",
        "Test this machine's devices, and print a report for a bug",
        {"sluice check", "sluice check --device vulkan:0 --disable coopmat"}},
       CheckArguments{}},
  };
}

// A command's table: its own rows, those that every command has, and llama.cpp's others.
class CommandOptions {
 public:
  explicit CommandOptions(Command defaults) : arguments_(std::move(defaults)) {
    table_.heading("Options");
    std::visit(
        [&]<class Arguments>(Arguments& arguments) {
          if constexpr (!std::is_same_v<Arguments, Exit>) declare(table_, arguments);
        },
        arguments_);
    declare_log();
    const auto answered_apart = [](const OptionValue& /*value*/) {};
    table_.add("-h,--help,--usage", "", answered_apart, "Show this");
    for (const char* names : {"--version", "--list-devices", "-cl,--cache-list"})
      table_.add(names, "", answered_apart, "");
    declare_foreign_flags(table_, std::holds_alternative<ServeArguments>(arguments_), notices_);
  }
  CommandOptions(const CommandOptions&) = delete;

  const OptionTable& table() const { return table_; }

  void take(const std::vector<std::string>& words, std::span<const KeyValue> preset = {}) {
    table_.take_variables("SLUICE_");
    table_.take_variables("LLAMA_");
    table_.take_settings(preset);
    table_.take_words(words);
    if (auto* serve = std::get_if<ServeArguments>(&arguments_)) serve->words = words;
  }

  Command apply() {
    table_.apply();
    const bool needs_model =
        table_.find_flag("--model") != nullptr && !std::holds_alternative<ServeArguments>(arguments_);
    if (needs_model && !table_.is_given("--model") && !table_.is_given("--hf-repo")) {
      throw UsageError("a model (-m PATH or -hf REPO) is required");
    }
    note_idle_flags(table_, arguments_, notices_);
    return arguments_;
  }

  bool is_worker() const { return table_.is_given("--worker"); }

  void start_log() {
    require_not_a_model("--log-file", style_.file);
    for (const std::string& input : table_.files_besides("--log-file"))
      require_not_input("--log-file", style_.file, input);
    style_.needs_file = !is_worker();  // whatever has become of the log since the router began, a model must load
    log::set_style(style_);
    for (const std::string& notice : notices_) log::info("{}", notice);
  }

 private:
  void declare_log() {
    using log::Level;
    const auto level = [this](Level least) {
      return [this, least](const OptionValue& value) {
        if (value.as<bool>()) style_.least = least;
      };
    };
    // llama.cpp counts 2 for warnings, 3 for information, and more for traces.
    const auto verbosity = [this](const OptionValue& value) {
      style_.least = static_cast<Level>(std::clamp(4 - std::max(value.as<int>(), 0), 0, 2));
    };
    table_.heading("Log");
    table_.add("-v,--verbose,--log-verbose", "", level(Level::Debug),
               "Say more, such as why a prompt missed the cache");
    table_.add("--log-disable", "", level(Level::Warning), "Say nothing but warnings and errors");
    table_.add("-lv,--verbosity,--log-verbosity", "N", verbosity, "").variable("LLAMA_ARG_LOG_VERBOSITY");
    table_.add("--log-file", "FILE", style_.file, "Append the log to this file too").variable("LLAMA_ARG_LOG_FILE");
    table_
        .add("--log-timestamps,!--no-log-timestamps", "", style_.timestamps,
             "The time on a running server's lines (default)")
        .variable("LLAMA_ARG_LOG_TIMESTAMPS");
  }

  Command arguments_;
  log::Style style_;
  std::vector<std::string> notices_;
  OptionTable table_;
};

const CommandEntry& find_command(const std::vector<CommandEntry>& commands, const std::string& name) {
  std::vector<std::string> names;
  for (const CommandEntry& command : commands) {
    if (command.help.name == name) return command;
    names.push_back(command.help.name);
  }
  const std::string likeliest = likeliest_name(name, names);
  throw UsageError(fmt::format("there is no command '{}'{}", name,
                               likeliest.empty() ? "" : fmt::format(" (did you mean {}?)", likeliest)));
}

Exit answer(std::string_view text, int status = 0) {
  write_result(text);
  return {status};
}

// For the shells' completions: what may follow `words`, one a line.
Exit complete(const std::vector<CommandEntry>& commands, std::span<const std::string> words) {
  if (!words.empty()) {
    return answer(completions(CommandOptions(find_command(commands, words.front()).arguments).table(), words.back()));
  }
  std::string names = "--help\n--version\n";
  for (const CommandEntry& command : commands) names += command.help.name + '\n';
  return answer(names);
}

}  // namespace

Command parse_command_line(const std::vector<std::string>& words) {
  constexpr std::string_view kVersion = "sluice " SLUICE_VERSION "\n";
  const std::vector<CommandEntry> commands = all_commands();
  if (words.empty() || words.front() == "-h" || words.front() == "--help") {
    std::vector<CommandHelp> helps;
    for (const CommandEntry& command : commands) helps.push_back(command.help);
    return answer(program_help(helps), words.empty() ? kWrongUsage : 0);
  }
  if (words.front() == "--version") return answer(kVersion);
  if (words.front() == "--complete") return complete(commands, std::span(words).subspan(1));

  const CommandEntry& command = find_command(commands, words.front());
  CommandOptions options(command.arguments);
  options.take({words.begin() + 1, words.end()});
  if (options.table().is_given("--help")) return answer(command_help(command.help, options.table()));
  if (options.table().is_given("--version")) return answer(kVersion);
  if (options.table().is_given("--list-devices")) return DevicesArguments{};
  if (options.table().is_given("--cache-list")) return ListArguments{};
  Command chosen = options.apply();
  if (!options.is_worker()) options.start_log();  // a worker waits for its preset
  return chosen;
}

ServeArguments parse_serve(const std::vector<std::string>& words, std::span<const KeyValue> preset) {
  CommandOptions options(ServeArguments{});
  options.take(words, preset);
  Command chosen = options.apply();
  if (options.is_worker()) options.start_log();
  return std::get<ServeArguments>(std::move(chosen));
}

}  // namespace sluice::cli
