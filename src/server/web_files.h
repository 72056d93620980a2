#pragma once

#include <span>
#include <string_view>

namespace sluice::server {

// The chat page, which the build embeds from web/.
struct WebFile {
  std::string_view path;
  std::string_view content_type;
  std::string_view content;
};
std::span<const WebFile> web_files();

}  // namespace sluice::server
