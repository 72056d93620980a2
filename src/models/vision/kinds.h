#pragma once

// The towers that sluice runs.

#include <memory>
#include <string_view>
#include <vector>

#include "models/vision/tower.h"

namespace sluice::models::vision {

// What Tower::open was given.
struct Source {
  const Checkpoint& checkpoint;
  ImageTokens tokens;
  const Checkpoint& text_model;
};

struct Kind {
  std::string_view projector_type;            // as an mmproj file names it
  std::vector<std::string_view> model_types;  // as the config.json of a folder does
  std::unique_ptr<Tower> (*open)(const Source& source) = nullptr;
};

template <class T>
std::unique_ptr<Tower> open_as(const Source& source) {
  return std::make_unique<T>(source);
}

Kind gemma3_kind();
Kind gemma4_kind();
Kind gemma4_unified_kind();
Kind qwen_kind();
Kind smolvlm_kind();

}  // namespace sluice::models::vision
