#include "api/model.h"

#include <functional>
#include <type_traits>
#include "api/settings.h"
#include "api/status.h"
#include "api/structs.h"
#include "setup/fetching.h"

namespace sluice::api {
namespace {

template <class T>
void add_unless_zero(std::vector<KeyValue>& settings, const char* key, T field) {
  if (field == T{}) return;
  if constexpr (std::is_same_v<T, const char*>) {
    if (*field != '\0' || std::string_view(key) == "disable") settings.push_back({key, field});
  } else if constexpr (std::is_pointer_v<T>) {
    settings.push_back({key, fmt::format("{}", *field)});
  } else {
    settings.push_back({key, fmt::format("{}", field)});
  }
}

std::vector<KeyValue> settings_of(const sluice_model_options& given) {
  std::vector<KeyValue> settings;
#define FIELD(name) add_unless_zero(settings, #name, given.name)
#define SWITCH(name) add_unless_zero(settings, #name, given.name != 0)
  FIELD(path);
  FIELD(repository);
  FIELD(chat_template_file);
  FIELD(device);
  FIELD(threads);
  FIELD(context);
  FIELD(parallel);
  SWITCH(no_kv_unified);
  FIELD(ubatch_size);
  FIELD(vram_mib);
  FIELD(cache_type_k);
  FIELD(cache_type_v);
  FIELD(cache_ram_mib);
  FIELD(gpu_layers);
  SWITCH(cpu_moe);
  FIELD(cpu_moe_layers);
  FIELD(resident_experts);
  FIELD(expert_profile);
  FIELD(save_expert_profile);
  FIELD(host_experts);
  SWITCH(adapt_experts);
  FIELD(draft_min);
  FIELD(draft_max);
  FIELD(draft);
  FIELD(draft_path);
  SWITCH(texture_weights);
  FIELD(expert_stages);
  FIELD(disable);
#undef FIELD
#undef SWITCH
  return settings;
}

std::shared_ptr<LoadedModel> load(const ModelSource& source, ModelOptions options, const ChatArguments& chat) {
  options.sizing.scores_prompts = true;   // for sluice_logits
  options.engine.max_queue = kUnlimited;  // whoever asks is this very program
  auto loaded = std::make_shared<LoadedModel>();
  loaded->model = std::make_unique<Model>(fetch_files(source, std::move(options)));
  loaded->device = loaded->model->backend().device().name;
  try {
    loaded->codec = open_codec(*loaded->model, chat);
  } catch (const Error& error) {
    if (!chat.template_file.empty() || chat.templates) throw;
    loaded->codec_error = error.what();
  }
  loaded->images = std::make_unique<ChatImages>(*loaded->model);
  loaded->engine = loaded->model->start();
  return loaded;
}

int open_model(const std::function<std::vector<KeyValue>()>& get_settings, sluice_model** model,
               std::function<bool()> cancelled = {}) {
  ModelArguments arguments;
  arguments.source.hub.cancelled = std::move(cancelled);
  ChatArguments chat;
  ModelOptions options;
  const int status = guarded(SLUICE_INVALID_ARGUMENT, [&] {
    pointee(model, "model") = nullptr;
    const std::vector<KeyValue> settings = get_settings();
    OptionTable table;
    declare(table, arguments);
    declare(table, chat);
    table.take_variables("SLUICE_");
    table.take_settings(settings);
    require(table.is_given("--model") != table.is_given("--hf-repo"), "give either a path or a repository");
    table.apply();
    options = model_options(arguments);
  });
  if (status != SLUICE_OK) return status;
  return guarded(SLUICE_LOAD_ERROR,
                 [&] { *model = new sluice_model{load(arguments.source, std::move(options), chat)}; });
}

const Tokenizer& tokenizer_for(const sluice_model* model, uint32_t flags) {
  require(flags <= (SLUICE_ADD_SPECIAL | SLUICE_SPECIAL_TEXT), "flags has unknown bits: {:#x}", flags);
  return pointee(model, "model").loaded->model->tokenizer();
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

int sluice_model_open(const char* const* settings, size_t count, sluice_model** model) {
  return open_model([&] { return read_settings(settings, count); }, model);
}

int sluice_model_open_cancellable(const char* const* settings, size_t count, sluice_cancel_callback cancelled,
                                  void* user_data, sluice_model** model) {
  return open_model([&] { return read_settings(settings, count); }, model,
                    [=] { return cancelled != nullptr && cancelled(user_data) != 0; });
}

int sluice_model_load(const sluice_model_options* options, sluice_model** model) {
  return open_model([&] { return settings_of(read_struct(options, "options")); }, model);
}

void sluice_model_free(sluice_model* model) { delete model; }

int sluice_model_get_info(const sluice_model* model, sluice_model_info* info) {
  return guarded(SLUICE_INVALID_ARGUMENT, [&] {
    const LoadedModel& loaded = *pointee(model, "model").loaded;
    const std::optional<EmbeddingInfo>& embedding = loaded.model->info().embedding;
    const bool reranks = embedding && embedding->reranks();
    write_struct({.name = loaded.model->info().name.c_str(),
                  .family = loaded.model->info().family.c_str(),
                  .device = loaded.device.c_str(),
                  .vocabulary = loaded.engine->vocabulary(),
                  .context = loaded.engine->limits().positions,
                  .dimensions = embedding && !reranks ? loaded.model->info().width : 0,
                  .reranks = reranks ? 1 : 0,
                  .max_images = loaded.images->can_see() ? ChatImages::kMaxImages : 0},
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
    pointee(model, "model").loaded->model->require_generation();
    Engine& engine = *model->loaded->engine;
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
