#pragma once

#include <unordered_map>

#include "text/jinja/value.h"

namespace sluice {

// Where the $ref keywords of a schema lead, by the same rules as in its grammar.
class References {
 public:
  explicit References(jinja::Value root);

  // `schema` is a part of the root. Undefined if it has no $ref, or one that leads to no object in the root.
  jinja::Value target_of(const jinja::Value& schema) const;

 private:
  jinja::Value root_;  // keeps the keys below alive
  std::unordered_map<const jinja::Dict*, jinja::Value> targets_;
};

}  // namespace sluice
