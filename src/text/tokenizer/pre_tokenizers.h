#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace sluice {

struct TokenizerSpec;

// A GGUF file only names its pre-tokenizer. This is what the source tokenizers of those names do.
struct PreTokenizer {
  std::vector<std::string_view> names;
  std::vector<std::string> patterns;  // each splits the pieces of the one before
  bool nfc = false;
  bool ignore_merges = false;
  bool adds_bos = false;  // where the file does not say
};

// Fails if the name is unknown.
PreTokenizer find_pre_tokenizer(std::string_view name);

// Makes the tokenizer a byte-level one that cuts its text this way.
void use_pre_tokenizer(const PreTokenizer& pre, TokenizerSpec& spec);

}  // namespace sluice
