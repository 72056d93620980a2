#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace sluice::server {

// JSON on its way out. Members keep their order, which a prompt shows.
using Json = nlohmann::ordered_json;

// U+FFFD stands for what is not UTF-8.
std::string to_text(const Json& value);

// With the float's own digits: 0.8, and not 0.800000011920929. Null unless it is finite.
Json number(float value);

// An object with the members of both.
Json merged(Json object, const Json& members);

// Unlike [], this does not search the object, so a large one takes linear time.
void append_member(Json& object, std::string key, Json value);

template <class Items, class Convert>
Json array_of(const Items& items, Convert convert) {
  Json result = Json::array();
  for (const auto& item : items) result.push_back(convert(item));
  return result;
}

}  // namespace sluice::server
