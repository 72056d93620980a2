#pragma once

// A model's family from the little of it that has arrived. Where that does not tell, loading will.

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace sluice::hub {

// general.architecture, from the first bytes of a GGUF file. Converters write it before any array.
std::optional<std::string> gguf_architecture(std::string_view start);

// model_type, from config.json.
std::optional<std::string> model_type(const std::filesystem::path& config);

}  // namespace sluice::hub
