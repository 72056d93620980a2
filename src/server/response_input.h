#pragma once

#include "server/field.h"
#include "server/toolbox.h"
#include "text/chat/conversation.h"

namespace sluice::server {

// A request to OpenAI's Responses API. Nothing is stored, so it brings its whole history.
Conversation read_response_request(const Field& body, Toolbox& toolbox, bool can_see);

}  // namespace sluice::server
