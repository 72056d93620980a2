#pragma once

// What each command is asked, and the rows of the table of options that set it.

#include <optional>
#include <string>
#include <vector>

#include "setup/arguments.h"

namespace sluice::cli {

struct TextSource {
  std::optional<std::string> text;
  std::optional<std::string> file;
};

struct RunArguments {
  ModelArguments model;
  SamplingArguments sampling;
  ChatArguments chat;
  TextSource prompt;
  std::vector<std::string> images;
  std::optional<std::string> system;
  int max_tokens = -1;
  std::vector<std::string> stop_strings;
  bool raw = false;
  std::optional<std::string> json_schema;
};

struct ServeArguments {
  ModelArguments model;
  SamplingArguments sampling;
  ChatArguments chat;
  std::string host = "127.0.0.1";
  int port = 8080;
  std::vector<std::string> aliases;
  bool webui = true;
  int sleep_idle_seconds = -1;
  int max_tokens = -1;
  std::optional<std::string> api_keys;
  std::optional<std::string> api_key_file;
  std::vector<std::string> allowed_hosts;
  std::vector<std::string> allowed_origins;
  int max_queue = 256;
  int max_connections = 1024;
  double timeout = 15;
  double ping_interval = 5;
  std::string models_dir;
  std::string models_preset;
  int models_max = 4;
  std::optional<int64_t> models_margin;  // bytes
  bool models_autoload = true;
  std::optional<std::string> worker;  // the router runs this process, for the model of that name
  std::vector<std::string> words;     // of the command line, after `serve`
};

struct BenchArguments {
  ModelArguments model;
  SamplingArguments sampling;
  std::vector<int> prompts{512};
  std::vector<int> generations{128};
  std::vector<int> depths{0};
  std::vector<int> parallels{1};
  std::vector<std::string> image_sizes;
  int repetitions = 5;
  std::optional<double> synthetic_length;
  bool timeline = false;
  std::string output = "md";
};

struct InspectArguments {
  ModelArguments model;
  bool json = false;
};

struct LogitsArguments {
  ModelArguments model;
  std::string tokens_file;
  std::string output;
  std::optional<int> decode_from;
  std::vector<std::string> images;
};

struct TokenizeArguments {
  ModelSource source;
  TextSource text;
  bool no_bos = false;
  bool no_parse_special = false;
};

struct PerplexityArguments {
  ModelArguments model;
  std::string file;
  int chunks = -1;
};

struct PullArguments {
  ModelSource source;
  bool with_mmproj = true;
};

struct ListArguments {};

struct RemoveArguments {
  std::string reference;
};

struct DevicesArguments {};

struct CheckArguments {
  std::string device = "auto";
  BackendOptions backend;
  bool has_time_limit = true;
};

void declare(OptionTable& table, RunArguments& run);
void declare(OptionTable& table, ServeArguments& serve);
void declare(OptionTable& table, BenchArguments& bench);
void declare(OptionTable& table, InspectArguments& inspect);
void declare(OptionTable& table, LogitsArguments& logits);
void declare(OptionTable& table, TokenizeArguments& tokenize);
void declare(OptionTable& table, PerplexityArguments& perplexity);
void declare(OptionTable& table, PullArguments& pull);
void declare(OptionTable& table, ListArguments& list);
void declare(OptionTable& table, RemoveArguments& remove);
void declare(OptionTable& table, DevicesArguments& devices);
void declare(OptionTable& table, CheckArguments& check);

}  // namespace sluice::cli
