#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "base/log.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/tiny_tokenizer.h"

namespace sluice::grammar {

// Token b is the byte b. Longer tokens cross JSON's boundaries and cut its characters, as real ones do.
inline Tokenizer test_vocabulary() {
  TokenizerSpec spec =
      byte_level_spec({"{\"",        "\":", "\":\"",  "\",",  "\",\"", "\"}",
                       "\"]",        "},",  "]}",     "true", "null",  "12",
                       "1.",         "ab",  "ab",     "abc",  " a",    "\\n",
                       "\\u00",      "a\"", "é",      "世界", "\n  ",  "a\",\"",
                       "\":1,\"a\"", "\n<", "</p>\n", "<p=",  "a\xe4", "abcdefghijklmnopqrstuvwxyzabcdefghij"});
  add_token(spec, "<call>", TokenKind::UserDefined);
  add_token(spec, "<|tag|>", TokenKind::Control);
  add_token(spec, "<|other|>", TokenKind::Control);
  add_token(spec, "[PAD]", TokenKind::Unused);
  spec.eos = add_token(spec, "<|stop|>", TokenKind::Control);
  return Tokenizer(std::move(spec));
}

// Members as Qwen's XML has them, with shorter tags.
inline Form parameters(std::string schema, SchemaUse use = {}) {
  const Form open = Form::literal(">\n");
  const Form close = Form::literal("\n</p>\n");
  return Form::tagged_members(std::move(schema),
                              {.before_name = Form::literal("<p="),
                               .any_text = Form::sequence({open, Form::text_without({"</p>"}), close}),
                               .before_text = open,
                               .after_text = close,
                               .before_value = open,
                               .after_value = close,
                               .text_ends = {"\n</p>\n"}},
                              std::move(use));
}

class GrammarTest : public testing::Test {
 protected:
  using Texts = std::vector<std::string>;

  GrammarTest() {
    log::set_sink([this](log::Level /*level*/, std::string_view line) { logged += line; });
  }
  ~GrammarTest() override { log::set_sink({}); }

  Token token(std::string_view text) const { return tokenizer.find(text).value_or(-1); }

  static bool feed(Matcher& matcher, std::string_view text) {
    return std::all_of(text.begin(), text.end(), [&](uint8_t byte) { return matcher.accept(Token{byte}); });
  }

  bool may_begin(const Form& form, std::string_view text) const {
    Matcher matcher(compiler.compile(form));
    return feed(matcher, text);
  }

  bool matches(const Form& form, std::string_view text) const {
    Matcher matcher(compiler.compile(form));
    return feed(matcher, text) && matcher.complete();
  }

  void expect_language(const Form& form, const Texts& inside, const Texts& outside) const {
    for (const std::string& text : inside) EXPECT_TRUE(matches(form, text)) << text;
    for (const std::string& text : outside) EXPECT_FALSE(matches(form, text)) << text;
  }

  // The logits are wider than the vocabulary, and the mask starts out dirty.
  std::vector<Token> allowed(const Matcher& matcher) const {
    std::vector<uint32_t> mask(mask_words(tokenizer.size() + 70), ~0U);
    matcher.fill_mask(mask);
    std::vector<Token> tokens;
    for (Token t = 0; t < 32 * std::ssize(mask); ++t) {
      if ((mask[t / 32] >> t % 32 & 1) != 0) tokens.push_back(t);
    }
    return tokens;
  }

  // Draws allowed tokens until the reply ends, often one that closes something so that it soon does.
  std::string random_reply(const Form& form, std::mt19937& random) const {
    const std::vector<Token> closers = {'"', '}', ']', ',', token("\n<"), token("</p>\n"), token("<|stop|>")};
    Matcher matcher(compiler.compile(form));
    std::string reply;
    while (reply.size() < 100'000) {
      Token next = closers[random() % closers.size()];
      if (!matcher.accept(next)) {
        const std::vector<Token> tokens = allowed(matcher);
        next = tokens.at(random() % tokens.size());
        EXPECT_TRUE(matcher.accept(next));
      }
      if (tokenizer.ends_generation(next)) break;
      reply += tokenizer.bytes(next);
    }
    EXPECT_TRUE(matcher.complete()) << reply.substr(0, 200);
    return reply;
  }

  const Tokenizer tokenizer = test_vocabulary();
  const Compiler compiler{tokenizer};
  std::string logged;
};

}  // namespace sluice::grammar
