#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat/reply_rules.h"
#include "text/chat/token_guide.h"

namespace sluice {

class Tokenizer;

// Makes the guides of one model, and keeps what they need to know of its vocabulary. Thread-safe.
class GuideMaker {
 public:
  explicit GuideMaker(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  // Null if the rules restrict nothing. Fails if the reply's start, which the prompt holds, does not fit its grammar.
  std::unique_ptr<TokenGuide> make(std::shared_ptr<const ReplyRules> rules) const;

  const Tokenizer& tokenizer() const { return tokenizer_; }

  // Each answer is kept, so `start` must come from a format and not from a request.
  const std::vector<Token>& tokens_starting(std::string_view start) const;

  // A mask of the tokens that show a tag before them to be part of a sentence, and not the start of a call.
  const std::vector<uint32_t>& prose_tokens(bool with_words) const;

 private:
  const Tokenizer& tokenizer_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, std::vector<Token>, std::less<>> by_start_;
  mutable std::array<std::vector<uint32_t>, 2> prose_;
};

}  // namespace sluice
