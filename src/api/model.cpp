#include "api/model.h"

#include <cstdlib>

#include "api/status.h"
#include "api/structs.h"
#include "checkpoint/hub/hub.h"

namespace sluice::api {
namespace {

std::optional<int> unless_zero(int32_t value) { return value != 0 ? std::optional(value) : std::nullopt; }

PlacementArguments placement_arguments(const sluice_model_options& given) {
  return {.gpu_layers = given.gpu_layers ? std::to_string(*given.gpu_layers) : "",
          .all_experts_in_host = given.cpu_moe != 0,
          .host_expert_layers = unless_zero(given.cpu_moe_layers),
          .resident_percent = optional_at(given.resident_experts),
          .profile = string_or(given.expert_profile),
          .profile_to_write = string_or(given.save_expert_profile),
          .adapts = given.adapt_experts != 0,
          .worker = string_or(given.host_experts, PlacementArguments{}.worker)};
}

ModelArguments model_arguments(const sluice_model_options& given) {
  ModelArguments arguments;
  arguments.source = {.path = string_or(given.path), .repository = string_or(given.repository)};
  require(arguments.source.path.empty() != arguments.source.repository.empty(), "give either a path or a repository");
  arguments.device = string_or(given.device, arguments.device);
  arguments.context = given.context;
  arguments.parallel = unless_zero(given.parallel);
  arguments.unified = given.no_kv_unified == 0;
  arguments.prompt_rows = unless_zero(given.ubatch_size);
  arguments.threads = given.threads;
  arguments.key_format = string_or(given.cache_type_k, arguments.key_format);
  arguments.value_format = string_or(given.cache_type_v, arguments.value_format);
  arguments.vram_mib = unless_zero(given.vram_mib);
  arguments.cache_ram_mib = optional_at(given.cache_ram_mib);
  arguments.placement = placement_arguments(given);
  arguments.expert_stages = string_or(given.expert_stages, arguments.expert_stages);
  arguments.texture_weights = given.texture_weights != 0;
  arguments.disable = string_or(given.disable, string_or(std::getenv("SLUICE_DISABLE")));
  arguments.draft = {.source = string_or(given.draft),
                     .model = string_or(given.draft_path),
                     .min_tokens = given.draft_min,
                     .max_tokens = optional_at(given.draft_max)};
  return arguments;
}

std::shared_ptr<LoadedModel> load(const ModelSource& source, ModelOptions options, const ChatArguments& chat) {
  options.path = source.path.empty() ? hub::pull(source.repository) : std::filesystem::path(source.path);
  options.sizing.scores_prompts = true;   // for sluice_logits
  options.engine.max_queue = kUnlimited;  // whoever asks is this very program
  auto loaded = std::make_shared<LoadedModel>();
  loaded->model = std::make_unique<Model>(std::move(options));
  loaded->device = loaded->model->backend().device().name;
  try {
    loaded->codec = open_codec(*loaded->model, chat);
  } catch (const Error& error) {
    if (!chat.template_file.empty()) throw;
    loaded->codec_error = error.what();
  }
  loaded->engine = loaded->model->start();
  return loaded;
}

const Tokenizer& tokenizer_for(const sluice_model* model, uint32_t flags) {
  require(flags <= (SLUICE_ADD_SPECIAL | SLUICE_SPECIAL_TEXT), "flags has unknown bits: {:#x}", flags);
  return pointee(model, "model").loaded->model->tokenizer();
}

void require_room(size_t needed, size_t capacity) {
  if (needed <= capacity) return;
  throw StatusError(SLUICE_BUFFER_TOO_SMALL, fmt::format("capacity is {}, and the result needs {}", capacity, needed));
}

template <class Result, class T>
void copy_out(const Result& result, std::span<T> buffer, size_t& size) {
  size = result.size();
  require_room(size, buffer.size());
  std::ranges::copy(result, buffer.begin());
}

}  // namespace
}  // namespace sluice::api

using namespace sluice;
using namespace sluice::api;

int sluice_model_load(const sluice_model_options* options, sluice_model** model) {
  ModelArguments arguments;
  ModelOptions checked;
  ChatArguments chat;
  const int status = guarded(SLUICE_INVALID_ARGUMENT, [&] {
    pointee(model, "model") = nullptr;
    const sluice_model_options given = read_struct(options, "options");
    arguments = model_arguments(given);
    checked = model_options(arguments);
    chat.template_file = string_or(given.chat_template_file);
  });
  if (status != SLUICE_OK) return status;
  return guarded(SLUICE_LOAD_ERROR,
                 [&] { *model = new sluice_model{load(arguments.source, std::move(checked), chat)}; });
}

void sluice_model_free(sluice_model* model) { delete model; }

int sluice_model_get_info(const sluice_model* model, sluice_model_info* info) {
  return guarded(SLUICE_INVALID_ARGUMENT, [&] {
    const LoadedModel& loaded = *pointee(model, "model").loaded;
    write_struct({.name = loaded.model->info().name.c_str(),
                  .family = loaded.model->info().family.c_str(),
                  .device = loaded.device.c_str(),
                  .vocabulary = loaded.engine->vocabulary(),
                  .context = loaded.engine->limits().positions},
                 info, "info");
  });
}

int sluice_tokenize(const sluice_model* model, const char* text, size_t length, uint32_t flags, int32_t* tokens,
                    size_t capacity, size_t* count) {
  return guarded(SLUICE_INVALID_ARGUMENT, [&] {
    const EncodeOptions options{.add_special = (flags & SLUICE_ADD_SPECIAL) != 0,
                                .parse_special = (flags & SLUICE_SPECIAL_TEXT) != 0};
    copy_out(tokenizer_for(model, flags).encode({span_of(text, length, "text").data(), length}, options),
             span_of(tokens, capacity, "tokens"), pointee(count, "count"));
  });
}

int sluice_detokenize(const sluice_model* model, const int32_t* tokens, size_t count, uint32_t flags, char* text,
                      size_t capacity, size_t* length) {
  return guarded(SLUICE_INVALID_ARGUMENT, [&] {
    const Tokenizer& tokenizer = tokenizer_for(model, flags);
    const int vocabulary = std::max(tokenizer.size(), model->loaded->engine->vocabulary());
    const std::span<const Token> ids = span_of(tokens, count, "tokens");
    for (const Token id : ids) require(id >= 0 && id < vocabulary, "token {} is not from 0 to {}", id, vocabulary - 1);
    copy_out(tokenizer.decode(ids, (flags & SLUICE_SPECIAL_TEXT) != 0), span_of(text, capacity, "text"),
             pointee(length, "length"));
  });
}

int sluice_logits(sluice_model* model, const int32_t* tokens, size_t count, size_t first, float* logits,
                  size_t capacity) {
  return guarded(SLUICE_INVALID_ARGUMENT, [&] {
    Engine& engine = *pointee(model, "model").loaded->engine;
    const std::span<const Token> prompt = span_of(tokens, count, "tokens");
    require(first < count, "first is {}, and there are {} tokens", first, count);
    require_room((count - first) * engine.vocabulary(), span_of(logits, capacity, "logits").size());
    Request request{.prompt = {prompt.begin(), prompt.end()}, .max_tokens = 0, .logits_from = static_cast<int>(first)};
    request.on_logits = [=](int position, std::span<const float> row) {
      std::ranges::copy(row, logits + (position - first) * row.size());
    };
    const Update update = engine.submit(std::move(request)).take_all();
    if (update.finish == FinishReason::Failed) throw StatusError(SLUICE_DEVICE_ERROR, update.error);
  });
}
