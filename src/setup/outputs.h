#pragma once

#include <filesystem>
#include <string_view>

namespace sluice {

// Fails if writing `output`, which `flag` names, would destroy a model or a part of one, under any of its names. A
// file counts if it is GGUF or safetensors, or if it is one of the files that describe the model in its folder.
void require_not_a_model(std::string_view flag, const std::filesystem::path& output);

// Fails if `output` is the file `input`, under any of its names.
void require_not_input(std::string_view flag, const std::filesystem::path& output, const std::filesystem::path& input);

}  // namespace sluice
