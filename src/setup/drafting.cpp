#include "setup/drafting.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/log.h"
#include "base/strings.h"

namespace sluice {
namespace {

using Source = DraftOptions::Source;

std::optional<int> to_integer(std::string_view text) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc{} && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

Source source_named(std::string_view name) {
  if (name == "none") return Source::None;
  if (name == "lookup") return Source::Lookup;
  if (name == "model") return Source::Model;
  require(name == "mtp" || name == "dflash", "--draft takes none, lookup, model, mtp or dflash, not '{}'", name);
  return Source::Head;
}

// llama.cpp's list names every source that is to be used.
void take_types(std::string_view list, DraftOptions& options) {
  constexpr std::array kLookups{"ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"};
  constexpr std::array kHeads{"draft-mtp", "draft-dflash", "draft-dflash2"};
  options.source = Source::None;
  options.with_lookup = false;
  for (const std::string& type : split_list(list, ',')) {
    if (std::ranges::count(kLookups, type) > 0) {
      options.with_lookup = true;
    } else if (type != "none") {
      require(type == "draft-simple" || std::ranges::count(kHeads, type) > 0,
              "sluice has no --spec-type {}; it has none, ngram-*, draft-simple, draft-mtp, draft-dflash and "
              "draft-dflash2",
              type);
      const std::string head_type = type == "draft-simple" ? "" : type;
      require(options.source == Source::None || options.head_type == head_type,
              "--spec-type takes one draft- type, not several");
      options.source = head_type.empty() ? Source::Model : Source::Head;
      options.head_type = head_type;
    }
  }
  if (options.source == Source::None && options.with_lookup) options.source = Source::Lookup;
}

}  // namespace

void declare_drafting(OptionTable& table, DraftArguments& draft) {
  table.heading("Drafting");
  table
      .add("--draft", "SOURCE", draft.source,
           "none, lookup, model, mtp or dflash (default: the best that the model has)")
      .offers("none|lookup|model|mtp|dflash");
  table.add("--spec-type", "LIST", draft.types, "The same in llama.cpp's words")
      .offers("none|ngram-mod|draft-simple|draft-mtp|draft-dflash|draft-dflash2")
      .variable("LLAMA_ARG_SPEC_TYPE");
  table
      .add("-md,--model-draft,--spec-draft-model", "PATH", draft.model,
           "A drafting head, a DFlash drafter, or a smaller model with the same vocabulary")
      .key("draft_path")
      .variable("LLAMA_ARG_SPEC_DRAFT_MODEL");
  table.add("--draft-min,--spec-draft-n-min", "N", draft.min_tokens, "Draft this many even where it does not pay")
      .variable("LLAMA_ARG_SPEC_DRAFT_N_MIN");
  table.add("--draft-max,--spec-draft-n-max", "N", draft.max_tokens, "Draft at most this many (default 15)")
      .variable("LLAMA_ARG_SPEC_DRAFT_N_MAX");
  // Their earlier names in llama.cpp.
  table.add("--draft-n-min", "N", draft.min_tokens, "").variable("LLAMA_ARG_DRAFT_MIN");
  table.add("--draft-n", "N", draft.max_tokens, "").variable("LLAMA_ARG_DRAFT_MAX");
}

DraftOptions draft_options(const DraftArguments& arguments, bool names_file) {
  DraftOptions options{.source = Source::Best, .min_tokens = arguments.min_tokens, .with_lookup = true};
  // In llama.cpp, --draft N is --draft-max N.
  const std::optional<int> length = to_integer(arguments.source);
  options.max_tokens = arguments.max_tokens.value_or(length.value_or(std::max(options.max_tokens, options.min_tokens)));
  if (!length && !arguments.source.empty()) {
    require(arguments.types.empty(), "--draft and --spec-type both choose the source of drafts; give one");
    options.source = source_named(arguments.source);
    if (options.source == Source::Head) options.head_type = "draft-" + arguments.source;
  } else if (!arguments.types.empty()) {
    take_types(arguments.types, options);
    // There, a draft model is used whatever else the list names.
    if (options.source == Source::Lookup && names_file) options.source = Source::Best;
  }
  if (names_file && !options.takes_file())
    log::info("{} has no effect with that source of drafts", arguments.model.empty() ? "-hfd" : "-md");
  if (options.source == Source::None && (arguments.min_tokens > 0 || arguments.max_tokens > 0))
    log::info("--draft-min and --draft-max have no effect: nothing is drafted");
  return options;
}

}  // namespace sluice
