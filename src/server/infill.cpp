#include "server/infill.h"

#include <array>
#include <initializer_list>
#include <optional>

#include "engine/model.h"
#include "server/prompt_size.h"

namespace sluice::server {
namespace {

struct Markers {
  std::optional<Token> prefix;
  std::optional<Token> suffix;
  std::optional<Token> middle;
  std::optional<Token> padding;
  std::optional<Token> repository;
  std::optional<Token> file;
  bool suffix_first = false;  // and no marker for the middle, as Mistral's models have it
};

// A GGUF may name each. Otherwise it is known by its spelling.
Markers find_markers(const Model& model) {
  const Tokenizer& tokenizer = model.tokenizer();
  const auto find = [&](std::string_view key,
                        std::initializer_list<std::string_view> spellings) -> std::optional<Token> {
    const auto named = model.checkpoint().settings().find<int>(fmt::format("tokenizer.ggml.fim_{}_token_id", key));
    if (named >= 0 && named < tokenizer.size()) return named;
    for (const std::string_view spelling : spellings) {
      if (const std::optional<Token> token = tokenizer.find(spelling)) return token;
    }
    return std::nullopt;
  };
  const Markers markers{.prefix = find("pre", {"<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>",
                                               "<|code_prefix|>", "<PRE>", " <PRE>"}),
                        .suffix = find("suf", {"<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<｜fim▁hole｜>",
                                               "<|code_suffix|>", "<SUF>", " <SUF>"}),
                        .middle = find("mid", {"<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<｜fim▁end｜>",
                                               "<|code_middle|>", "<MID>", " <MID>"}),
                        .padding = find("pad", {"<|fim_pad|>", "<fim_pad>", "<fim-pad>"}),
                        .repository = find("rep", {"<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<reponame>"}),
                        .file = find("sep", {"<|file_sep|>", "<|file_separator|>"})};
  if (markers.prefix && markers.suffix && markers.middle) return markers;
  const Markers mistral{
      .prefix = tokenizer.find("[PREFIX]"), .suffix = tokenizer.find("[SUFFIX]"), .suffix_first = true};
  require(mistral.prefix && mistral.suffix,
          "this model cannot fill in the middle: its vocabulary has no tokens for that, such as <|fim_prefix|>; "
          "use a model for code");
  return mistral;
}

}  // namespace

std::vector<Token> infill_prompt(const Gap& gap, const Service& service) {
  const Markers markers = find_markers(service.model);
  std::vector<std::string_view> texts{gap.before, gap.after};
  for (const Gap::File& file : gap.other_files) texts.insert(texts.end(), {file.name, file.text});
  refuse_if_far_too_long(texts, service);

  const Tokenizer& tokenizer = service.model.tokenizer();
  std::vector<Token> tokens;
  const auto add = [&](std::optional<Token> marker, std::string_view text) {
    if (marker) tokens.push_back(*marker);
    const std::array all{ByteRange{0, text.size()}};
    const std::vector<Token> part =
        tokenizer.encode(text, {.add_special = false, .parse_special = false, .plain = all});
    tokens.insert(tokens.end(), part.begin(), part.end());
  };

  // The names and the separator are llama.cpp's, so that a plug-in gets the same prompt from both.
  if (gap.add_special && tokenizer.adds_bos()) add(tokenizer.bos(), "");
  if (markers.repository && gap.in_project) add(markers.repository, "myproject\n");
  for (const Gap::File& file : gap.other_files) {
    add(markers.file, markers.file ? file.name + '\n' : "\n\n--- snippet ---\n\n");
    add({}, file.text);
  }
  if (markers.file && gap.in_project) add(markers.file, "filename\n");
  if (markers.suffix_first) add(markers.suffix, gap.after);
  add(markers.prefix, gap.before);
  if (!markers.suffix_first) add(markers.suffix, gap.after);
  add(markers.middle, "");
  return tokens;
}

std::vector<Token> infill_end_tokens(const Model& model) {
  const Markers markers = find_markers(model);
  std::vector<Token> tokens;
  for (const std::optional<Token> token : {markers.padding, markers.repository, markers.file}) {
    if (token) tokens.push_back(*token);
  }
  return tokens;
}

}  // namespace sluice::server
