// schema_walk [MODEL]: follows schemas with a model's vocabulary, or with a small one. Each line of the input is
//   {"schema": TEXT, "strict": BOOL, "samples": COUNT, "seed": NUMBER, "documents": [TEXT, ...]}
// and is answered by {"error": TEXT}, or by a line with
//   relaxed      the notices
//   replies      so many texts of random allowed tokens; null for one that grew too long
//   written      for each document, whether the masks allow all its tokens and then the end
//   compile_us   the time to compile
//   mask_us      for each document, the time to fill a mask and accept, by token

#include <ctime>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/tiny_tokenizer.h"

namespace sluice::grammar {
namespace {

using Json = nlohmann::json;

constexpr size_t kLongestReply = 2000;

Tokenizer small_vocabulary() {
  TokenizerSpec spec =
      byte_level_spec({"{\"", "\":", "\":\"", "\",", "\",\"", "\"}", "\"]", "ab", "a\"", "12", "1.", "é"});
  spec.eos = add_token(spec, "<|stop|>", TokenKind::Control);
  return Tokenizer(std::move(spec));
}

// Of processor time, which other programs on the machine disturb little.
double microseconds_since(std::clock_t start) {
  return 1e6 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

bool has(const std::vector<uint32_t>& mask, Token token) { return (mask[token / 32] >> token % 32 & 1) != 0; }

// Most draws are from a few tokens, so that replies end soon, and names and items try to repeat.
Json sample(const Tokenizer& tokenizer, Matcher matcher, std::mt19937& random) {
  std::vector<Token> favourites = {tokenizer.end_tokens()[0]};
  for (const char c : std::string_view("\"\"\"}],ab1")) favourites.push_back(tokenizer.find({&c, 1}).value());
  std::vector<uint32_t> mask(mask_words(tokenizer.size()));
  std::string reply;
  while (reply.size() < kLongestReply) {
    Token token = favourites[random() % favourites.size()];
    if (random() % 2 == 0) token = favourites[random() % 6];
    if (random() % 6 == 0 || !matcher.allows(token)) {
      matcher.fill_mask(mask);
      do {
        token = static_cast<Token>(random() % tokenizer.size());
      } while (!has(mask, token));
    }
    require(matcher.accept(token), "a token of the mask was refused after {}", reply);
    if (tokenizer.ends_generation(token)) return reply;
    reply += tokenizer.bytes(token);
  }
  return nullptr;
}

bool follow(const Tokenizer& tokenizer, Matcher matcher, const std::string& document, Json& times) {
  std::vector<Token> tokens = tokenizer.encode(document, {.add_special = false, .parse_special = false});
  tokens.push_back(tokenizer.end_tokens()[0]);
  std::vector<uint32_t> mask(mask_words(tokenizer.size()));
  for (const Token token : tokens) {
    const std::clock_t start = std::clock();
    matcher.fill_mask(mask);
    if (!has(mask, token) || !matcher.accept(token)) return false;
    times.push_back(microseconds_since(start));
  }
  return true;
}

Json answer(const Tokenizer& tokenizer, const Compiler& compiler, const Json& request) try {
  const std::clock_t start = std::clock();
  const auto grammar = compiler.compile(
      Form::json(request.at("schema"), {request.value("strict", true) ? Rigor::Strict : Rigor::Lenient}));
  Json result = {{"compile_us", microseconds_since(start)}, {"relaxed", relaxed_keywords(*grammar)}};
  std::mt19937 random(request.value("seed", 0));
  for (int i = 0; i < request.value("samples", 0); ++i) {
    result["replies"].push_back(sample(tokenizer, Matcher(grammar), random));
  }
  for (const Json& document : request.value("documents", Json::array())) {
    Json times = Json::array();
    result["written"].push_back(follow(tokenizer, Matcher(grammar), document, times));
    result["mask_us"].push_back(times);
  }
  return result;
} catch (const Error& error) {
  return {{"error", error.what()}};
}

}  // namespace
}  // namespace sluice::grammar

int main(int argc, char** argv) {
  using namespace sluice;
  log::set_sink([](log::Level /*level*/, std::string_view /*line*/) {});
  const Tokenizer tokenizer = argc > 1 ? Tokenizer(Checkpoint::open(argv[1])) : grammar::small_vocabulary();
  const grammar::Compiler compiler(tokenizer);
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << grammar::answer(tokenizer, compiler, nlohmann::json::parse(line)) << std::endl;
  }
}
