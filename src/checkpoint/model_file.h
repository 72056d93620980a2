#pragma once

#include <filesystem>

#include "base/mapped_file.h"

namespace sluice {

// Whether a folder has an entry of this name. A dangling link counts, so that opening it names the fault.
bool is_listed(const std::filesystem::path& path);

// Refuses what a clone or a copy leaves in a file's place: a Git LFS pointer, or a link to nothing.
MappedFile map_model_file(const std::filesystem::path& path);

}  // namespace sluice
