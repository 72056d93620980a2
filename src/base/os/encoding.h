#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace sluice::os {

// The bytes begin with a byte order mark. Nothing if they are not valid.
std::optional<std::string> utf16_to_utf8(std::string_view bytes);

}  // namespace sluice::os
