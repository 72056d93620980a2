#pragma once

#include <span>

#include "backend/backend.h"
#include "cache/digest.h"
#include "checkpoint/checkpoint.h"
#include "engine/options.h"

namespace sluice {

// A digest of all that a cached page's bits depend on beyond its prefix: the build, the device, the settings, and the
// contents of the checkpoints that the plan reads. It reads every one of their files.
Digest cache_identity(std::span<const Checkpoint* const> checkpoints, const Workload& model, const Backend& backend,
                      const BackendOptions& options);

}  // namespace sluice
