#pragma once

#include <memory>

#include "text/chat/reply.h"

namespace sluice {

// For clients that look for reasoning in the content: puts it there, between <think> and </think>, whatever tags the
// model has. With `also_apart`, it comes as reasoning too.
std::unique_ptr<ReplyReader> with_inline_reasoning(std::unique_ptr<ReplyReader> reader, bool also_apart);

}  // namespace sluice
