// OpenAI's POST /v1/completions.

#include <algorithm>
#include <climits>

#include "engine/model.h"
#include "server/chat_fields.h"
#include "server/openai.h"
#include "server/prompt_size.h"
#include "text/stream/utf8_repairer.h"

namespace sluice::server {
namespace {

struct Prompt {
  std::string text;
  std::vector<Token> tokens;
};

Prompt read_prompt(const Field& field, const Service& service) {
  const Tokenizer& tokenizer = service.model.tokenizer();
  if (!field.is_array()) {
    const std::string text = field.string();
    refuse_if_far_too_long(std::array{std::string_view(text)}, service);
    return {text, tokenizer.encode(text)};
  }
  Prompt prompt;
  for (const Field& token : field.items()) prompt.tokens.push_back(token.integer_in(0, INT_MAX));
  prompt.text = tokenizer.decode(prompt.tokens);
  return prompt;
}

// A text or a list of ids, or a list of either.
std::vector<Field> list_prompts(const Field& field) {
  if (!field.is_array()) return {field};
  std::vector<Field> items = field.items();
  return items.empty() || items[0].is_number() ? std::vector{field} : items;
}

void refuse_unsupported(const Field& body) {
  if (!body["suffix"].string_or("").empty()) body["suffix"].refuse("is not supported");
  if (body["best_of"].integer() > body["n"].integer().value_or(1)) body["best_of"].refuse("is not supported; use `n`");
  if (body["json_schema"] || read_format(body["response_format"]).kind != ResponseFormat::Kind::Text) {
    body["json_schema"].otherwise(body["response_format"]).refuse("is for /v1/chat/completions");
  }
}

// This API's log-probabilities are columns, not rows.
class LogprobColumns {
 public:
  LogprobColumns(const Tokenizer& tokenizer, size_t& offset) : tokenizer_(tokenizer), offset_(offset) {}

  // Nothing predicts a prompt's first token.
  void add_unscored(Token token) { add(token, nullptr, nullptr); }

  void add(Tokens tokens) {
    for (const GeneratedToken& each : tokens) {
      Json top = Json::object();
      // Parts of characters all read U+FFFD, and the likeliest keeps the key.
      const auto add_top = [&](Token token, float logprob) {
        top.emplace(repair_utf8(tokenizer_.bytes(token)), number(logprob));
      };
      for (const TokenLogprob& other : each.top) add_top(other.token, other.logprob);
      add_top(each.token, each.logprob);
      add(each.token, number(each.logprob), top);
    }
  }

  Json json() const {
    return {{"tokens", tokens_}, {"token_logprobs", logprobs_}, {"top_logprobs", tops_}, {"text_offset", offsets_}};
  }

 private:
  void add(Token token, const Json& logprob, const Json& top) {
    const std::string_view bytes = tokenizer_.bytes(token);
    tokens_.push_back(bytes);
    logprobs_.push_back(logprob);
    tops_.push_back(top);
    offsets_.push_back(offset_);
    offset_ += std::ranges::count_if(bytes, [](char byte) { return (byte & 0xc0) != 0x80; });
  }

  const Tokenizer& tokenizer_;
  size_t& offset_;  // in characters
  Json tokens_ = Json::array();
  Json logprobs_ = Json::array();
  Json tops_ = Json::array();
  Json offsets_ = Json::array();
};

class CompletionWriter final : public ChoicesWriter {
 public:
  // `echoes` is empty, or has every prompt.
  CompletionWriter(Job& job, std::vector<Prompt> echoes)
      : ChoicesWriter(job, "cmpl-", "text_completion", "text_completion"),
        echoes_(std::move(echoes)),
        progress_(job.choices().size()) {}

  void write(const Choice& choice, const ReplyEvent& event, Tokens tokens) override {
    send_chunk(choice, piece(choice, event.text, tokens, progress_[choice.index]));
  }

  void end_choice(const Choice& choice, Tokens tokens) override {
    send_chunk(choice, piece(choice, "", tokens, progress_[choice.index]));
  }

  void keep_alive() override {
    send_chunk(*std::ranges::find_if(job_.choices(), [](const Choice& choice) { return !choice.ending; }),
               Json{{"text", ""}, {"logprobs", nullptr}});
  }

 private:
  struct Progress {
    bool begun = false;
    size_t offset = 0;
  };

  Json whole_choice(const Choice& choice) const override {
    Progress from_start;
    return piece(choice, choice.reply().content, choice.tokens, from_start);
  }

  Json piece(const Choice& choice, std::string text, Tokens tokens, Progress& progress) const {
    LogprobColumns columns(job_.call().service.model.tokenizer(), progress.offset);
    if (!std::exchange(progress.begun, true) && !echoes_.empty()) {
      const Prompt& prompt = echoes_[choice.index / job_.choices_per_prompt()];
      text.insert(0, prompt.text);
      columns.add_unscored(prompt.tokens.front());
      if (choice.prompt_tokens) columns.add(*choice.prompt_tokens);
    }
    columns.add(tokens);
    return {{"text", text}, {"logprobs", job_.wants_logprobs() ? columns.json() : Json()}};
  }

  const std::vector<Prompt> echoes_;
  std::vector<Progress> progress_;  // one a choice
};

}  // namespace

void completions(const Call& call) {
  const Field& body = call.body;
  refuse_unsupported(body);
  const bool echoes = body["echo"].boolean().value_or(false);
  Job job(call);
  job.set_choices(body["n"]);
  const Field logprobs = body["logprobs"];
  if (logprobs.is_boolean() ? *logprobs.boolean() : static_cast<bool>(logprobs)) {
    job.set_logprobs(logprobs.is_boolean() ? body["top_logprobs"] : logprobs);
    if (echoes) job.score_prompts();
  }

  std::vector<Prompt> echoed;
  for (const Field& field : list_prompts(body["prompt"])) {
    Prompt prompt = read_prompt(field, call.service);
    job.add(prompt.tokens);
    if (echoes) echoed.push_back(std::move(prompt));
  }
  CompletionWriter writer(job, std::move(echoed));
  job.run(writer);
}

}  // namespace sluice::server
