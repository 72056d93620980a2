#pragma once

// DFlash and DFlash2: drafters that guess a block of tokens at once, for a model of any family.

#include <string_view>

#include "models/reader.h"
#include "plan/builder.h"

namespace sluice::models {

constexpr std::string_view kBlockDrafter = "dflash";

// Whether it is a DFlash2 drafter.
bool has_selector(Reader& drafter);

// Ends a plan that has the model's ops up to its logits, and gives it the drafter's Draft pass. Fails if the drafter
// was made for another model.
Plan finish_with_block_drafter(PlanBuilder plan, Value logits, Reader& model, Reader& drafter);

}  // namespace sluice::models
