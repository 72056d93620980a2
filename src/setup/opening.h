#pragma once

#include <memory>

#include "setup/arguments.h"

namespace sluice {

// Downloads the model first if it is the hub's and not yet cached, unless its family is unknown. Then reads headers
// and plans memory; Model::start loads the weights.
std::unique_ptr<Model> fetch_and_open(ModelSource source, ModelOptions options);

}  // namespace sluice
