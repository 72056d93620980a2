// The commands that look after the hub's cache.

#include <algorithm>

#include "checkpoint/hub/hub.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/loading.h"

namespace sluice::cli {

void execute(const PullArguments& arguments) {
  require(!arguments.source.repository.empty(), "name a repository, as OWNER/NAME[:QUANT]");
  ModelSource source = arguments.source;
  source.hub.must_update = true;
  source.hub.with_head = true;
  source.hub.with_mmproj = arguments.with_mmproj;
  source.hub.check_family = require_known_family;
  print("{}\n", locate(source).string());
}

void execute(const ListArguments& /*arguments*/) {
  const std::vector<hub::CachedModel> models = hub::cached_models();
  size_t width = 0;
  for (const hub::CachedModel& model : models) width = std::max(width, model.reference.size());
  for (const hub::CachedModel& model : models) {
    print("{:{}}  {:>10}\n", model.reference, width, format_bytes(static_cast<int64_t>(model.bytes)));
  }
  if (models.empty()) write_aside("the hub's cache holds no model; `sluice pull OWNER/NAME` fetches one\n");
}

void execute(const RemoveArguments& arguments) {
  const uint64_t freed = hub::remove_cached(arguments.reference);
  print("removed {}, which freed {}\n", arguments.reference, format_bytes(static_cast<int64_t>(freed)));
}

}  // namespace sluice::cli
