#include "server/json.h"

#include <fmt/core.h>

#include <cmath>

namespace sluice::server {

std::string to_text(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

Json number(float value) { return std::isfinite(value) ? Json(std::stod(fmt::format("{}", value))) : Json(); }

Json merged(Json object, const Json& members) {
  object.update(members);
  return object;
}

}  // namespace sluice::server
