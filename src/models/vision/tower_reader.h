#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "image/resize.h"
#include "models/family.h"
#include "models/vision/tower.h"

namespace sluice::models::vision {

// How a folder names a tower's weights.
struct FolderNames {
  std::vector<std::string_view> modules;  // how its tensors' names begin, less any "model."
  Renames weights;                        // from names that also lack "vision_tower.", "vision_model." and "visual."
  std::vector<std::string_view> unread;   // how some of those begin
};

// One setting, as an mmproj file has it after "clip.vision." and as a folder has it after "vision_config.". Either may
// be empty.
struct SettingKeys {
  std::string_view gguf;
  std::string_view folder;
};

// A tower's view of an mmproj file or a folder, under llama.cpp's names for weights. It notes what was read.
class TowerReader {
 public:
  TowerReader(const Checkpoint& checkpoint, const FolderNames& names);

  bool is_folder() const { return checkpoint_.is_folder(); }
  const Settings& settings() const { return checkpoint_.settings(); }
  // A folder's settings for its image processor. An mmproj file has none.
  const Settings& processor() const { return processor_; }

  // From 1 to `limit`. The fallback is transformers' default.
  int count(SettingKeys keys, int fallback, int limit = 1 << 16) const;
  float positive(SettingKeys keys, float fallback) const;
  // Of the feed-forward layers, which a folder gives under `key`.
  Activation activation(std::string_view key) const;

  // The processor's filter, and how it normalises pixels. Those are the defaults.
  Filter filter(Filter usual) const;
  void read_normalization(Tower::Traits& traits, bool usually_normalizes) const;

  // Names are those of modules, such as "v.blk.0.attn_q", unless they say that they are whole.
  bool has(std::string_view name) const { return has_whole(fmt::format("{}.weight", name)); }
  bool has_whole(std::string_view name) const { return tensors_.contains(name); }
  Weight whole(std::string_view name);
  std::vector<float> whole_values(std::string_view name);
  Weight matrix(std::string_view name) { return whole(fmt::format("{}.weight", name)); }
  Projection projection(std::string_view name);
  // The same, for a convolution, whose rows are `columns` long whatever its shape.
  Projection flattened(std::string_view name, int columns);
  Norm norm(std::string_view name, float epsilon, Norm::Kind kind);

  void require_all_used() const;

 private:
  std::string key_of(SettingKeys keys) const;
  std::vector<float> bias(std::string_view name);

  const Checkpoint& checkpoint_;
  Settings processor_;
  Tensors tensors_;
  std::set<std::string, std::less<>> used_;
};

}  // namespace sluice::models::vision
