#pragma once

#include <string_view>

#include "checkpoint/settings.h"
#include "models/family.h"

namespace sluice::models {

// A folder's settings with the family's defaults, and under GGUF's keys as well as under config.KEY.
Settings name_folder_settings(const Settings& stored, const FolderLayout& layout, std::string_view architecture);

}  // namespace sluice::models
