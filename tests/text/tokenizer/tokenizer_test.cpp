#include "text/tokenizer/tokenizer.h"

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <random>
#include <sstream>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "text/tokenizer/tiny_tokenizer.h"

namespace sluice {
namespace {

using testing::ElementsAre;
using Tokens = std::vector<Token>;

constexpr EncodeOptions kBare{.add_special = false, .parse_special = false};

std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

class PublishedVocabulary : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (!std::filesystem::exists(path())) GTEST_SKIP() << path() << " is absent";
  }
  static std::string path() { return fmt::format("../shared/tokenizers/ggml-vocab-{}.gguf", GetParam()); }
  static Tokenizer load() { return Tokenizer(Checkpoint::open(path())); }
};

TEST_P(PublishedVocabulary, GivesThePublishedIds) {
  const Tokenizer tokenizer = load();
  const std::string separator = "\n__ggml_vocab_test__\n";
  const std::string inputs = read_file(path() + ".inp");
  std::ifstream outputs(path() + ".out");
  size_t start = 0;
  for (std::string line; std::getline(outputs, line);) {
    const size_t end = inputs.find(separator, start);
    ASSERT_NE(end, std::string::npos);
    const std::string text = inputs.substr(start, end - start);
    std::istringstream ids(line);
    const Tokens expected(std::istream_iterator<Token>(ids), {});
    EXPECT_EQ(tokenizer.encode(text, kBare), expected) << text;
    EXPECT_EQ(tokenizer.decode(expected), text);
    start = end + separator.size();
  }
  EXPECT_EQ(start, inputs.size());
}

TEST_P(PublishedVocabulary, RoundTripsValidAndInvalidText) {
  const Tokenizer tokenizer = load();
  const std::vector<std::string> parts = {" ",
                                          "  ",
                                          "\n",
                                          "\t",
                                          "the",
                                          "A",
                                          "7",
                                          "'s",
                                          "é",
                                          "世",
                                          "\x80",
                                          "\xe4",
                                          "\xf0\x9f",
                                          "😀",
                                          "<s>",
                                          "!?",
                                          "\r\n",
                                          "\xc3",
                                          std::string(1, 0)};
  std::mt19937 random(3);
  for (int round = 0; round < 1000; ++round) {
    std::string text;
    for (size_t count = random() % 16; count > 0; --count) text += parts[random() % parts.size()];
    ASSERT_EQ(tokenizer.decode(tokenizer.encode(text, kBare)), text);
  }
}

