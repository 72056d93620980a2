#pragma once

#include <filesystem>

#include "checkpoint/contents.h"

namespace sluice {

// Reads a Hugging Face folder's settings and weights. It may hold only a tokenizer.
// The settings are config.KEY and generation_config.KEY. A multimodal model's config is that of its text model.
// GGUF's general.architecture, general.name and general.sampling.* are filled in from them.
Contents read_folder(const std::filesystem::path& folder);

}  // namespace sluice
