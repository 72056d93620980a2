#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>

namespace sluice {

std::string encode_base64(std::span<const std::byte> bytes);

// The text may come in lines, as the base64 command writes it, and without its padding.
std::optional<std::string> decode_base64(std::string text);

}  // namespace sluice
