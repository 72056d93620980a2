#pragma once

#include <filesystem>
#include <string>

namespace sluice::hub {

// The settings that Hugging Face's own tools take from environment variables, read the same way.
struct Environment {
  std::filesystem::path cache;
  std::string endpoint;  // with no slash at its end
  std::string token;
  bool offline = false;
  long stall_seconds = 30;  // how long a server may send nothing
  std::string ca_file;
  std::string ca_folder;

  // `token` takes the place of the variables' and the file's, unless it is empty.
  static Environment read(const std::string& token);
};

std::filesystem::path cache_folder();

// A short file's first word, or nothing if it cannot be read.
std::string read_word(const std::filesystem::path& path);

}  // namespace sluice::hub
