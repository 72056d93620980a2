// Each command's own rows of the table of options.

#include "cli/arguments.h"

#include <filesystem>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include "base/strings.h"
#include "checkpoint/json.h"
#include "cli/input.h"

namespace sluice::cli {
namespace {

// Of a setting the last counts, but here a second value would drop the user's own text.
void set_once(std::optional<std::string>& place, const OptionValue& value, std::string text) {
  if (place) throw UsageError(fmt::format("{} would replace the one before it; give only one", value.name));
  place = std::move(text);
}

OptionReader once(std::optional<std::string>& place) {
  return [&place](const OptionValue& value) { set_once(place, value, value.text); };
}

OptionReader once(std::string& required) {
  return [&required, place = std::optional<std::string>()](const OptionValue& value) mutable {
    set_once(place, value, required = value.text);
  };
}

void declare(OptionTable& table, TextSource& source) {
  table.add("-p,--prompt", "TEXT", once(source.text), "The text");
  table.add("-f,--file", "FILE", once(source.file), "A file that holds the text").excludes("--prompt");
}

void declare_listening(OptionTable& table, ServeArguments& serve) {
  table.heading("Access and limits");
  table.add("--host", "ADDRESS", serve.host, "Where to listen (default 127.0.0.1)").variable("LLAMA_ARG_HOST");
  table.add("--port", "N", serve.port, "0 takes any free one (default 8080)").variable("LLAMA_ARG_PORT");
  const auto keys = [&serve](const OptionValue& value) {
    serve.api_keys = serve.api_keys ? *serve.api_keys + ',' + value.text : value.text;
  };
  table.add("--api-key", "KEYS", keys,
            "Ask for one of these, separated by commas (or set SLUICE_API_KEY or LLAMA_API_KEY)");
  table.add("--api-key-file", "FILE", once(serve.api_key_file), "The same from a file, one a line")
      .variable("LLAMA_ARG_API_KEY_FILE");
  table.add("--allow-host", "LIST", serve.allowed_hosts, "Other names that may reach a server on loopback");
  table.add("--allow-origin,--cors-origins", "LIST", serve.allowed_origins, "Web pages that may call it, or *")
      .variable("LLAMA_ARG_CORS_ORIGINS");
  table.add("--max-queue", "N", serve.max_queue, "Requests that may wait; more get 429 (default 256)");
  table.add("--max-connections", "N", serve.max_connections, "More get 503 (default 1024)");
  table.add("--timeout,-to", "SECONDS", serve.timeout, "For a client that stalls (default 15)")
      .variable("LLAMA_ARG_TIMEOUT");
  table.add("--sse-ping-interval", "SECONDS", serve.ping_interval, "A stream's longest silence (default 5)")
      .variable("LLAMA_ARG_SSE_PING_INTERVAL");
}

void declare_router(OptionTable& table, ServeArguments& serve) {
  table.heading("Several models (without -m or -hf)");
  table.add("--models-dir", "DIR", serve.models_dir, "Serve the models in this folder too")
      .variable("LLAMA_ARG_MODELS_DIR");
  table.add("--models-preset", "FILE", serve.models_preset, "An INI file of models and their options")
      .variable("LLAMA_ARG_MODELS_PRESET");
  table.add("--models-max", "N", serve.models_max, "Models loaded at once; 0 is no limit (default 4)")
      .at_least(0)
      .variable("LLAMA_ARG_MODELS_MAX");
  table
      .add("--models-autoload,!--no-models-autoload", "", serve.models_autoload,
           "Load a model when a request names it (default)")
      .variable("LLAMA_ARG_MODELS_AUTOLOAD");
  const auto margin = [&](const OptionValue& value) { serve.models_margin = mebibytes(value, 0); };
  table.add("--models-memory-margin", "MIB", margin, "What a default context leaves for other models (default 1024)")
      .variable("LLAMA_ARG_MODELS_MEMORY_MARGIN");
  table.add("--worker", "NAME", serve.worker, "");
}

}  // namespace

void declare(OptionTable& table, RunArguments& run) {
  declare(table, run.prompt);
  table.add("-sys,--system-prompt", "TEXT", run.system, "The system message");
  table.add("-n,--n-predict,--predict", "N", run.max_tokens, "Tokens in a reply at most; -1 is no limit (default)")
      .variable("LLAMA_ARG_N_PREDICT");
  const auto stop = [&](const OptionValue& value) { run.stop_strings.push_back(value.text); };
  table.add("-r,--stop,--reverse-prompt", "TEXT", stop, "End the reply before this text; may be repeated");
  table.add("--raw,-no-cnv,--no-conversation", "", run.raw, "Continue the text, without the chat template")
      .excludes("--system-prompt");
  table.add("-j,--json-schema", "SCHEMA", once(run.json_schema), "A JSON schema that the reply will fit")
      .excludes("--raw");
  const auto schema_file = [&](const OptionValue& value) {
    const std::string schema = read_file(value.text);
    parse_json_object(schema, value.text);  // for a message with the file and the line
    set_once(run.json_schema, value, schema);
  };
  table.add("-jf,--json-schema-file", "FILE", schema_file, "The same from a file").excludes("--raw");
  const auto image = [&](const OptionValue& value) {
    // llama.cpp takes a list, but a comma may as well be part of a name.
    std::error_code absent;
    if (std::filesystem::exists(value.text, absent)) return run.images.push_back(value.text);
    for (const std::string& path : split_list(value.text, ',')) run.images.push_back(path);
  };
  table.add("--image", "FILE", image, "A JPEG, PNG or WebP to put before the prompt; may be repeated")
      .excludes("--raw");
  declare(table, run.model);
  declare(table, run.sampling);
  declare(table, run.chat);
}

void declare(OptionTable& table, ServeArguments& serve) {
  table.add("-a,--alias", "NAMES", serve.aliases, "The model's names in the APIs, separated by commas")
      .variable("LLAMA_ARG_ALIAS");
  table.add("-n,--n-predict,--predict", "N", serve.max_tokens, "max_tokens of a request that has none")
      .variable("LLAMA_ARG_N_PREDICT");
  table.add("--webui,--ui,!--no-webui,!--no-ui", "", serve.webui, "Serve the chat page (default)")
      .variable("LLAMA_ARG_UI");
  table.add("--sleep-idle-seconds", "N", serve.sleep_idle_seconds, "Free the device after so long without a request")
      .at_least(-1);
  declare_listening(table, serve);
  declare_router(table, serve);
  declare(table, serve.model);
  declare(table, serve.sampling);
  declare(table, serve.chat);
}

void declare(OptionTable& table, BenchArguments& bench) {
  table.add("-p,--n-prompt", "LIST", bench.prompts, "Prompt lengths; 0 skips (default 512)");
  table.add("-n,--n-gen", "LIST", bench.generations, "Tokens to generate; 0 skips (default 128)");
  table.add("-d,--n-depth", "LIST", bench.depths, "Tokens already in the context (default 0)");
  table.add("-np,--parallel", "LIST", bench.parallels, "Sequences that generate together (default 1)");
  const auto sizes = [&](const OptionValue& value) { bench.image_sizes = split_list(value.text, ','); };
  table.add("--image-size", "LIST", sizes, "Time images of these sizes instead, such as 1920x1080");
  table.add("-r,--repetitions", "N", bench.repetitions, "Timed runs of each test (default 5)");
  table.add("--timeline", "", bench.timeline, "Also print what each kind of op takes of a step, which slows it");
  table.add("--spec-synth-len", "L", bench.synthetic_length, "Draft, and accept so many that a round gives L tokens")
      .variable("LLAMA_ARG_SPEC_SYNTH_LEN");
  const auto output = [&](const OptionValue& value) {
    if (value.text != "md" && value.text != "jsonl") {
      throw UsageError(fmt::format("{} takes md or jsonl, not '{}'", value.name, value.text));
    }
    bench.output = value.text;
  };
  table.add("-o,--output", "md|jsonl", output, "A table (default), or a line of JSON a test");
  declare(table, bench.model);
  declare(table, bench.sampling);
}

void declare(OptionTable& table, InspectArguments& inspect) {
  table.add("--json", "", inspect.json, "Print one JSON object");
  declare(table, inspect.model);
}

void declare(OptionTable& table, LogitsArguments& logits) {
  table.add("--tokens-file", "FILE", once(logits.tokens_file), "Token ids, separated by spaces").required();
  table.add("-o,--output", "OUT.npy", logits.output, "Gets float32 [tokens, vocabulary]").required();
  table.add("--decode-from", "K", logits.decode_from, "Feed tokens from index K on as generated ones are");
  const auto image = [&](const OptionValue& value) { logits.images.push_back(value.text); };
  table.add("--image", "FILE", image, "An image, whose runs of tokens the ids already have; may be repeated");
  declare(table, logits.model);
}

void declare(OptionTable& table, TokenizeArguments& tokenize) {
  declare(table, tokenize.text);
  table.add("--no-bos", "", tokenize.no_bos, "Add no special tokens");
  table.add("--no-parse-special", "", tokenize.no_parse_special, "Take the spellings of control tokens as text");
  declare(table, tokenize.source);
}

void declare(OptionTable& table, PerplexityArguments& perplexity) {
  table.add("-f,--file", "FILE", once(perplexity.file), "The text, which is cut into chunks of -c (default 512)")
      .required();
  table.add("--chunks", "N", perplexity.chunks, "Score only the first N chunks");
  declare(table, perplexity.model);
}

void declare(OptionTable& table, PullArguments& pull) {
  table.add("REPO[:QUANT]", "", pull.source.repository, "The model on the hub, or the address of its page").required();
  declare(table, pull.source.hub);
  table.add("--mmproj-auto,!--no-mmproj", "", pull.with_mmproj, "Fetch the image encoder too (default)");
}

void declare(OptionTable& /*table*/, ListArguments& /*list*/) {}

void declare(OptionTable& table, RemoveArguments& remove) {
  table.add("REPO[:QUANT]", "", remove.reference, "One quantization, or without :QUANT the whole repository")
      .required();
}

void declare(OptionTable& /*table*/, DevicesArguments& /*devices*/) {}

void declare(OptionTable& table, CheckArguments& check) {
  table.add("--time-limit,!--no-time-limit", "", check.has_time_limit, "End within a minute (default), or try all");
  declare(table, check.device, check.backend);
}

}  // namespace sluice::cli
