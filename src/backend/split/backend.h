#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"

namespace sluice::split {

// Several cards as one back end, each of which takes the layers that Limits::split gives it. They may be of any kind. A
// device that is there more than once shares out its memory.
std::unique_ptr<Backend> join(std::vector<std::unique_ptr<Backend>> cards);

}  // namespace sluice::split
