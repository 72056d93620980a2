#pragma once

#include <string>

#include "cli/arguments.h"

namespace sluice::cli {

// As UTF-8 with \n for line ends, from UTF-8 or UTF-16. The file may be a pipe.
std::string read_file(const std::string& path);

// The text, or the file's, or else all of standard input: the bytes as they are, or read as read_file does,
// for a model, and so refused in any other encoding.
std::string read_bytes(const TextSource& source);
std::string read_text(const TextSource& source);

// Fails at once if it is in no format that sluice reads, or is too large.
ChatImage read_image(const std::string& path);

}  // namespace sluice::cli
