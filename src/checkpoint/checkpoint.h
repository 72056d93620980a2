#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/contents.h"
#include "checkpoint/weight.h"

namespace sluice {

// Settings that the user gives in place of the files' own.
struct SettingOverrides {
  Settings::Entries by_key;     // under their whole GGUF keys
  Settings::Entries of_family;  // under keys that leave out the architecture, such as rope.freq_base
};

// One read-only view of a GGUF file or a Hugging Face folder. Weights go by the names that the files give them.
// Opening reads headers only. Weights and strings point into mapped files, and stay valid when the object moves.
class Checkpoint {
 public:
  // `path` is a GGUF file (any shard of a split one; it may hold only a vocabulary) or a Hugging Face folder.
  static Checkpoint open(const std::filesystem::path& path, SettingOverrides overrides = {});

  const std::filesystem::path& path() const { return path_; }

  // A folder has no tokenizer.* settings: its tokenizer and chat template are side files.
  bool is_folder() const { return is_folder_; }
  // A folder's file such as tokenizer.json, less any byte order mark. None if it is absent, or this is a GGUF file.
  std::optional<std::string> side_file(std::string_view name) const;

  const Settings& settings() const { return contents_.settings; }
  // `settings` already has those that belong to no family. A family's reader takes the others from here.
  const SettingOverrides& overrides() const { return overrides_; }
  const Tensors& tensors() const { return contents_.tensors; }
  const std::vector<MappedFile>& files() const { return contents_.files; }
  bool has_weight(std::string_view name) const { return contents_.tensors.contains(name); }

 private:
  Checkpoint(std::filesystem::path path, bool is_folder, Contents contents)
      : path_(std::move(path)), is_folder_(is_folder), contents_(std::move(contents)) {}

  std::filesystem::path path_;
  bool is_folder_;
  Contents contents_;
  SettingOverrides overrides_;
};

// Fails if sluice cannot decode the tensor's type.
Weight as_weight(const Tensor& tensor);

// Fails, listing them all, if any tensors have types that sluice cannot decode.
void require_known_formats(const Tensors& tensors);

}  // namespace sluice
