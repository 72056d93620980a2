#include "models/names.h"

#include <algorithm>

namespace sluice::models {
namespace {

// `entry.read` if `name` is `entry.stored`, with any number that # stands for carried over.
std::optional<std::string> substitute(std::string_view name, const Rename& entry) {
  const auto& [from, to] = entry;
  const size_t mark = from.find('#');
  if (mark == std::string_view::npos) return name == from ? std::optional<std::string>(to) : std::nullopt;
  if (!name.starts_with(from.substr(0, mark))) return std::nullopt;
  const size_t end = std::min(name.find_first_not_of("0123456789", mark), name.size());
  if (end == mark || name.substr(end) != from.substr(mark + 1)) return std::nullopt;
  return std::string(to).replace(to.find('#'), 1, name.substr(mark, end - mark));
}

}  // namespace

void NamedContents::add(std::string name, const Tensor& tensor) {
  const bool is_new = tensors.try_emplace(std::move(name), tensor).second;
  require(is_new, "the model has the tensor {} under two names", tensor.source_name);
}

std::optional<std::string> renamed(std::string_view name, std::span<const Rename> table) {
  const std::string_view module = name.substr(0, name.rfind('.'));
  for (const std::string_view part : {name, module}) {
    for (const Rename& entry : table) {
      // An entry that makes a whole tensor's name does not rename a module.
      if (part != name && (entry.read.ends_with(".weight") || entry.read.ends_with(".bias"))) continue;
      if (const auto result = substitute(part, entry)) return *result + std::string(name.substr(part.size()));
    }
  }
  return std::nullopt;
}

}  // namespace sluice::models
