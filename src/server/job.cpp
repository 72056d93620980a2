#include "server/job.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <ctime>
#include <random>

#include "base/log.h"
#include "engine/engine.h"
#include "engine/logprobs.h"
#include "engine/model.h"
#include "server/prompt_size.h"
#include "text/chat/codec.h"

namespace sluice::server {
namespace {

constexpr size_t kMaxStopStrings = 64;
constexpr size_t kMaxStopBytes = 1024;

void read_sampler(const Field& body, Request& request) {
  SamplerSettings& sampler = request.sampler;
  sampler.temperature = body["temperature"].number().value_or(sampler.temperature);
  sampler.top_k = body["top_k"].integer().value_or(sampler.top_k);
  if (sampler.top_k == -1) sampler.top_k = 0;
  sampler.top_p = body["top_p"].number().value_or(sampler.top_p);
  sampler.min_p = body["min_p"].number().value_or(sampler.min_p);
  sampler.repeat_penalty =
      body["repeat_penalty"].otherwise(body["repetition_penalty"]).number().value_or(sampler.repeat_penalty);
  sampler.frequency_penalty = body["frequency_penalty"].number().value_or(sampler.frequency_penalty);
  sampler.presence_penalty = body["presence_penalty"].number().value_or(sampler.presence_penalty);
  if (const Field seed = body["seed"]; seed && seed.integer() != -1) sampler.seed = *seed.bits();
  request.penalty_window = body["repeat_last_n"].integer().value_or(request.penalty_window);
  if (request.penalty_window == -1) request.penalty_window = kMaxPenaltyWindow;
}

// {"ID": BIAS} or, as llama.cpp also takes, [[ID, BIAS]]. Text may stand for its ids, and false for a ban.
std::vector<LogitBias> read_biases(const Field& field, const Tokenizer& tokenizer) {
  std::vector<LogitBias> biases;
  const auto add = [&](const std::vector<Token>& tokens, const Field& value) {
    const bool banned = value.is_boolean() && value.boolean() == false;
    for (const Token token : tokens) biases.push_back({token, banned ? -INFINITY : value.number().value_or(0)});
    if (biases.size() > kMaxLogitBiases) field.refuse(fmt::format("has more than {} tokens", kMaxLogitBiases));
  };
  const auto encode = [&](const std::string& text) { return tokenizer.encode(text, {.add_special = false}); };

  if (field.is_array()) {
    for (const Field& item : field.items()) {
      const std::vector<Field> pair = item.items();
      if (pair.size() != 2) item.refuse("must be a token and its bias");
      add(pair[0].is_string() ? encode(pair[0].string()) : std::vector{pair[0].integer().value_or(-1)}, pair[1]);
    }
    return biases;
  }
  for (const Field& member : field.members()) {
    const std::string& key = member.key();
    Token token = -1;
    const bool is_id = std::from_chars(key.data(), key.data() + key.size(), token).ptr == key.data() + key.size();
    add(is_id ? std::vector{token} : encode(key), member);
  }
  return biases;
}

std::vector<std::string> read_stop_strings(const Field& field) {
  std::vector<std::string> stops;
  for (const Field& stop : field.is_string() ? std::vector{field} : field.items()) {
    stops.push_back(stop.string());
    if (stops.size() > kMaxStopStrings || stops.back().size() > kMaxStopBytes) {
      field.refuse(fmt::format("may have {} strings of up to {} bytes", kMaxStopStrings, kMaxStopBytes));
    }
  }
  return stops;
}

// What llama.cpp's clients may ask for, and would not notice the lack of.
void refuse_unsupported(const Field& body) {
  if (!body["grammar"].string_or("").empty()) body["grammar"].refuse("is not supported; use a JSON schema");
  for (const char* name : {"mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"}) {
    if (body[name].number().value_or(0) != 0) {
      body[name].refuse("is not supported; the samplers are temperature, top_k, top_p, min_p and the penalties");
    }
  }
}

Tokens unwritten_tokens(Choice& choice) {
  return Tokens(choice.tokens).subspan(std::exchange(choice.tokens_written, choice.tokens.size()));
}

}  // namespace

Job::Job(const Call& call)
    : call_(call),
      streams_(call.body["stream"].boolean().value_or(false)),
      created_(std::time(nullptr)),
      settings_(call.service.new_request()),
      stop_strings_(read_stop_strings(call.body["stop_sequences"].otherwise(call.body["stop"]))) {
  const Field& body = call.body;
  refuse_unsupported(body);
  read_sampler(body, settings_);
  settings_.biases = read_biases(body["logit_bias"], call.service.model.tokenizer());
  for (const char* name : {"n_predict", "max_tokens", "max_completion_tokens", "max_output_tokens"}) {
    if (const int most = body[name].integer().value_or(-1); most != -1) settings_.max_tokens = most;
  }
  if (body["ignore_eos"].boolean() == true) settings_.stop_tokens.clear();
  settings_.reuse_cache = body["cache_prompt"].boolean().value_or(true);
  settings_.on_update = call.exchange.waker();
}

void Job::set_choices(const Field& count) { per_prompt_ = count ? count.integer_in(1, kMaxChoices) : 1; }

void Job::set_logprobs(const Field& top) { settings_.top_logprobs = top ? top.integer_in(0, kMaxTopLogprobs) : 0; }

void Job::add(const Conversation& conversation) {
  std::vector<std::string_view> texts;
  for (const ChatMessage& message : conversation.messages) {
    if (message.role != MessageRole::Assistant) texts.push_back(message.content);  // templates drop old reasoning
  }
  refuse_if_far_too_long(texts, call_.service);
  const ChatPrompt prompt = call_.service.codec.encode(conversation);
  add_choices(prompt.tokens, &prompt);
}

void Job::add(const std::vector<Token>& prompt) { add_choices(prompt, nullptr); }

void Job::add_choices(const std::vector<Token>& prompt, const ChatPrompt* chat) {
  const Service& service = call_.service;
  const int context = service.engine.limits().positions;
  if (std::ssize(prompt) > context) throw PromptTooLong(std::ssize(prompt), context);  // before it is copied
  require(std::ssize(choices_) + per_prompt_ <= kMaxChoices, "a request may ask for {} replies at most", kMaxChoices);

  for (int number = 0; number < per_prompt_; ++number) {
    Request& request = requests_.emplace_back(settings_);
    request.prompt = prompt;
    if (chat != nullptr) request.boundaries = chat->boundaries;
    request.sampler.seed += number;
    Choice& choice = choices_.emplace_back(Choice{.index = static_cast<int>(choices_.size())});
    choice.usage.prompt_tokens = static_cast<int>(prompt.size());
    if (chat != nullptr) request.guide = service.codec.make_guide(*chat);
    choice.reader = chat != nullptr ? service.codec.make_reader(*chat, stop_strings_)
                                    : make_raw_reader(service.model.tokenizer(), stop_strings_);
    if (!scores_prompts_) continue;

    // The engine's thread has written them all before it gives the first update.
    choice.prompt_tokens = std::make_shared<std::vector<GeneratedToken>>();
    request.on_logits = [prompt, scored = choice.prompt_tokens, top = settings_.top_logprobs.value_or(0)](
                            int position, std::span<const float> logits) {
      if (position + 1 < std::ssize(prompt)) scored->push_back(with_logprobs(prompt[position + 1], logits, top));
    };
  }
}

void Job::run(ReplyWriter& writer) {
  try {
    follow(writer);
  } catch (const std::exception& error) {
    if (call_.exchange.status() == 0) throw;
    log::warn("a stream failed: {}", error.what());
    writer.fail({500, error.what()});
    return call_.exchange.stream(unsent_, true);
  }
  log_result();
  if (streams_) return call_.exchange.stream(unsent_, true);
  call_.exchange.respond(200, "application/json", writer.whole());
}

// However this ends, destroying the generations frees their work.
void Job::follow(ReplyWriter& writer) {
  Exchange& exchange = call_.exchange;
  std::vector<Generation> generations = call_.service.engine.submit(std::move(requests_));
  const Clock::duration interval = call_.service.ping_interval;
  Deadline ping_due = Deadline::max();
  const auto flush = [&] {
    exchange.stream(unsent_);
    unsent_.clear();
    if (interval > Clock::duration::zero()) ping_due = after(interval);
  };

  writer.begin();
  if (streams_) flush();
  while (true) {
    exchange.wait(ping_due);
    for (Choice& choice : choices_) {
      if (!choice.ending) take(choice, generations[choice.index].take(), writer);
      if (choice.ending) generations[choice.index].cancel();
    }
    if (std::ranges::all_of(choices_, [](const Choice& choice) { return choice.ending.has_value(); })) break;
    if (unsent_.empty() && Clock::now() >= ping_due) writer.keep_alive();
    if (!unsent_.empty()) flush();
  }
  writer.end();
}

void Job::take(Choice& choice, Update update, ReplyWriter& writer) const {
  const auto write = [&](const std::vector<ReplyEvent>& events) {
    for (const ReplyEvent& event : events) writer.write(choice, event, unwritten_tokens(choice));
  };
  choice.usage = update.usage;
  for (GeneratedToken& generated : update.tokens) {
    if (choice.reader->stopped()) break;
    ++choice.generated;
    if (update.finish == FinishReason::Stop && &generated == &update.tokens.back()) break;
    const Token token = generated.token;
    if (wants_logprobs()) choice.tokens.push_back(std::move(generated));
    write(choice.reader->read(token));
  }
  if (!choice.reader->stopped()) {
    if (!update.finish) return;
    if (update.finish == FinishReason::Failed) throw ApiError(500, update.error);
  }

  write(choice.reader->finish());
  if (!choice.reader->stopped() && update.finish != FinishReason::Stop) {
    choice.ending = choice.generated < settings_.max_tokens ? Ending::FullContext : Ending::MaxTokens;
  } else if (!choice.reply().tool_calls.empty()) {
    choice.ending = Ending::ToolCalls;
  } else {
    choice.ending = choice.reader->stopped() ? Ending::StopString : Ending::EndToken;
  }
  writer.end_choice(choice, unwritten_tokens(choice));
}

void Job::send_line(std::string_view data) {
  if (streams_) unsent_.append("data: ").append(data).append("\n\n");
}

// In ASCII, since some clients take U+0085 and U+2028 for the end of a line.
void Job::send(const Json& data) {
  if (streams_) send_line(data.dump(-1, ' ', true, Json::error_handler_t::replace));
}

void Job::send(std::string_view event, const Json& data) {
  if (streams_) unsent_.append("event: ").append(event).append("\n");
  send(data);
}

TokenCounts Job::counts() const {
  TokenCounts counts;
  for (const Choice& choice : choices_) {
    counts.generated += choice.generated;
    counts.reasoning += choice.reader->reasoning_tokens();
    if (choice.index % per_prompt_ != 0) continue;
    counts.prompt += choice.usage.prompt_tokens;
    counts.cached += choice.usage.cached_tokens;
  }
  return counts;
}

void Job::log_result() const {
  const TokenCounts tokens = counts();
  const Usage& usage = choices_.front().usage;
  log::info("{} 200: waited {:.2f} s, read {} tokens ({} cached) in {:.2f} s, generated {} in {:.2f} s",
            call_.exchange.path(), usage.queue_seconds(), tokens.prompt, tokens.cached, usage.prompt_seconds(),
            tokens.generated, usage.generation_seconds());
}

std::string new_id(std::string_view prefix) {
  std::random_device random;
  return fmt::format("{}{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

}  // namespace sluice::server
