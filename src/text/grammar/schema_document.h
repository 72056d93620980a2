#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace sluice::grammar {

using Json = nlohmann::json;

// A text as it may stand in a message or a header: percent-encoded, and cut if it is long.
std::string printable(std::string_view text);

// A value in a schema's JSON.
struct Location {
  const Json* json;
  const Json* resource;  // the nearest schema around it that has an $id, or the root: what "#" means there
  std::string place;

  Location at(const std::string& key) const;
  Location at(size_t index) const;
};

// A schema's JSON, and what its references can name.
class SchemaDocument {
 public:
  explicit SchemaDocument(std::string_view text);

  bool is_json() const { return !json_.is_discarded(); }
  bool is_too_large() const { return too_large_; }
  Location root() const { return {&json_, &json_, "#"}; }

  // Whether the reference leads out of this document.
  bool is_foreign(std::string_view reference) const;
  std::optional<Location> resolve(std::string_view reference, const Json* resource) const;

 private:
  void index(const Location& location, int depth);

  bool too_large_;
  Json json_;
  std::map<std::string, const Json*, std::less<>> resources_;        // by $id
  std::map<std::pair<const Json*, std::string>, Location> anchors_;  // by resource and name
};

}  // namespace sluice::grammar
