#pragma once

#include "engine/placement.h"
#include "setup/option_table.h"

namespace sluice {

// llama.cpp's -ot PATTERN=PLACE,... The first rule whose regular expression is found in a weight's name places it.
// A layer's experts stay in RAM if a rule sends any of their matrices to CPU. One that sends anything else there, but
// for embedding tables, is refused.
OptionReader tensor_rules(Placement& placement);

}  // namespace sluice
