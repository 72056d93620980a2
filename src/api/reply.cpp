#include <deque>

#include "api/conversation.h"
#include "api/model.h"
#include "api/settings.h"
#include "api/status.h"
#include "api/structs.h"
#include "base/log.h"

using namespace sluice;
using namespace sluice::api;

// Turns a request's tokens into events, as they are asked for.
struct sluice_reply {
 public:
  sluice_reply(std::shared_ptr<const LoadedModel> model, Request request, std::unique_ptr<ReplyReader> reader)
      : model_(std::move(model)),
        reader_(std::move(reader)),
        seed_(request.sampler.seed),
        has_logprobs_(request.top_logprobs.has_value()),
        usage_{.prompt_tokens = static_cast<int>(request.prompt.size())},
        generation_(model_->engine->submit(std::move(request))) {}

  sluice_event next(Clock::time_point deadline) {
    while (unread_.empty() && finish_ == SLUICE_FINISH_NONE) {
      read(generation_.take(std::min<Clock::duration>(deadline - Clock::now(), std::chrono::hours(1))));
      if (Clock::now() >= deadline) break;
    }
    if (unread_.empty()) {
      return {.kind = finish_ == SLUICE_FINISH_NONE ? SLUICE_EVENT_NONE : SLUICE_EVENT_END, .text = ""};
    }
    current_ = std::move(unread_.front());
    unread_.pop_front();
    return {.kind = kind_of(current_), .text = current_.text.c_str(), .length = current_.text.size()};
  }

  void cancel() { generation_.cancel(); }

  sluice_reply_info info() const {
    return {.finish = unread_.empty() ? finish_ : SLUICE_FINISH_NONE,
            .prompt_tokens = usage_.prompt_tokens,
            .cached_tokens = usage_.cached_tokens,
            .generated_tokens = static_cast<int32_t>(tokens_.size()),
            .tokens = tokens_.data(),
            .seed = static_cast<int64_t>(seed_)};
  }

  const GeneratedToken& scored(size_t index) const {
    require(has_logprobs_, "the reply was started without top_logprobs");
    require(index < scored_.size(), "index is {}, and {} tokens have been read", index, scored_.size());
    return scored_[index];
  }

 private:
  static int kind_of(const ReplyEvent& event) {
    switch (event.kind) {
      case ReplyEvent::Kind::Reasoning: return SLUICE_EVENT_REASONING;
      case ReplyEvent::Kind::ToolCall: return SLUICE_EVENT_TOOL_CALL;
      case ReplyEvent::Kind::ToolArguments: return SLUICE_EVENT_TOOL_ARGUMENTS;
      default: return SLUICE_EVENT_TEXT;
    }
  }

  void read(const Update& update) {
    const auto keep = [&](const std::vector<ReplyEvent>& events) {
      unread_.insert(unread_.end(), events.begin(), events.end());
    };
    usage_ = update.usage;
    for (const GeneratedToken& generated : update.tokens) {
      if (reader_->stopped()) break;
      tokens_.push_back(generated.token);
      if (has_logprobs_) scored_.push_back(generated);
      const bool ends = update.finish == FinishReason::Stop && &generated == &update.tokens.back();
      if (!ends) keep(reader_->read(generated.token));
    }
    if (!reader_->stopped()) {
      if (!update.finish) return;
      if (update.finish == FinishReason::Failed) throw StatusError(SLUICE_DEVICE_ERROR, update.error);
    }

    generation_.cancel();
    keep(reader_->finish());
    if (reader_->stopped() || update.finish == FinishReason::Stop) {
      finish_ = reader_->reply().unfinished_call ? SLUICE_FINISH_LENGTH : SLUICE_FINISH_STOP;
    } else {
      finish_ = update.finish == FinishReason::Length ? SLUICE_FINISH_LENGTH : SLUICE_FINISH_CANCELLED;
    }
  }

  const std::shared_ptr<const LoadedModel> model_;
  const std::unique_ptr<ReplyReader> reader_;
  const uint64_t seed_;
  const bool has_logprobs_;
  Usage usage_;
  Generation generation_;
  std::vector<Token> tokens_;
  std::vector<GeneratedToken> scored_;  // the same, if log-probabilities were asked for
  std::deque<ReplyEvent> unread_;
  ReplyEvent current_;
  int finish_ = SLUICE_FINISH_NONE;
};

