#include "checkpoint/checkpoint.h"

#include <algorithm>

#include "base/saved_text.h"
#include "checkpoint/folder.h"
#include "checkpoint/gguf.h"
#include "checkpoint/model_file.h"

namespace sluice {
namespace {

// Several times the largest tokenizer.json.
constexpr size_t kMaxSideFileBytes = 256 << 20;

std::string format_names() {
  std::string names;
  for (const FormatTraits& format : all_formats()) names += fmt::format("{}{}", names.empty() ? "" : ", ", format.name);
  return names;
}

}  // namespace

Checkpoint Checkpoint::open(const std::filesystem::path& path, SettingOverrides overrides) {
  std::error_code ignored;
  const bool is_folder = std::filesystem::is_directory(path, ignored);
  Checkpoint checkpoint(path, is_folder, is_folder ? read_folder(path) : read_gguf(path));
  Settings& settings = checkpoint.contents_.settings;
  for (const auto& [key, entry] : overrides.by_key) {
    if (settings.contains(key) || (!is_folder && key.starts_with("tokenizer."))) settings.set(key, entry);
  }
  checkpoint.overrides_ = std::move(overrides);
  return checkpoint;
}

std::optional<std::string> Checkpoint::side_file(std::string_view name) const {
  const std::filesystem::path path = path_ / name;
  if (!is_folder_ || !is_listed(path)) return std::nullopt;
  const MappedFile file = map_model_file(path);
  require(file.text().size() <= kMaxSideFileBytes, "{} is too large: it has {} bytes", path.string(),
          file.text().size());
  return decode_saved_text(file.text(), path.string());
}

Weight as_weight(const Tensor& tensor) {
  if (!tensor.format) require_known_formats({{tensor.source_name, tensor}});
  return {tensor.source_name, tensor.format.value(), tensor.rows, tensor.columns, tensor.data};
}

void require_known_formats(const Tensors& tensors) {
  constexpr size_t kMaxListed = 24;
  std::vector<std::string_view> types;
  std::string listed;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.format || types.size() == kMaxListed || std::ranges::count(types, tensor.type) > 0) continue;
    listed += fmt::format("{}{} ({})", types.empty() ? "" : ", ", tensor.type, tensor.source_name);
    types.push_back(tensor.type);
  }
  if (!types.empty()) fail("the model has weights in {}; sluice runs only {}", listed, format_names());
}

}  // namespace sluice
