#pragma once

#include "server/field.h"
#include "server/toolbox.h"
#include "text/chat/conversation.h"

namespace sluice::server {

// A request to Anthropic's Messages API.
Conversation read_message_request(const Field& body, Toolbox& toolbox, bool can_see);

}  // namespace sluice::server
