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

void append_member(Json& object, std::string key, Json value) {
  auto& members = object.get_ref<Json::object_t&>();
  if (members.size() == members.capacity()) {  // the vector would copy every value, since it cannot move a const key
    Json::object_t larger;
    larger.reserve(2 * members.size() + 1);
    for (auto& member : members) larger.emplace_back(member.first, std::move(member.second));
    members.swap(larger);
  }
  members.emplace_back(std::move(key), std::move(value));
}

}  // namespace sluice::server
