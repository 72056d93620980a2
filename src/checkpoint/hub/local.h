#pragma once

#include <filesystem>
#include <optional>

#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/hub.h"
#include "checkpoint/hub/reference.h"

namespace sluice::hub {

// From the first of the repository's snapshots that holds all of it.
std::optional<CachedModel> find_cached(const RepositoryCache& cache, const Reference& reference);

[[noreturn]] void fail_using(const std::filesystem::filesystem_error& error);

}  // namespace sluice::hub
