// OpenAI's POST /v1/completions.

#include <algorithm>
#include <utility>

#include "base/strings.h"
#include "engine/model.h"
#include "server/infill.h"
#include "server/openai.h"
#include "server/raw_prompts.h"
#include "text/stream/utf8_repairer.h"

namespace sluice::server {
namespace {

size_t count_characters(std::string_view text) { return std::ranges::count_if(text, starts_character); }

// Where tokens begin in a choice's text, in characters.
class Offsets {
 public:
  // A token that the tokenizer added, such as BOS, is not in the text. Nor is the space that SentencePiece puts first.
  std::vector<size_t> of_prompt(const RawPrompt& prompt, const Tokenizer& tokenizer) {
    std::vector<size_t> offsets;
    std::string_view rest = prompt.text;
    for (const Token token : prompt.tokens) {
      std::string_view bytes = tokenizer.bytes(token);
      if (!rest.starts_with(bytes) && tokenizer.is_control(token)) bytes = {};
      if (!rest.starts_with(bytes) && bytes.starts_with(' ')) bytes.remove_prefix(1);
      bytes = rest.substr(0, bytes.size());
      offsets.push_back(pass(bytes));
      rest.remove_prefix(bytes.size());
    }
    pass(rest);
    offset_ += count_characters(repairer_.finish());
    return offsets;
  }

  size_t of_generated(Token token, const Tokenizer& tokenizer) {
    return pass(tokenizer.is_control(token) ? "" : tokenizer.bytes(token));
  }

 private:
  size_t pass(std::string_view bytes) {
    return std::exchange(offset_, offset_ + count_characters(repairer_.push(bytes)));
  }

  Utf8Repairer repairer_;
  size_t offset_ = 0;
};

// This API's log-probabilities are columns, not rows.
class LogprobColumns {
 public:
  explicit LogprobColumns(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  // Nothing predicts a prompt's first token.
  void add_unscored(Token token, size_t offset) { add(token, nullptr, nullptr, offset); }

  void add(const GeneratedToken& scored, size_t offset) {
    Json top = Json::object();
    // Parts of characters all read U+FFFD, and the likeliest keeps the key.
    const auto add_top = [&](Token token, float logprob) {
      top.emplace(repair_utf8(tokenizer_.bytes(token)), number(logprob));
    };
    for (const TokenLogprob& other : scored.top) add_top(other.token, other.logprob);
    add_top(scored.token, scored.logprob);
    add(scored.token, number(scored.logprob), top, offset);
  }

  Json json() const {
    return {{"tokens", tokens_}, {"token_logprobs", logprobs_}, {"top_logprobs", tops_}, {"text_offset", offsets_}};
  }

 private:
  void add(Token token, const Json& logprob, const Json& top, size_t offset) {
    tokens_.push_back(tokenizer_.bytes(token));
    logprobs_.push_back(logprob);
    tops_.push_back(top);
    offsets_.push_back(offset);
  }

  const Tokenizer& tokenizer_;
  Json tokens_ = Json::array();
  Json logprobs_ = Json::array();
  Json tops_ = Json::array();
  Json offsets_ = Json::array();
};

class CompletionWriter final : public ChoicesWriter {
 public:
  // `echoes` is empty, or has every prompt.
  CompletionWriter(Job& job, std::vector<RawPrompt> echoes)
      : ChoicesWriter(job, "cmpl-", "text_completion", "text_completion"),
        echoes_(std::move(echoes)),
        progress_(job.choices().size()) {}

  void write(const Choice& choice, const ReplyEvent& event, Tokens tokens) override {
    send_chunk(choice, piece(choice, event.text, tokens, progress_[choice.index]));
  }

  void end_choice(const Choice& choice, Tokens tokens) override {
    send_chunk(choice, piece(choice, "", tokens, progress_[choice.index]));
  }

 private:
  struct Progress {
    bool begun = false;
    Offsets offsets;
  };

  Json empty_choice() const override { return {{"text", ""}, {"logprobs", nullptr}}; }

  Json whole_choice(const Choice& choice) const override {
    Progress from_start;
    return piece(choice, choice.reply().content, choice.tokens, from_start);
  }

  Json piece(const Choice& choice, std::string text, Tokens tokens, Progress& progress) const {
    const Tokenizer& tokenizer = job_.call().service.model.tokenizer();
    LogprobColumns columns(tokenizer);
    if (!std::exchange(progress.begun, true) && !echoes_.empty()) {
      const RawPrompt& prompt = echoes_[choice.index / job_.choices_per_prompt()];
      text.insert(0, prompt.text);
      if (choice.prompt_tokens) {
        const std::vector<size_t> offsets = progress.offsets.of_prompt(prompt, tokenizer);
        columns.add_unscored(prompt.tokens.front(), offsets.front());
        for (size_t index = 0; index < choice.prompt_tokens->size(); ++index)
          columns.add((*choice.prompt_tokens)[index], offsets[index + 1]);
      }
    }
    for (const GeneratedToken& each : tokens) columns.add(each, progress.offsets.of_generated(each.token, tokenizer));
    return {{"text", text}, {"logprobs", job_.wants_logprobs() ? columns.json() : Json()}};
  }

  const std::vector<RawPrompt> echoes_;
  std::vector<Progress> progress_;  // one a choice
};

}  // namespace

void completions(const Call& call) {
  const Field& body = call.body;

  const bool echoes = body["echo"].boolean().value_or(false);
  Job job(call);
  if (echoes && job.wants_logprobs()) job.score_prompts();

  const std::string suffix = body["suffix"].string_or("");
  if (!suffix.empty()) {
    if (echoes) body["echo"].refuse("cannot go with `suffix`");
    job.end_at(infill_end_tokens(call.service.model));
  }
  const bool add_special = adds_special_tokens(body);
  std::vector<RawPrompt> echoed;
  for (const Field& field : list_prompts(body["prompt"])) {
    RawPrompt prompt = read_prompt(field, call.service, add_special);
    const Gap gap{.before = prompt.text, .after = suffix, .add_special = add_special};
    job.add(suffix.empty() ? prompt.tokens : infill_prompt(gap, call.service));
    if (echoes) echoed.push_back(std::move(prompt));
  }
  CompletionWriter writer(job, std::move(echoed));
  job.run(writer);
}

}  // namespace sluice::server
