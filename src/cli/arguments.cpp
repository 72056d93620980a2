// The only file that includes CLI11, which is slow to compile.

#include "cli/arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <string_view>

#include "cli/console.h"
#include "cli/foreign_flags.h"

namespace sluice::cli {
namespace {

constexpr int kWrongUsage = 2;

// llama.cpp's spellings with one dash and several letters, which CLI11 cannot declare.
struct Spelling {
  std::string_view brief;
  std::string_view full;
};
constexpr auto kSpellings = std::to_array<Spelling>({
    {"-hf", "--hf-repo"},
    {"-dev", "--device"},
    {"-np", "--parallel"},
    {"-kvu", "--kv-unified"},
    {"-no-kvu", "--no-kv-unified"},
    {"-ub", "--ubatch-size"},
    {"-ctk", "--cache-type-k"},
    {"-ctv", "--cache-type-v"},
    {"-cram", "--cache-ram"},
    {"-ngl", "--n-gpu-layers"},
    {"-cmoe", "--cpu-moe"},
    {"-ncmoe", "--n-cpu-moe"},
    {"-md", "--model-draft"},
    {"-to", "--timeout"},
    {"-sys", "--system-prompt"},
    {"-no-cnv", "--raw"},
});

class HelpFormatter final : public CLI::Formatter {
 public:
  HelpFormatter() { column_width(36); }

  std::string make_option_name(const CLI::Option* option, bool positional) const override {
    std::string name = Formatter::make_option_name(option, positional);
    name = name.substr(0, name.find('{'));  // CLI11 shows the value that a negating flag stands for
    const auto* spelling = std::ranges::find(kSpellings, option->get_name(), &Spelling::full);
    return spelling == kSpellings.end() ? name : std::string(spelling->brief) + "," + name;
  }

  std::string make_option_opts(const CLI::Option* option) const override {
    return option->get_items_expected_min() > 0 && option->nonpositional() ? " " + option->get_type_name() : "";
  }
};

// Declares flags under one heading of the help.
class Flags {
 public:
  Flags(CLI::App& command, std::string heading) : command_(command), heading_(std::move(heading)) {}

  template <class T>
  CLI::Option* value(const char* names, const char* placeholder, T& target, const char* help) {
    return command_.add_option(names, target, help)->type_name(placeholder)->group(heading_);
  }

  // Takes commas, and may be repeated.
  template <class T>
  void list(const char* names, std::vector<T>& target, const char* help) {
    value(names, "LIST", target, help)->delimiter(',')->take_all();
  }

  CLI::Option* toggle(const char* names, bool& target, const char* help) {
    return command_.add_flag(names, target, help)->group(heading_);
  }

