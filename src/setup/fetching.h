#pragma once

#include "setup/arguments.h"

namespace sluice {

// The options, with the paths of the model and of what they want beside it: a head, a draft model, an image encoder.
// What is the hub's and not yet cached is downloaded, unless its family is unknown.
ModelOptions fetch_files(ModelSource source, ModelOptions options);

}  // namespace sluice
