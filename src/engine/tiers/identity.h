#pragma once

#include "backend/backend.h"
#include "cache/digest.h"
#include "checkpoint/checkpoint.h"
#include "engine/options.h"

namespace sluice {

// A digest of all that a cached page's bits depend on beyond its prefix: the build, the device, the settings, and the
// contents of the plan's files, which it reads whole.
Digest cache_identity(const Checkpoint& checkpoint, const Workload& model, const Backend& backend,
                      const BackendOptions& options);

}  // namespace sluice
