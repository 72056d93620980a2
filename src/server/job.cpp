#include "server/job.h"

#include <algorithm>

#include <ctime>
#include <random>
#include <utility>

#include "base/log.h"
#include "engine/engine.h"
#include "engine/logprobs.h"
#include "engine/model.h"
#include "server/chat_fields.h"
#include "server/foreign_fields.h"
#include "server/job_log.h"
#include "server/line_limits.h"
#include "server/prompt_size.h"
#include "server/sampling_fields.h"
#include "text/chat/codec.h"
#include "text/chat/reader.h"

namespace sluice::server {
namespace {

Tokens unwritten_tokens(Choice& choice) {
  return Tokens(choice.tokens).subspan(std::exchange(choice.tokens_written, choice.tokens.size()));
}

// How many of the likeliest tokens come with each one, under any API's name for that.
std::optional<int> read_logprobs(const Field& body) {
  const auto count = [](const Field& top) { return top ? top.integer_in(0, Job::kMaxTopLogprobs) : 0; };
  const Field wanted = body["logprobs"];
  if (wanted.is_number()) return std::max(count(wanted), count(body["n_probs"]));
  const int top = std::max(wanted.boolean() == false ? 0 : count(body["top_logprobs"]), count(body["n_probs"]));
  return top > 0 || wanted.boolean() == true ? std::optional(top) : std::nullopt;
}

}  // namespace

Job::Job(const Call& call)
    : call_(call),
      streams_(call.body["stream"].boolean().value_or(false)),
      times_every_chunk_(call.body["timings_per_token"].boolean().value_or(false)),
      returns_progress_(call.body["return_progress"].boolean().value_or(false)),
      created_(std::time(nullptr)),
      ping_interval_(call.service.ping_interval),
      settings_(call.service.new_request()),
      stop_strings_(read_stop_strings(call.body)) {
  call.service.model.require_generation();
  const Field& body = call.body;
  check_foreign_fields(body, warnings_);
  // --ignore-eos leaves a new request without end tokens.
  ignores_end_ = body["ignore_eos"].boolean().value_or(settings_.stop_tokens.empty());
  settings_.stop_tokens = ignores_end_ ? std::vector<Token>() : call.service.model.new_request().stop_tokens;
  read_sampling(body, call.service.model.tokenizer(), settings_, warnings_);
  settings_.penalty_scope = PenaltyScope::Reply;
  settings_.owner = call.owner();
  settings_.reuse_cache = body["cache_prompt"].boolean().value_or(settings_.reuse_cache);
  settings_.on_update = call.exchange.waker();
  if (const Field count = body["n"].otherwise(body["n_cmpl"])) per_prompt_ = count.integer_in(1, kMaxChoices);
  settings_.top_logprobs = read_logprobs(body);
  if (const auto seconds = body["sse_ping_interval"].integer()) ping_interval_ = std::chrono::seconds(*seconds);
}

void Job::end_at(std::span<const Token> tokens) {
  if (ignores_end_) return;
  settings_.stop_tokens.insert(settings_.stop_tokens.end(), tokens.begin(), tokens.end());
}

void Job::require_one_choice() const {
  if (per_prompt_ > 1) call_.body["n"].otherwise(call_.body["n_cmpl"]).refuse("must be 1: this API gives one reply");
}

void Job::add(const Conversation& conversation) {
  std::vector<std::string_view> texts;
  for (const ChatMessage& message : conversation.messages) {
    // Templates drop the reasoning in the assistant's earlier messages.
    if (message.role != MessageRole::Assistant || &message == &conversation.messages.back())
      texts.push_back(message.content);
  }
  refuse_if_far_too_long(texts, call_.service);
  const ChatPrompt prompt = call_.service.images.fill(settings_, call_.service.codec, conversation);
  for (const std::string& notice : prompt.notices) warnings_.add(notice);
  yield_stops_to(conversation.response_format);
  add_choices(prompt.tokens, &prompt);
}

void Job::add(const std::vector<Token>& prompt) {
  raw_format_ = find_format(call_.body);
  yield_stops_to(raw_format_);
  add_choices(prompt, nullptr);
}

void Job::yield_stops_to(const ResponseFormat& format) {
  if (format.kind == ResponseFormat::Kind::Text || stop_strings_.empty()) return;
  warnings_.add("stop strings have no effect on JSON, which they could only cut short");
  stop_strings_.clear();
}

std::unique_ptr<TokenGuide> Job::make_guide(const ChatPrompt* chat) {
  if (chat != nullptr) return call_.service.codec.make_guide(*chat);
  if (raw_format_.kind == ResponseFormat::Kind::Text) return nullptr;
  std::vector<std::string> notices;
  std::unique_ptr<TokenGuide> guide = call_.service.codec.make_guide(raw_format_, notices);
  for (const std::string& notice : notices) warnings_.add(notice);
  return guide;
}

std::unique_ptr<ReplyReader> Job::make_reader(const ChatPrompt* chat) const {
  if (chat != nullptr) {
    // Either field asks for reasoning apart from the content, whatever --reasoning-format says.
    const bool apart = call_.body["reasoning_format"] || !shows_reasoning(call_.body);
    return apart ? make_reply_reader(call_.service.model.tokenizer(), chat->rules, stop_strings_)
                 : call_.service.codec.make_reader(*chat, stop_strings_);
  }
  const LineLimits limits{call_.body["n_indent"].integer().value_or(0),
                          std::chrono::milliseconds(call_.body["t_max_predict_ms"].integer().value_or(0))};
  return limit_lines(make_raw_reader(call_.service.model.tokenizer(), stop_strings_), limits);
}

void Job::add_choices(const std::vector<Token>& prompt, const ChatPrompt* chat) {
  const Service& service = call_.service;
  const int context = service.engine.limits().positions;
  if (std::ssize(prompt) > context) throw PromptTooLong(std::ssize(prompt), context);  // before a guide reads it
  require(std::ssize(choices_) + per_prompt_ <= kMaxChoices, "a request may ask for {} replies at most", kMaxChoices);

  for (int number = 0; number < per_prompt_; ++number) {
    Request& request = requests_.emplace_back(settings_);
    request.prompt = prompt;
    request.sampler.seed += number;
    Choice& choice = choices_.emplace_back(Choice{.index = static_cast<int>(choices_.size())});
    choice.usage.prompt_tokens = static_cast<int>(prompt.size());
    request.guide = make_guide(chat);
    choice.reader = make_reader(chat);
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
  log_once(warnings_);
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
  const std::shared_ptr<Engine> engine = call_.service.engine.wake();
  if (log::is_enabled(log::Level::Debug)) unexplained_ = requests_.front();
  std::vector<Generation> generations = engine->submit(std::move(requests_));

  Deadline ping_due = Deadline::max();
  const auto flush = [&] {
    exchange.stream(unsent_);
    unsent_.clear();
    if (ping_interval_ > Clock::duration::zero()) ping_due = after(ping_interval_);
  };

  ProgressLog progress;
  writer.begin();
  if (streams_) flush();
  while (true) {
    exchange.wait(ping_due);
    for (Choice& choice : choices_) {
      if (!choice.ending) take(choice, generations[choice.index].take(), writer);
      if (choice.ending) generations[choice.index].cancel();
    }
    log_prompt(progress);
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
  const bool advanced = update.usage.prompt_done > choice.usage.prompt_done;
  choice.usage = update.usage;
  if (advanced && returns_progress_) writer.progress(choice);
  for (GeneratedToken& generated : update.tokens) {
    if (choice.reader->stopped()) break;
    ++choice.generated;
    if (update.finish == FinishReason::Stop && &generated == &update.tokens.back()) break;
    const Token token = generated.token;
    if (wants_logprobs() || keeps_tokens_) choice.tokens.push_back(std::move(generated));
    write(choice.reader->read(token));
  }
  if (!choice.reader->stopped()) {
    if (!update.finish) return;
    if (update.finish == FinishReason::Failed) throw ApiError(500, update.error);
  }

  write(choice.reader->finish());
  if (!choice.reader->stopped() && update.finish != FinishReason::Stop) {
    choice.ending = choice.generated < settings_.max_tokens ? Ending::FullContext : Ending::MaxTokens;
  } else if (choice.reply().unfinished_call) {
    choice.ending = Ending::BrokenCall;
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

const Choice& Job::first_unfinished() const {
  return *std::ranges::find_if(choices_, [](const Choice& choice) { return !choice.ending; });
}

Json Job::with_warnings(Json response) const {
  if (!warnings_.list().empty()) response["warnings"] = warnings_.list();
  return response;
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

// Of the first prompt, and as soon as it is known, since a miss is when one looks at the log.
void Job::log_prompt(ProgressLog& progress) {
  const Usage& usage = choices_.front().usage;
  if (unexplained_ && usage.prompt_done > 0) {
    log::debug("{}: {}", call_.exchange.path(), explain_cache(usage, *std::exchange(unexplained_, std::nullopt)));
  }
  progress.note(call_.exchange.path(), usage);
}

void Job::log_result() const {
  const TokenCounts tokens = counts();
  const Usage& usage = choices_.front().usage;
  const std::string images =
      usage.encoded_tiles == 0 ? "" : fmt::format(", of which images took {:.2f} s", usage.image_seconds);
  log::info("{} 200: waited {:.2f} s, read {} tokens ({} cached) in {:.2f} s{}, generated {} in {:.2f} s",
            call_.exchange.path(), usage.queue_seconds(), tokens.prompt, tokens.cached, usage.prompt_seconds(), images,
            tokens.generated, usage.generation_seconds());
}

ChatPrompt measure(const Call& call, const Conversation& conversation) {
  Warnings unused;
  check_foreign_fields(call.body, unused);
  return call.service.images.measure(call.service.codec, conversation, call.owner());
}

std::string new_id(std::string_view prefix) {
  std::random_device random;
  return fmt::format("{}{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

}  // namespace sluice::server
