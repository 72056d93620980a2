#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/request.h"
#include "server/sleeper.h"
#include "setup/chat_images.h"

namespace sluice::server {

// A loaded model, as the routes see it.
struct Service {
  const Model& model;
  const ChatCodec& codec;
  Sleeper& engine;
  std::string name;                      // which replies give, whatever model the request named
  std::function<Request()> new_request;  // with what a request gets where it does not say
  Clock::duration ping_interval{};       // the longest that a stream stays silent; 0 is no limit
  std::vector<std::string> aliases;
  ChatImages images{model};
};

}  // namespace sluice::server
