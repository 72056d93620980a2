#include "cli/foreign_flags.h"

#include <algorithm>
#include <string_view>

namespace sluice::cli {
namespace {

struct Foreign {
  const char* names;
  const char* placeholder = "";
  const char* variable = "";  // after LLAMA_ARG_
  // Of a refused option: the values, between bars, that ask for what sluice does anyway.
  const char* harmless = "off";
};

struct Group {
  const char* reason;
  std::vector<Foreign> options;
};

// clang-format off
std::vector<Group> needless_options() {
  return {
      {"the model's own chat template is always used", {{"--jinja,!--no-jinja", "", "JINJA"}}},
      {"attention is always fused", {{"-fa,--flash-attn", "[on|off|auto]", "FLASH_ATTN"}}},
      {"-ub alone sets the tokens in a step", {{"-b,--batch-size", "N", "BATCH"}}},
      {"batching is always continuous", {{"-cb,--cont-batching,!-nocb,!--no-cont-batching", "", "CONT_BATCHING"}}},
      {"tokens are always drawn on the model's device", {{"-bs,--backend-sampling", "", "BACKEND_SAMPLING"}}},
      {"-t sets the threads for all work, and the system places them", {
          {"-tb,--threads-batch", "N"}, {"--threads-http", "N", "THREADS_HTTP"}, {"--numa", "TYPE", "NUMA"},
          {"-C,--cpu-mask,-Cb,--cpu-mask-batch", "MASK"}, {"-Cr,--cpu-range,-Crb,--cpu-range-batch", "RANGE"},
          {"--cpu-strict,--cpu-strict-batch", "N"}, {"--prio,--prio-batch", "N"}, {"--poll,--poll-batch", "N"}}},
      {"sluice chooses how to read the weights", {
          {"-lm,--load-mode", "MODE", "LOAD_MODE"}, {"-lzm,--lazy-mode", "MODE", "LAZY_MODE"},
          {"--mmap,!--no-mmap", "", "MMAP"}, {"--mlock", "", "MLOCK"}, {"-dio,--direct-io,!-ndio,!--no-direct-io"},
          {"--repack,!-nr,!--no-repack", "", "REPACK"}, {"--no-host", "", "NO_HOST"}, {"--warmup,!--no-warmup"}}},
      {"what no flag sets is fitted to memory; --vram caps that, and -c sets the context", {
          {"-fit,--fit", "[on|off]", "FIT"}, {"-fitt,--fit-target", "MIB", "FIT_TARGET"},
          {"-fitc,--fit-ctx", "N", "FIT_CTX"}, {"-ncffn,--n-cpu-ffn", "N", "N_CPU_FFN"},
          {"--op-offload,!--no-op-offload"}}},
      {"experts fill the device's free memory; see --adapt-experts and --host-experts", {
          {"--moe-cache-mib", "MIB", "MOE_CACHE_MIB"}, {"--moe-cache-cpu-share", "X", "MOE_CACHE_CPU_SHARE"}}},
      {"every cached prefix is reused, for every kind of layer", {
          {"--cache-reuse", "N", "CACHE_REUSE"}, {"--swa-full", "", "SWA_FULL"}, {"-sps,--slot-prompt-similarity", "X"},
          {"-ctxcp,--ctx-checkpoints,--swa-checkpoints", "N", "CTX_CHECKPOINTS"}, {"-dt,--defrag-thold", "X"},
          {"-cms,--checkpoint-min-step", "N", "CHECKPOINT_MIN_SPACING_NT"},
          {"--cache-idle-slots,!--no-cache-idle-slots", "", "CACHE_IDLE_SLOTS"}}},
      {"a context is never shifted", {{"--keep", "N"}}},
      {"drafting tunes itself, and never changes a reply", {
          {"--spec-default"}, {"-lcs,--lookup-cache-static,-lcd,--lookup-cache-dynamic", "FILE"},
          {"--spec-draft-p-min,--draft-p-min", "X", "SPEC_DRAFT_P_MIN"},
          {"--spec-draft-p-split,--draft-p-split", "X", "SPEC_DRAFT_P_SPLIT"},
          {"--spec-draft-sampling", "MODE", "SPEC_DRAFT_SAMPLING"}, {"--spec-draft-n-ubatch", "N", "SPEC_DRAFT_N_UBATCH"},
          {"--spec-draft-backend-sampling,!--no-spec-draft-backend-sampling", "", "SPEC_DRAFT_BACKEND_SAMPLING"},
          {"--spec-ngram-mod-n-min,--spec-ngram-mod-n-max,--spec-ngram-mod-n-match", "N"},
          {"--spec-ngram-simple-size-n,--spec-ngram-simple-size-m,--spec-ngram-simple-min-hits", "N"},
          {"--spec-ngram-map-k-size-n,--spec-ngram-map-k-size-m,--spec-ngram-map-k-min-hits", "N"},
          {"--spec-ngram-map-k4v-size-n,--spec-ngram-map-k4v-size-m,--spec-ngram-map-k4v-min-hits", "N"},
          {"--spec-ngram-size-n,--spec-ngram-size-m,--spec-ngram-min-hits", "N"}}},
      {"a draft model has the device, threads and cache settings of the main one", {
          {"--spec-draft-ngl,-ngld,--gpu-layers-draft,--n-gpu-layers-draft", "N", "N_GPU_LAYERS_DRAFT"},
          {"--spec-draft-device,-devd,--device-draft", "NAME"}, {"-cd,--ctx-size-draft", "N"},
          {"--spec-draft-type-k,-ctkd,--cache-type-k-draft", "TYPE", "SPEC_DRAFT_CACHE_TYPE_K"},
          {"--spec-draft-type-v,-ctvd,--cache-type-v-draft", "TYPE", "SPEC_DRAFT_CACHE_TYPE_V"},
          {"--spec-draft-threads,-td,--threads-draft,--spec-draft-threads-batch,-tbd,--threads-batch-draft", "N"},
          {"--spec-draft-cpu-mask,-Cd,--cpu-mask-draft,--spec-draft-cpu-mask-batch,-Cbd,--cpu-mask-batch-draft", "MASK"},
          {"--spec-draft-cpu-range,-Crd,--cpu-range-draft", "RANGE"},
          {"--spec-draft-cpu-strict,--cpu-strict-draft,--spec-draft-cpu-strict-batch,--cpu-strict-batch-draft", "N"},
          {"--spec-draft-prio,--prio-draft,--spec-draft-prio-batch,--prio-batch-draft", "N"},
          {"--spec-draft-poll,--poll-draft,--spec-draft-poll-batch,--poll-batch-draft", "N"},
          {"--spec-draft-override-tensor,-otd,--override-tensor-draft", "RULES"},
          {"--spec-draft-cpu-moe,-cmoed,--cpu-moe-draft", "", "SPEC_DRAFT_CPU_MOE"},
          {"--spec-draft-n-cpu-moe,--spec-draft-ncmoe,-ncmoed,--n-cpu-moe-draft", "N", "SPEC_DRAFT_N_CPU_MOE"}}},
      {"sluice has no Mirostat, adaptive-p or dynamic temperature to tune", {
          {"--mirostat-lr,--mirostat-ent,--adaptive-decay,--dynatemp-exp", "X"}}},
      {"the image encoder runs on the model's device, an image at a time", {
          {"-mmdev,--mmproj-device", "NAME"}, {"--mtmd-batch-max-tokens", "N", "MTMD_BATCH_MAX_TOKENS"}}},
      {"sluice takes no video and makes no sound", {
          {"--video-fps", "X", "VIDEO_FPS"},
          {"--video-timestamp-interval", "N", "VIDEO_TIMESTAMP_INTERVAL"},
          {"--video-ffmpeg-dir", "DIR", "VIDEO_FFMPEG_DIR"}, {"--tts-lang,--tts-voice", "NAME"}}},
      {"the server's routes are always the same", {
          {"--metrics", "", "ENDPOINT_METRICS"}, {"--props", "", "ENDPOINT_PROPS"},
          {"--slots,!--no-slots", "", "ENDPOINT_SLOTS"}}},
      {"--allow-origin alone says which web pages may call the server", {
          {"--cors-methods", "METHODS", "CORS_METHODS"}, {"--cors-headers", "HEADERS", "CORS_HEADERS"},
          {"--cors-credentials,!--no-cors-credentials", "", "CORS_CREDENTIALS"}}},
      {"the log is always plain text, with timings", {
          {"--perf,!--no-perf", "", "PERF"}, {"--log-prefix,!--no-log-prefix", "", "LOG_PREFIX"},
          {"--log-colors", "[on|off|auto]", "LOG_COLORS"}, {"-co,--color", "[on|off|auto]"}, {"--verbose-prompt"}}},
      {"run chats at a terminal, and answers once if it is given a prompt", {
          {"-cnv,--conversation,-st,--single-turn,-i,--interactive,--no-display-prompt,--simple-io"}}},
      {"it only describes a model", {{"--tags", "TAGS", "TAGS"}}},
      {"sluice loads no adapters", {{"--lora-init-without-apply"}}},
  };
}

std::vector<Group> refused_options() {
  return {
      {"put a proxy such as HAProxy in front of the server", {
          {"--ssl-key-file", "FILE", "SSL_KEY_FILE", ""}, {"--ssl-cert-file", "FILE", "SSL_CERT_FILE", ""},
          {"--api-prefix", "PREFIX", "API_PREFIX", "/"}, {"--path", "DIR", "STATIC_PATH", ""},
          {"--reuse-port", "", "REUSE_PORT"}, {"--connect", "", "CONNECT"}, {"--connect-code", "CODE", "CONNECT_CODE"}}},
      {"the server runs no tools; its clients do", {
          {"--tools", "TOOLS", "TOOLS"}, {"--tools-runtime", "NAME", "TOOLS_RUNTIME", "none"},
          {"-ag,--agent,!-no-ag,!--no-agent", "", "AGENT"},
          {"--allow-unauthenticated-tools", "", "ALLOW_UNAUTHENTICATED_TOOLS"},
          {"--mcp-servers-config", "FILE", "MCP_SERVERS_CONFIG"}, {"--mcp-servers-json", "JSON", "MCP_SERVERS_JSON"},
          {"--ui-mcp-proxy,--webui-mcp-proxy,!--no-ui-mcp-proxy,!--no-webui-mcp-proxy", "", "UI_MCP_PROXY"},
          {"--ui-mcp-proxy-allow-private-urls", "", "UI_MCP_PROXY_ALLOW_PRIVATE_URLS"}}},
      {"the chat page keeps its settings in the browser", {
          {"--ui-config,--webui-config", "JSON", "UI_CONFIG", "{}"},
          {"--ui-config-file,--webui-config-file", "FILE", "UI_CONFIG_FILE"}}},
      {"the log is plain text, and holds no prompts", {
          {"--log-jsonl,!--no-log-jsonl", "", "LOG_JSONL"}, {"--log-prompts-dir", "DIR"}}},
      {"a context is never shifted; raise -c instead", {{"--context-shift,!--no-context-shift", "", "CONTEXT_SHIFT"}}},
      {"use --no-kv-unified, which gives each sequence -c / -np tokens", {
          {"--kv-unified-per-slot", "N", "KV_UNIFIED_PER_SLOT"}}},
      {"merge the adapter into the model instead", {
          {"--lora,--lora-scaled,--control-vector,--control-vector-scaled", "FILE"},
          {"--control-vector-layer-range", "LIST"}}},
      {"the server fetches no URL and opens no path for a request; send images as base64", {
          {"--media-path", "DIR"}, {"--media-allow-private-urls", "", "MEDIA_ALLOW_PRIVATE_URLS"}}},
      {"download the file and give it to --mmproj, or use -hf", {{"-mmu,--mmproj-url", "URL", "MMPROJ_URL"}}},
      {"a model runs on this machine's devices, which --device names", {{"--rpc", "SERVERS", "RPC"}}},
      {"the cache lies on the model's device; -ctk q8_0 -ctv q8_0 halves it", {
          {"-kvo,--kv-offload,!-nkvo,!--no-kv-offload", "", "KV_OFFLOAD", "on"}}},
      {"sluice checks the weights' shapes and sizes, but not their values", {{"--check-tensors"}}},
      {"a split model's parts are found by their names, and its n-grams must be among them", {{"--ple,--shard", "FILES", "SHARD"}}},
      {"name the model with -hf REPO[:QUANT], or its file with -m", {
          {"-mu,--model-url", "URL", "MODEL_URL"}, {"-dr,--docker-repo", "REPO", "DOCKER_REPO"},
          {"--embd-gemma-default,--fim-qwen-1.5b-default,--fim-qwen-3b-default,--fim-qwen-7b-default"},
          {"--fim-qwen-7b-spec,--fim-qwen-14b-spec,--fim-qwen-30b-default,--gpt-oss-20b-default"},
          {"--gpt-oss-120b-default,--vision-gemma-4b-default,--vision-gemma-12b-default"}}},
      {"sluice lacks that sampler", {
          {"--mirostat", "N", "", "0"}, {"--dynatemp-range", "X", "", "0"}, {"--adaptive-target", "X", "", "-1"}}},
      {"the samplers always run in llama.cpp's default order", {
          {"--samplers", "NAMES", "", "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"},
          {"--sampler-seq,--sampling-seq", "LETTERS", "", "edskypmxt"}}},
      {"send a JSON schema with each request to `sluice serve`", {
          {"--grammar", "GRAMMAR"}, {"--grammar-file", "FILE"}, {"-j,--json-schema", "SCHEMA"},
          {"-jf,--json-schema-file", "FILE"}}},
      {"send `stop` with each request", {{"-r,--reverse-prompt", "TEXT"}}},
      {"a chat's reply is always parsed; /v1/completions and run --raw give the text itself", {
          {"--skip-chat-parsing,!--no-skip-chat-parsing", "", "SKIP_CHAT_PARSING"}, {"-sp,--special"}}},
      {"a last message of the assistant's is always continued", {
          {"--prefill-assistant,!--no-prefill-assistant", "", "PREFILL_ASSISTANT", "on"}}},
      {"`sluice bench --spec-synth-len` sets how many drafts are accepted", {
          {"--spec-synth-len", "L", "SPEC_SYNTH_LEN"}, {"--spec-synth-rates", "RATES", "SPEC_SYNTH_RATES"}}},
      {"/infill always puts the prefix before the suffix", {{"--spm-infill"}}},
      {"sluice's own completions are installed with it", {{"--completion-bash"}}},
  };
}
// clang-format on

bool is_same_number(const OptionValue& value, const std::string& text) try {
  return value.as<double>() == OptionValue{.text = text}.as<double>();
} catch (const UsageError&) {
  return false;
}

bool is_harmless(const Foreign& option, const OptionValue& value) {
  const bool is_switch = std::string_view(option.placeholder).empty();
  const std::string text = !is_switch ? value.text : value.as<bool>() ? "on" : "off";
  const auto matches = [&](const std::string& harmless) { return text == harmless || is_same_number(value, harmless); };
  return text.empty() || std::ranges::any_of(split_list(option.harmless, '|'), matches);
}

void add_unless_known(OptionTable& table, const Foreign& option, const OptionReader& read) {
  if (table.find_flag(split_list(option.names, ',').front()) != nullptr) return;
  Option& row = table.add(option.names, option.placeholder, read, "");
  // A variable such as LLAMA_ARG_CONTEXT_SHIFT says nothing to a command that loads no model.
  const bool loads_model = table.find_flag("--model") != nullptr;
  if (loads_model && *option.variable != '\0') row.variable(std::string("LLAMA_ARG_") + option.variable);
}

}  // namespace

void declare_foreign_flags(OptionTable& table, bool serving, std::vector<std::string>& notices) {
  std::vector<Group> needless = needless_options();
  std::vector<Group> refused = refused_options();
  // The server takes no text from its command line, so only there does it make no difference.
  (serving ? needless : refused).push_back({"text is taken as it is typed", {{"-e,--escape,!--no-escape"}}});

  for (const Group& group : needless) {
    const auto notice = [&notices, reason = group.reason](const OptionValue& value) {
      notices.push_back(fmt::format("{} has no effect: {}", value.name, reason));
    };
    for (const Foreign& option : group.options) add_unless_known(table, option, notice);
  }
  for (const Group& group : refused) {
    for (const Foreign& option : group.options) {
      add_unless_known(table, option, [&notices, option, reason = group.reason](const OptionValue& value) {
        if (value.repeats && std::string_view(option.placeholder) == "LIST") return;
        require(is_harmless(option, value), "{} is not supported: {}", value.name, reason);
        notices.push_back(fmt::format("{} has no effect: {}", value.name, reason));
      });
    }
  }
}

}  // namespace sluice::cli
