#pragma once

#include <string>
#include <string_view>

namespace sluice::server {

// The bytes that a data: URL holds, or bare base64. It never fetches or opens anything. An Error goes on from the name
// of the text, as in "is not valid base64".
std::string read_data_url(std::string_view text);

}  // namespace sluice::server
