#pragma once

#include <optional>
#include <string>

#include "engine/options.h"
#include "setup/option_table.h"

namespace sluice {

// The options of drafting, as they were given.
struct DraftArguments {
  std::string source;  // of --draft
  std::string types;   // of --spec-type; with neither, the best source that the model has
  std::string model;
  int min_tokens = 0;
  std::optional<int> max_tokens;
};

void declare_drafting(OptionTable& table, DraftArguments& draft);

// `names_file` if -md or -hfd is given.
DraftOptions draft_options(const DraftArguments& arguments, bool names_file);

}  // namespace sluice
