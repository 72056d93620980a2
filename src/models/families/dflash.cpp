// The files of DFlash drafters, which are never a model of their own. block_drafter.cpp adds them to one.

#include "models/block_drafter.h"
#include "models/family.h"

namespace sluice::models {

Family dflash() { return {.architectures = {{kBlockDrafter, {}, /*is_head=*/true}}}; }

}  // namespace sluice::models