namespace {

sluice_reply_options default_options(const Model& model) {
  const Request request = model.new_request();
  const SamplerSettings& sampler = request.sampler;
  return {.max_tokens = -1,
          .temperature = sampler.temperature,
          .top_k = sampler.top_k,
          .top_p = sampler.top_p,
          .min_p = sampler.min_p,
          .repeat_penalty = sampler.repeat_penalty,
          .frequency_penalty = sampler.frequency_penalty,
          .presence_penalty = sampler.presence_penalty,
          .repeat_last_n = request.penalty_window,
          .seed = -1};
}

struct ReplySettings {
  Request request;
  std::vector<std::string> stop_strings;
};

ReplySettings read_options(const Model& model, const sluice_reply_options* options) {
  sluice_reply_options given = default_options(model);
  if (options != nullptr) given = read_struct(options, "options", given);
  SamplingArguments sampling;
#define FIELD(name) sampling.settings.push_back({#name, fmt::format("{}", given.name)})
  FIELD(temperature);
  FIELD(top_k);
  FIELD(top_p);
  FIELD(min_p);
  FIELD(repeat_penalty);
  FIELD(frequency_penalty);
  FIELD(presence_penalty);
  FIELD(repeat_last_n);
  FIELD(seed);
#undef FIELD
  if (given.ignore_eos != 0) sampling.settings.push_back({"ignore_eos", "on"});
  for (KeyValue& setting : read_settings(given.settings, given.setting_count)) {
    sampling.settings.push_back(std::move(setting));
  }
  ReplySettings settings{new_request(model, sampling)};
  settings.request.top_logprobs = optional_at(given.top_logprobs);
  if (given.max_tokens != -1) settings.request.max_tokens = given.max_tokens;
  for (const char* stop : span_of(given.stop, given.stop_count, "stop")) {
    settings.stop_strings.emplace_back(&pointee(stop, "a stop text"));
  }
  return settings;
}

}  // namespace

int sluice_reply_options_init(const sluice_model* model, sluice_reply_options* options, size_t size) {
  return guarded(SLUICE_INVALID_ARGUMENT, [&] {
    pointee(options, "options").size = size;
    write_struct(default_options(*pointee(model, "model").loaded->model), options, "options");
  });
}

int sluice_chat(sluice_model* model, const sluice_conversation* conversation, const sluice_reply_options* options,
                sluice_reply** reply) {
  return guarded(SLUICE_INVALID_ARGUMENT, [&] {
    pointee(reply, "reply") = nullptr;
    const auto& loaded = pointee(model, "model").loaded;
    loaded->model->require_generation();
    require(loaded->codec != nullptr, "{}", loaded->codec_error);
    auto [request, stop_strings] = read_options(*loaded->model, options);
    const ChatPrompt prompt = loaded->images->fill(request, *loaded->codec, read_conversation(conversation));
    for (const std::string& notice : prompt.notices) log::warn("{}", notice);
    request.guide = loaded->codec->make_guide(prompt);
    *reply = new sluice_reply(loaded, std::move(request), loaded->codec->make_reader(prompt, stop_strings));
  });
}

int sluice_generate(sluice_model* model, const int32_t* tokens, size_t count, const sluice_reply_options* options,
                    sluice_reply** reply) {
  return guarded(SLUICE_INVALID_ARGUMENT, [&] {
    pointee(reply, "reply") = nullptr;
    const auto& loaded = pointee(model, "model").loaded;
    loaded->model->require_generation();
    auto [request, stop_strings] = read_options(*loaded->model, options);
    const std::span<const Token> prompt = span_of(tokens, count, "tokens");
    request.prompt.assign(prompt.begin(), prompt.end());
    *reply = new sluice_reply(loaded, std::move(request), make_raw_reader(loaded->model->tokenizer(), stop_strings));
  });
}

int sluice_reply_next(sluice_reply* reply, int32_t timeout_ms, sluice_event* event) {
  return guarded(SLUICE_INVALID_ARGUMENT, [&] {
    check_size<sluice_event>(pointee(event, "event").size, "event");  // before an event is taken and lost
    const auto deadline =
        timeout_ms < 0 ? Clock::time_point::max() : Clock::now() + std::chrono::milliseconds(timeout_ms);
    write_struct(pointee(reply, "reply").next(deadline), event, "event");
  });
}

void sluice_reply_cancel(sluice_reply* reply) {
  if (reply != nullptr) reply->cancel();
}

int sluice_reply_get_info(const sluice_reply* reply, sluice_reply_info* info) {
  return guarded(SLUICE_INVALID_ARGUMENT, [&] { write_struct(pointee(reply, "reply").info(), info, "info"); });
}

int sluice_reply_get_logprobs(const sluice_reply* reply, size_t index, int32_t* tokens, float* logprobs,
                              size_t capacity, size_t* count) {
  return guarded(SLUICE_INVALID_ARGUMENT, [&] {
    const GeneratedToken& generated = pointee(reply, "reply").scored(index);
    std::vector<TokenLogprob> items{{generated.token, generated.logprob}};
    items.insert(items.end(), generated.top.begin(), generated.top.end());
    pointee(count, "count") = items.size();
    require_room(items.size(), capacity);
    std::ranges::transform(items, span_of(tokens, capacity, "tokens").begin(), &TokenLogprob::token);
    std::ranges::transform(items, span_of(logprobs, capacity, "logprobs").begin(), &TokenLogprob::logprob);
  });
}

void sluice_reply_free(sluice_reply* reply) { delete reply; }
