#pragma once

// Normalizers and pre-tokenizers are lists of these steps. Each turns a piece of text into pieces for the next.

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "text/tokenizer/regex.h"
#include "text/tokenizer/unicode.h"

namespace sluice {

constexpr std::string_view kSpaceMark = "\u2581";  // SentencePiece's spelling of a space
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr std::string_view kPunctuationPattern = R"([\p{P}!-/:-@\[-`{-~])";

namespace text_step {

struct Normalize {
  NormalForm form;
};

struct Lowercase {};

// Puts a space on each side of a match.
struct PadWithSpaces {
  Regex pattern;
};

struct Replace {
  Regex pattern;
  std::string replacement;
};

struct Prepend {
  enum class When : uint8_t { Always, IfAbsent, IfAbsentAtStartOfText };
  std::string prefix;
  When when = When::Always;
};

struct Split {
  // What becomes of a match.
  enum class Behavior : uint8_t { Isolated, Removed, MergedWithPrevious, MergedWithNext, Contiguous };
  Regex pattern;
  Behavior behavior = Behavior::Isolated;
  bool invert = false;
};

struct SpellBytes {};

}  // namespace text_step

using TextStep = std::variant<text_step::Normalize, text_step::Lowercase, text_step::PadWithSpaces, text_step::Replace,
                              text_step::Prepend, text_step::Split, text_step::SpellBytes>;

// Passes the pieces that the steps make of `text` to `sink`, in order and none empty.
void run_steps(std::span<const TextStep> steps, std::string_view text, bool starts_text,
               const std::function<void(std::string_view)>& sink);

}  // namespace sluice
