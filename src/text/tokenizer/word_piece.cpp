#include "text/tokenizer/word_piece.h"

#include <algorithm>

#include "base/strings.h"
#include "text/tokenizer/merger.h"

namespace sluice {
namespace {

using namespace text_step;

constexpr std::string_view kControlPattern = R"((?![\t\n\r])[\p{Cc}\p{Cf}\p{Co}\x{fffd}])";
// BERT's own list has U+2B820 where `tokenizers` has U+2B920.
constexpr std::string_view kChinesePattern =
    R"([\x{3400}-\x{4dbf}\x{4e00}-\x{9fff}\x{f900}-\x{faff}\x{20000}-\x{2a6df}\x{2a700}-\x{2b81f})"
    R"(\x{2b920}-\x{2ceaf}\x{2f800}-\x{2fa1f}])";

}  // namespace

void WordPiece::encode(std::string_view word, const Merger& vocabulary, std::vector<Token>& tokens) const {
  if (static_cast<size_t>(std::count_if(word.begin(), word.end(), starts_character)) > longest_word) {
    return tokens.push_back(unknown);
  }
  const size_t first = tokens.size();
  std::string piece;
  for (std::string_view mark; !word.empty(); mark = continuation) {
    piece.assign(mark).append(word.substr(0, vocabulary.longest_spelling()));
    Token token = vocabulary.find(piece);
    while (token == Merger::kNone && piece.size() > mark.size() + 1) {
      piece.pop_back();
      token = vocabulary.find(piece);
    }
    if (token == Merger::kNone) {
      tokens.resize(first);
      return tokens.push_back(unknown);
    }
    tokens.push_back(token);
    word.remove_prefix(piece.size() - mark.size());
  }
}

std::string WordPiece::bytes_of(const std::string& spelling) const {
  return spelling.starts_with(continuation) ? spelling.substr(continuation.size()) : " " + spelling;
}

std::string WordPiece::spelling_of(std::string_view bytes) const {
  return bytes.starts_with(' ') ? std::string(bytes.substr(1)) : continuation + std::string(bytes);
}

void add_bert_normalizer(const BertNormalizer& normalizer, std::vector<TextStep>& steps) {
  if (normalizer.clean) {
    steps.emplace_back(Replace{Regex(kControlPattern), ""});
    steps.emplace_back(Replace{Regex(R"((?! )\s)"), " "});
  }
  if (normalizer.isolate_chinese) steps.emplace_back(PadWithSpaces{Regex(kChinesePattern)});
  if (normalizer.strip_accents) {
    steps.emplace_back(Normalize{NormalForm::Nfd});
    steps.emplace_back(Replace{Regex(R"(\p{Mn})"), ""});
  }
  if (normalizer.lowercase) steps.emplace_back(Lowercase{});
}

void add_bert_pre_tokenizer(std::vector<TextStep>& steps) {
  steps.emplace_back(Split{Regex(R"(\s+)"), Split::Behavior::Removed});
  steps.emplace_back(Split{Regex(kPunctuationPattern)});
}

}  // namespace sluice
