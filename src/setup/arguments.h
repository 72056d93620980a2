#pragma once

// What the command line, presets and the C API all ask of a model, and the rows of the table that set it.

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/hub/hub.h"
#include "engine/model.h"
#include "setup/drafting.h"
#include "setup/option_table.h"
#include "text/chat/codec.h"

namespace sluice {

struct ModelSource {
  std::string path;
  std::string repository;
  std::string draft_repository;
  std::string mmproj_beside;  // an image encoder that came with `path`, for when none is named
  hub::PullOptions hub;

  bool empty() const { return path.empty() && repository.empty(); }
};

// Most rows set `options` itself. The rest is what depends on other options, which model_options settles.
struct ModelArguments {
  ModelSource source;
  ModelOptions options{.engine = {.cache_ram = std::nullopt}};
  std::optional<int> parallel;  // whose default is the command's
  bool all_experts_in_host = false;
  DraftArguments draft;

  bool names_draft_file() const { return !draft.model.empty() || !source.draft_repository.empty(); }
};

// Kept as they were given, to be laid over the model's own settings for each request.
struct SamplingArguments {
  std::vector<KeyValue> settings;
};

struct ChatArguments {
  std::string template_file;
  std::optional<ChatTemplates> templates;  // given as text
  ChatDefaults defaults;
};

// In model_rows.cpp.
void declare(OptionTable& table, hub::PullOptions& hub);
void declare(OptionTable& table, ModelSource& source);
void declare(OptionTable& table, std::string& device, BackendOptions& backend);
void declare(OptionTable& table, ModelArguments& model);

// In override_rows.cpp.
void declare(OptionTable& table, SettingOverrides& overrides);

// In request_rows.cpp. The first two have the same rows.
void declare(OptionTable& table, Request& request);
void declare(OptionTable& table, SamplingArguments& sampling);
void declare(OptionTable& table, ChatArguments& chat);

}  // namespace sluice
