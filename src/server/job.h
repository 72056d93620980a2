#pragma once

// What all the generating routes share: the loop from the engine's tokens to the client.
//
//   Job job(call);
//   job.add(conversation);
//   MessageWriter writer(job);
//   job.run(writer);

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/request.h"
#include "server/api_error.h"
#include "server/json.h"
#include "server/routes.h"
#include "server/warnings.h"
#include "text/chat/reply.h"

namespace sluice {
struct ChatPrompt;
}

namespace sluice::server {

class ProgressLog;

enum class Ending { EndToken, StopString, ToolCalls, BrokenCall, MaxTokens, FullContext };

// One of the replies that a request asks for.
struct Choice {
  int index = 0;
  std::unique_ptr<ReplyReader> reader;
  Usage usage;
  int generated = 0;  // up to a stop string, whereas the engine may have run on
  std::optional<Ending> ending;

  // Only with log-probabilities, or after keep_tokens.
  std::vector<GeneratedToken> tokens;                          // without the end token
  size_t tokens_written = 0;                                   // as part of an event
  std::shared_ptr<std::vector<GeneratedToken>> prompt_tokens;  // after score_prompts: all but the first

  bool was_cut_off() const {
    return ending == Ending::BrokenCall || ending == Ending::MaxTokens || ending == Ending::FullContext;
  }
  const Reply& reply() const { return reader->reply(); }
};

// Over all choices, with each prompt counted once.
struct TokenCounts {
  int prompt = 0;
  int cached = 0;
  int generated = 0;
  int reasoning = 0;
};

using Tokens = std::span<const GeneratedToken>;

// One API's shape of a reply. It is called alike whether or not the client streams; if not, its events are dropped.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  virtual void begin() {}
  // More of the prompt has been read, and the request has `return_progress`.
  virtual void progress(const Choice& /*choice*/) {}
  // `tokens` are those since the last event, if log-probabilities were asked for.
  virtual void write(const Choice& choice, const ReplyEvent& event, Tokens tokens) = 0;
  virtual void end_choice(const Choice& choice, Tokens tokens) = 0;
  virtual void end() {}
  // A real event, since clients do not count a comment as a sign of life.
  virtual void keep_alive() = 0;
  virtual void fail(const ApiError& error) = 0;

  // The JSON text of it all, after the end, for a client that does not stream.
  virtual std::string whole() const = 0;
};

class Job {
 public:
  static constexpr int kMaxChoices = 128;
  static constexpr int kMaxTopLogprobs = 20;

  explicit Job(const Call& call);

  // These apply to the prompts added after them.
  Request& settings() { return settings_; }
  void want_logprobs() { settings_.top_logprobs = settings_.top_logprobs.value_or(0); }
  void score_prompts() { scores_prompts_ = true; }
  void keep_tokens() { keeps_tokens_ = true; }
  void end_at(std::span<const Token> tokens);  // too, unless the request ignores end tokens
  // For an API whose response has room for one reply.
  void require_one_choice() const;

  Warnings& warnings() { return warnings_; }

  void add(const Conversation& conversation);
  void add(const std::vector<Token>& prompt);

  void run(ReplyWriter& writer);

  // For writers.
  void send(const Json& data);
  void send(std::string_view event, const Json& data);
  void send_line(std::string_view data);
  const Call& call() const { return call_; }
  const Request& settings() const { return settings_; }
  bool wants_logprobs() const { return settings_.top_logprobs.has_value(); }
  const std::vector<Choice>& choices() const { return choices_; }
  const Choice& first_unfinished() const;
  bool times_every_chunk() const { return times_every_chunk_; }
  Json with_warnings(Json response) const;
  int choices_per_prompt() const { return per_prompt_; }
  TokenCounts counts() const;
  int64_t created() const { return created_; }  // Unix time

 private:
  void add_choices(const std::vector<Token>& prompt, const ChatPrompt* chat);
  void yield_stops_to(const ResponseFormat& format);
  std::unique_ptr<TokenGuide> make_guide(const ChatPrompt* chat);
  std::unique_ptr<ReplyReader> make_reader(const ChatPrompt* chat) const;
  void follow(ReplyWriter& writer);
  void take(Choice& choice, Update update, ReplyWriter& writer) const;
  void log_prompt(ProgressLog& progress);
  void log_result() const;

  const Call& call_;
  const bool streams_;
  const bool times_every_chunk_;
  const bool returns_progress_;
  const int64_t created_;
  Clock::duration ping_interval_;
  Warnings warnings_;
  Request settings_;
  std::vector<std::string> stop_strings_;
  ResponseFormat raw_format_;  // for prompts without a template
  int per_prompt_ = 1;
  bool ignores_end_ = false;
  bool scores_prompts_ = false;
  bool keeps_tokens_ = false;

  std::vector<Request> requests_;
  std::optional<Request> unexplained_;  // with -v, the first, until the log has said how it fared in the cache
  std::vector<Choice> choices_;
  std::string unsent_;
};

// The prompt of a conversation, for the routes that only show or count it.
ChatPrompt measure(const Call& call, const Conversation& conversation);

// `prefix` and 24 random hexadecimal digits.
std::string new_id(std::string_view prefix);

}  // namespace sluice::server
