#pragma once

// What the commands that use a model share.

#include <filesystem>
#include <memory>

#include "setup/loading.h"

namespace sluice::cli {

// Downloads it first, with a progress bar, if it is the hub's and not yet cached.
std::filesystem::path locate(ModelSource source);

// fetch_files, with such a bar.
ModelOptions fetch_with_bar(ModelSource source, ModelOptions options);

// After that, it reads headers and plans memory. Model::start loads the weights.
std::unique_ptr<Model> open_model(ModelSource source, ModelOptions options);

// Waits for the end, and fails if the request did.
Update wait_for(Generation generation);

}  // namespace sluice::cli