 private:
  CLI::App& command_;
  std::string heading_;
};

void declare(CLI::App& command, ModelSource& source) {
  Flags flags(command, "Model");
  flags.value("-m,--model", "PATH", source.path, "A GGUF file or a Hugging Face model folder");
  flags.value("--hf-repo", "REPO[:QUANT]", source.repository, "The same from the hub")->excludes("--model");
}

void declare(CLI::App& command, ModelArguments& model) {
  declare(command, model.source);
  Flags flags(command, "Device and memory");
  flags.value("--device", "NAME", model.device, "auto (default), cpu, cuda[:N] or vulkan[:N]");
  flags.value("-c,--ctx-size", "N", model.context, "Context tokens, in all sequences together");
  if (command.get_option_no_throw("--parallel") == nullptr) {
    flags.value("--parallel", "N", model.parallel, "Sequences that run at once");
  }
  flags.toggle("--kv-unified,!--no-kv-unified", model.unified, "One pool of -c tokens (default), or -c / -np each");
  flags.value("--ubatch-size", "N", model.prompt_rows, "Prompt tokens a step");
  flags.value("-t,--threads", "N", model.threads, "CPU threads");
  flags.value("--cache-type-k", "TYPE", model.key_format, "Format of cached keys: f16 (default), bf16 or q8_0");
  flags.value("--cache-type-v", "TYPE", model.value_format, "Format of cached values");
  flags.value("--vram", "MIB", model.vram_mib, "A cap on device memory");
  flags.value("--cache-ram", "MIB", model.cache_ram_mib, "Host memory for resume points: 0 none, -1 no limit");
  flags.value("--expert-stages", "4|2|sm86", model.expert_stages, "Of the expert kernel for cards other than Hopper");
  flags.toggle("--texture-weights", model.texture_weights, "On Vulkan, keep matrices in 3D textures");
  flags.value("--disable", "LIST", model.disable, "Back-end features to turn off")
      ->envname("SLUICE_DISABLE")
      ->join(',');

  PlacementArguments& placement = model.placement;
  Flags placing(command, "Weights in RAM (by default, as few as make the model fit)");
  placing.value("--n-gpu-layers,--gpu-layers", "N", placement.gpu_layers, "Layers on the GPU; 0 runs on the CPU");
  placing.toggle("--cpu-moe", placement.all_experts_in_host, "Keep all experts in RAM");
  placing.value("--n-cpu-moe", "N", placement.host_expert_layers, "Keep the experts of the first N layers in RAM");
  placing.value("--resident-experts", "PERCENT", placement.resident_percent, "Experts on the GPU");
  placing.value("--expert-profile", "FILE", placement.profile, "Keep the most used experts on the GPU");
  placing.value("--save-expert-profile", "FILE", placement.profile_to_write, "Write such a profile of this run");
  placing.toggle("--adapt-experts", placement.adapts, "Move experts to the GPU as they are used");
  placing.value("--host-experts", "WHO", placement.worker, "Who computes those in RAM: auto (default), cpu or gpu");

  Flags drafting(command, "Drafting (run and serve)");
  drafting.value("--draft", "SOURCE", model.draft.source, "none, lookup (default) or model");
  drafting.value("--model-draft", "PATH", model.draft.model, "A smaller model with the same vocabulary");
  drafting.value("--draft-min", "N", model.draft.min_tokens, "Draft this many even where it does not pay");
  drafting.value("--draft-max", "N", model.draft.max_tokens, "Draft at most this many (default 15)");
}

void declare(CLI::App& command, SamplingArguments& sampling) {
  Flags flags(command, "Sampling (defaults come from the model)");
  flags.value("--temp,--temperature", "X", sampling.temperature, "0 always takes the likeliest token");
  flags.value("--top-k", "N", sampling.top_k, "Keep the N likeliest tokens; 0 keeps all");
  flags.value("--top-p", "X", sampling.top_p, "Keep the likeliest tokens that hold X of the probability");
  flags.value("--min-p", "X", sampling.min_p, "Keep tokens at least X times as likely as the best");
  flags.value("--repeat-penalty", "X", sampling.repeat_penalty, "Divides the logits of recent tokens");
  flags.value("--frequency-penalty", "X", sampling.frequency_penalty, "Subtracted for each recent occurrence");
  flags.value("--presence-penalty", "X", sampling.presence_penalty, "Subtracted once from recent tokens");
  flags.value("--repeat-last-n", "N", sampling.penalty_window, "Tokens that count as recent (default 64)");
  flags.value("-s,--seed", "N", sampling.seed, "The same seed gives the same reply (default: random)");
  flags.toggle("--ignore-eos", sampling.ignore_eos, "Go on past the end of the reply");
}

void declare(CLI::App& command, ChatArguments& chat) {
  Flags flags(command, "Chat");
  flags.value("--chat-template-file", "FILE", chat.template_file, "A Jinja template in place of the model's");
  flags.value("--chat-template-kwargs", "JSON", chat.template_kwargs, "Variables for the template");
  flags.value("--reasoning-budget", "N", chat.reasoning_budget, "Tokens of reasoning: 0 none, -1 no limit (default)");
}

void declare(CLI::App& command, TextSource& source) {
  Flags flags(command, "Options");
  flags.value("-p,--prompt", "TEXT", source.text, "The text");
  flags.value("-f,--file", "FILE", source.file, "A file that holds the text")->excludes("--prompt");
}

void declare(CLI::App& command, RunArguments& run) {
  declare(command, run.prompt);
  Flags flags(command, "Options");
  flags.value("--system-prompt", "TEXT", run.system, "The system message");
  flags.value("-n,--n-predict,--predict", "N", run.max_tokens, "Tokens in a reply at most; -1 is no limit (default)");
  flags
      .value("-r,--stop,--reverse-prompt", "TEXT", run.stop_strings, "End the reply before this text; may be repeated")
      ->allow_extra_args(false)
      ->take_all();
  flags.toggle("--raw", run.raw, "Continue the text, without the chat template")->excludes("--system-prompt");
  declare(command, run.model);
  declare(command, run.sampling);
  declare(command, run.chat);
}

void declare(CLI::App& command, ServeArguments& serve) {
  Flags flags(command, "Options");
  flags.value("--host", "ADDRESS", serve.host, "Where to listen (default 127.0.0.1)");
  flags.value("--port", "N", serve.port, "0 takes any free one (default 8080)");
  flags.value("-a,--alias", "NAME", serve.alias, "The model's name in the APIs");
  flags.value("-n,--n-predict,--predict", "N", serve.max_tokens, "max_tokens of a request that has none");
  flags.value("--api-key", "KEYS", serve.api_keys, "Ask for one of these, separated by commas")
      ->envname("SLUICE_API_KEY");
  flags.value("--api-key-file", "FILE", serve.api_key_file, "The same from a file, one a line");
  flags.list("--allow-host", serve.allowed_hosts, "Other names that may reach a server on loopback");
  flags.list("--allow-origin,--cors-origins", serve.allowed_origins, "Web pages that may call it, or *");
  flags.value("--max-queue", "N", serve.max_queue, "Requests that may wait; more get 429 (default 256)");
  flags.value("--max-connections", "N", serve.max_connections, "More get 503 (default 1024)");
  flags.value("--timeout", "SECONDS", serve.timeout, "For a client that stalls (default 15)");
  flags.value("--sse-ping-interval", "SECONDS", serve.ping_interval, "A stream's longest silence (default 5)");
  declare(command, serve.model);
  declare(command, serve.sampling);
  declare(command, serve.chat);
}

void declare(CLI::App& command, BenchArguments& bench) {
  Flags flags(command, "Options");
  flags.list("-p,--n-prompt", bench.prompts, "Prompt lengths; 0 skips (default 512)");
  flags.list("-n,--n-gen", bench.generations, "Tokens to generate; 0 skips (default 128)");
  flags.list("-d,--n-depth", bench.depths, "Tokens already in the context (default 0)");
  flags.list("--parallel", bench.parallels, "Sequences that generate together (default 1)");
  flags.value("-r,--repetitions", "N", bench.repetitions, "Timed runs of each test (default 5)");
  flags.value("-o,--output", "FORMAT", bench.output, "md (default) or jsonl")
      ->check(CLI::IsMember({"md", "jsonl"}).description(""));
  declare(command, bench.model);
  declare(command, bench.sampling);
}

void declare(CLI::App& command, InspectArguments& inspect) {
  Flags(command, "Options").toggle("--json", inspect.json, "Print one JSON object");
  declare(command, inspect.model);
}

void declare(CLI::App& command, LogitsArguments& logits) {
  Flags flags(command, "Options");
  flags.value("--tokens-file", "FILE", logits.tokens_file, "Token ids, separated by spaces")->required();
  flags.value("-o,--output", "OUT.npy", logits.output, "Gets float32 [tokens, vocabulary]")->required();
  flags.value("--decode-from", "K", logits.decode_from, "Feed tokens from index K on as generated ones are");
  declare(command, logits.model);
}

void declare(CLI::App& command, TokenizeArguments& tokenize) {
  declare(command, tokenize.text);
  Flags flags(command, "Options");
  flags.toggle("--no-bos", tokenize.no_bos, "Add no special tokens");
  flags.toggle("--no-parse-special", tokenize.no_parse_special, "Take the spellings of control tokens as text");
  declare(command, tokenize.source);
}

void declare(CLI::App& command, PerplexityArguments& perplexity) {
  Flags flags(command, "Options");
  flags.value("-f,--file", "FILE", perplexity.file, "The text, which is cut into chunks of -c (default 512)")
      ->required();
  flags.value("--chunks", "N", perplexity.chunks, "Score only the first N chunks");
  declare(command, perplexity.model);
}

void declare(CLI::App& command, PullArguments& pull) {
  command.add_option("repository", pull.repository, "REPO[:QUANT]")->required();
}

void declare(CLI::App& /*command*/, DevicesArguments& /*devices*/) {}

void require_model(const CLI::App& command) {
  if (command.get_option_no_throw("--model") == nullptr || command.count("--model") + command.count("--hf-repo") > 0) {
    return;
  }
  throw CLI::RequiredError("a model (-m PATH or -hf REPO)");
}

std::string list_examples(std::initializer_list<const char*> examples) {
  std::string text = "Examples:";
  for (const char* example : examples) text.append("\n  ").append(example);
  return text;
}

template <class Arguments>
void add_command(CLI::App& app, Command& chosen, const char* name, const char* summary,
                 std::initializer_list<const char*> examples) {
  CLI::App* command = app.add_subcommand(name, summary)->group("Commands")->footer(list_examples(examples));
  const auto arguments = std::make_shared<Arguments>();
  declare(*command, *arguments);
  command->callback([command, arguments, &chosen] {
    require_model(*command);
    chosen = *arguments;
  });
}

// Respells llama.cpp's flags and drops those that mean nothing here. A flag's value is never taken for a flag.
std::vector<std::string> normalise(const CLI::App& app, const std::vector<std::string>& words) {
  if (words.empty()) return {"--help"};
  const auto commands = app.get_subcommands([&](const CLI::App* each) { return each->get_name() == words.front(); });
  if (commands.empty() && !words.front().starts_with('-')) {
    throw CLI::ValidationError("there is no command '" + words.front() + "'");
  }
  if (commands.empty()) return words;

  std::vector<std::string> result{words.front()};
  for (size_t index = 1; index < words.size();) {
    const std::string& word = words[index];
    const std::string flag = word.substr(0, word.find('='));
    const auto* spelling = std::ranges::find(kSpellings, flag, &Spelling::brief);
    const std::string name = spelling == kSpellings.end() ? flag : std::string(spelling->full);
    const CLI::Option* option = name.starts_with('-') ? commands.front()->get_option_no_throw(name) : nullptr;
    if (const size_t skipped = option == nullptr ? skip_foreign_flag(words, index) : 0; skipped > 0) {
      index += skipped;
      continue;
    }
    // Left alone, CLI11 would read an unknown -name as -n with the value "ame".
    const bool attached_number = flag.size() > 2 && std::isdigit(static_cast<unsigned char>(flag[2])) != 0;
    if (option == nullptr && flag.starts_with('-') && !attached_number) {
      throw CLI::ValidationError("`sluice " + words.front() + "` has no flag " + flag);
    }
    result.push_back(name + word.substr(flag.size()));
    ++index;
    const bool value_follows = option != nullptr && option->get_items_expected_min() > 0 && flag == word;
    if (value_follows && index < words.size()) result.push_back(words[index++]);
  }
  return result;
}

}  // namespace

Command parse_command_line(std::vector<std::string> words) {
  CLI::App app("Runs open-weight language models on this machine.", "sluice");
  app.formatter(std::make_shared<HelpFormatter>());
  app.option_defaults()->take_last();
  app.set_version_flag("--version", "sluice " SLUICE_VERSION);
  app.require_subcommand(1);

  Command chosen;
  add_command<RunArguments>(
      app, chosen, "run", "Answer a prompt, or chat",
      {"sluice run -hf HuggingFaceTB/SmolLM2-135M-Instruct -p 'Why is the sky blue?'", "sluice run -m model.gguf",
       "git diff | sluice run -m model.gguf -sys 'Write a commit message for this change.'"});
  add_command<ServeArguments>(app, chosen, "serve", "Serve the OpenAI and Anthropic APIs, and a chat page",
                              {"sluice serve -m model.gguf",
                               "sluice serve -m model.gguf -c 65536 -np 8 --host 0.0.0.0 --api-key-file keys.txt"});
  add_command<BenchArguments>(app, chosen, "bench", "Time prompts and generation",
                              {"sluice bench -m model.gguf -p 512,4096 -n 128 -d 0,8192 -o jsonl"});
  add_command<InspectArguments>(app, chosen, "inspect", "Show a model, its kernels and the memory it will take",
                                {"sluice inspect -m model.gguf -c 32768 -ctk q8_0 -ctv q8_0"});
  add_command<LogitsArguments>(app, chosen, "logits", "Write the logits of a list of tokens",
                               {"sluice logits -m model.gguf --tokens-file ids.txt -o logits.npy"});
  add_command<TokenizeArguments>(app, chosen, "tokenize", "Print the token ids of a text",
                                 {"sluice tokenize -m model.gguf -p 'Once upon a time' > ids.txt"});
  add_command<PerplexityArguments>(app, chosen, "perplexity", "Measure the perplexity of a text",
                                   {"sluice perplexity -m model.gguf -f wiki.test.raw --chunks 20"});
  add_command<PullArguments>(app, chosen, "pull", "Download a model from the hub",
                             {"sluice pull HuggingFaceTB/SmolLM2-135M-Instruct", "sluice pull OWNER/NAME-GGUF:Q4_K_M"});
  add_command<DevicesArguments>(app, chosen, "devices", "List the devices, and why any is unusable",
                                {"sluice devices"});
  app.footer(list_examples(
      {"sluice run -hf HuggingFaceTB/SmolLM2-135M-Instruct", "sluice serve -m model.gguf", "sluice run --help"}));

  const bool bare = words.empty();
  try {
    words = normalise(app, words);
    std::ranges::reverse(words);  // as CLI11 takes them
    app.parse(words);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return Exit{bare ? kWrongUsage : 0};
  } catch (const CLI::ParseError& error) {
    print_error(std::string(error.what()) + "; see --help");
    return Exit{kWrongUsage};
  }
  return chosen;
}

}  // namespace sluice::cli
