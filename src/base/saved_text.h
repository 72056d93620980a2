#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace sluice {

// A text file as UTF-8 without a byte order mark, which may say that it is UTF-16. Fails, naming `source`, if it is
// not what its mark says, or holds a NUL, as UTF-32 and unmarked UTF-16 do.
std::string to_utf8(std::string_view bytes, std::string_view source);

// The same, with \n for each \r\n.
std::string decode_saved_text(std::string_view bytes, std::string_view source);

// A file or pipe, decoded so. One of more than `max_bytes`, such as a model passed by mistake, is refused without being
// read whole. `kind` says in a message what it should be, such as "chat template".
std::string read_saved_text(const std::filesystem::path& path, std::string_view kind, size_t max_bytes);

}  // namespace sluice
