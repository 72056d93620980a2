#pragma once

#include <span>
#include <string_view>

#include "server/service.h"

namespace sluice::server {

// The largest bodies take many seconds to render and tokenize. This throws PromptTooLong, with an estimate, as soon as
// the start of large texts has twice the context's tokens. Anything smaller is left for an exact count.
void refuse_if_far_too_long(std::span<const std::string_view> texts, const Service& service);

}  // namespace sluice::server
