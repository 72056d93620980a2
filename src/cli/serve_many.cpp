// `sluice serve` without a model: the router, over the models of the hub's cache, a folder and presets.

#include <optional>
#include <string>
#include <vector>

#include "base/log.h"
#include "checkpoint/hub/hub.h"
#include "cli/command_line.h"
#include "cli/input.h"
#include "cli/served_model.h"
#include "server/router/router.h"

namespace sluice::cli {
namespace {

std::vector<server::CatalogEntry> read_catalog(const ServeArguments& arguments) {
  std::vector<server::ModelFile> files;
  for (const hub::CachedModel& cached : hub::cached_models())
    files.push_back({cached.reference, cached.model.path, true});
  if (!arguments.models_dir.empty()) {
    for (server::ModelFile& file : server::find_models(arguments.models_dir)) files.push_back(std::move(file));
  }
  const std::string& presets = arguments.models_preset;
  if (presets.empty()) return server::make_catalog(files, {});
  std::error_code absent;
  require(!std::filesystem::is_fifo(presets, absent), "--models-preset is read more than once, so {} must be a file",
          presets);
  return server::make_catalog(files, server::parse_presets(read_file(presets), presets));
}

// One model's bad preset leaves the others running, unless it has a key.
void check_preset(const server::CatalogEntry& entry, const ServeArguments& arguments) {
  std::optional<ServeArguments> own;
  require_no_key(entry.settings, entry.name);
  try {
    own = parse_serve(arguments.words, entry.settings);
    require(!entry.path.empty() || !own->model.source.empty(), "{}", kNoModelInPreset);
  } catch (const Error& error) {
    log::warn("{} will not load: {}", entry.name, error.what());
  }
  if (!own) return;
  const auto of_whole_server = [](const ServeArguments& given) {
    return std::tie(given.host, given.port, given.webui, given.allowed_hosts, given.allowed_origins,
                    given.max_connections, given.timeout, given.models_dir, given.models_preset, given.models_max,
                    given.models_autoload);
  };
  if (of_whole_server(*own) != of_whole_server(arguments)) {
    log::warn("the preset of {} has options of the whole server, such as the port; they have no effect there",
              entry.name);
  }
}

}  // namespace

void require_no_key(std::span<const KeyValue> preset, std::string_view model) {
  OptionTable table;
  ServeArguments unused;
  declare(table, unused);
  for (const KeyValue& setting : preset) {
    const Option* option = table.find_key(setting.key);
    require(option != table.find_flag("--api-key") && option != table.find_flag("--api-key-file"),
            "the preset of {} sets an API key, but keys are the whole server's; give them on the command line", model);
  }
}

void serve_many(const ServeArguments& arguments, server::Server& server) {
  for (const server::CatalogEntry& entry : read_catalog(arguments)) {
    if (!entry.settings.empty() || entry.path.empty()) check_preset(entry, arguments);
  }
  if (!arguments.aliases.empty())
    log::warn("--alias has no effect without -m or -hf; a preset can give each model its own");

  std::vector<std::string> words{"serve"};
  words.insert(words.end(), arguments.words.begin(), arguments.words.end());
  server::Router router({.read_catalog = [&] { return read_catalog(arguments); },
                         .pool = {words, arguments.models_max},
                         .autoloads = arguments.models_autoload});
  const size_t count = router.model_count();
  if (count == 0)
    log::warn("there are no models yet: `sluice pull` downloads one, and -m or --models-dir names your own");
  server.run([&](const server::Visit& visit) { router.answer(visit); },
             [&] { server.announce(fmt::format("{} model{}", count, count == 1 ? "" : "s")); });
}

}  // namespace sluice::cli