// In quadratic time none of these would finish.
TEST_P(PublishedVocabulary, RoundTripsVeryLongRuns) {
  const Tokenizer tokenizer = load();
  for (const char byte : {'a', ' ', '\n', '7', '\x80'}) {
    const std::string text = std::string(300'000, byte) + "7";
    EXPECT_TRUE(tokenizer.decode(tokenizer.encode(text, kBare)) == text) << int{byte};
  }
}

TEST_P(PublishedVocabulary, FindsEachTokenByItsBytes) {
  const Tokenizer tokenizer = load();
  for (Token token = 0; token < tokenizer.size(); token += 7) {
    ASSERT_EQ(tokenizer.bytes(tokenizer.find(tokenizer.bytes(token)).value_or(-1)), tokenizer.bytes(token));
  }
  EXPECT_EQ(tokenizer.find("no such token"), std::nullopt);
}

INSTANTIATE_TEST_SUITE_P(All, PublishedVocabulary, testing::Values("gpt-2", "llama-spm", "deepseek-llm"));

class ChatVocabulary : public testing::Test {
 protected:
  TokenizerSpec spec = byte_level_spec({"<|", "hi"});
  const Token bar = 256;
  const Token hi = 257;
  const Token start = add_token(spec, "<|a|>", TokenKind::Control);
  const Token end = add_token(spec, "<|im_end|>", TokenKind::Control);
  const Token think = add_token(spec, "<think>", TokenKind::UserDefined);
};

TEST_F(ChatVocabulary, ParsesControlTokensOnlyWhenAsked) {
  const Tokenizer tokenizer(spec);
  EXPECT_THAT(tokenizer.encode("<|a|>hi<think>"), ElementsAre(start, hi, think));
  EXPECT_THAT(tokenizer.encode("<|a|>hi<think>", kBare), ElementsAre(bar, 'a', '|', '>', hi, think));
}

TEST_F(ChatVocabulary, KeepsControlSpellingsThatTouchAPlainRangeAsText) {
  const Tokenizer tokenizer(spec);
  const auto encode = [&](std::vector<ByteRange> plain) {
    return tokenizer.encode("<|a|><|a|><|a|>", {.plain = plain});
  };
  for (const ByteRange range : {ByteRange{5, 10}, {5, 6}, {9, 10}, {7, 8}}) {
    EXPECT_THAT(encode({range}), ElementsAre(start, bar, 'a', '|', '>', start));
  }
  EXPECT_THAT(encode({{5, 5}, {7, 7}}), ElementsAre(start, start, start));
  EXPECT_THAT(encode({{0, 1}, {14, 15}}), ElementsAre(bar, 'a', '|', '>', start, bar, 'a', '|', '>'));
}

TEST_F(ChatVocabulary, MergesAcrossTheEdgeOfAPlainRange) {
  const std::vector<ByteRange> plain = {{1, 9}};
  EXPECT_THAT(Tokenizer(spec).encode("hi<think>", {.plain = plain}), ElementsAre(hi, think));
}

TEST_F(ChatVocabulary, AddsItsPrefixOnlyWhenAsked) {
  spec.bos = start;
  spec.prefix = {start};
  const Tokenizer tokenizer(spec);
  EXPECT_TRUE(tokenizer.adds_bos());
  EXPECT_EQ(tokenizer.bos_text(), "<|a|>");
  EXPECT_THAT(tokenizer.encode("hi"), ElementsAre(start, hi));
  EXPECT_THAT(tokenizer.encode("hi", {.add_special = false}), ElementsAre(hi));
  EXPECT_EQ(tokenizer.decode(Tokens{start, hi}), "<|a|>hi");
  EXPECT_EQ(tokenizer.decode(Tokens{start, hi}, /*keep_control=*/false), "hi");
}

TEST_F(ChatVocabulary, EndsOnNamedAndWellKnownTokens) {
  spec.eos = start;
  const Token phi_end = add_token(spec, "<|end|>", TokenKind::UserDefined);
  EXPECT_THAT(Tokenizer(spec).end_tokens(), ElementsAre(start, end, phi_end));
  EXPECT_TRUE(Tokenizer(spec).is_control(phi_end));

  const Token harmony_return = add_token(spec, "<|return|>", TokenKind::Control);
  const Token harmony_call = add_token(spec, "<|call|>", TokenKind::Control);
  EXPECT_THAT(Tokenizer(spec).end_tokens(), ElementsAre(start, end, harmony_return, harmony_call));
}

TEST_F(ChatVocabulary, TakesIdsBeyondItAsUnused) {
  const Tokenizer tokenizer(spec);
  EXPECT_EQ(tokenizer.kind(tokenizer.size()), TokenKind::Unused);
  EXPECT_EQ(tokenizer.decode(Tokens{-1, hi, tokenizer.size()}), "hi");
}

TEST_F(ChatVocabulary, RefusesASpecialIdBeyondIt) {
  spec.eos = 9999;
  EXPECT_THAT([&] { return Tokenizer(spec); }, testing::ThrowsMessage<Error>(testing::HasSubstr("9999")));
}

TEST(PreTokenizer, StepsBackOverAHugeRun) {
  std::vector<size_t> sizes;
  Regex(R"(\s*[\r\n]+|\s+(?!\S)|\s+)")
      .partition(std::string(1 << 24, ' ') + "x",
                 [&](std::string_view part, bool /*matched*/) { sizes.push_back(part.size()); });
  EXPECT_THAT(sizes, ElementsAre((1 << 24) - 1, 1, 1));
}

TEST(Normalizer, OrdersALongRunOfMarks) {
  std::string mixed = "x";
  std::string below;
  std::string above;
  for (int i = 0; i < 200'000; ++i) {
    mixed += "\u0301\u0316";
    below += "\u0316";
    above += "\u0301";
  }
  EXPECT_TRUE(normalize_unicode(mixed, NormalForm::Nfc) == "x" + below + above);
}

TEST(Normalizer, ComposesAroundInvalidBytes) {
  EXPECT_EQ(normalize_unicode("e\u0301\xff\u1100\u1161\u11a7", NormalForm::Nfc), "\u00e9\xff\uac00\u11a7");
}

}  // namespace
}  // namespace sluice
