#include "setup/outputs.h"

#include <array>
#include <fstream>
#include <system_error>

#include "base/error.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// A safetensors file begins with the 8-byte length of a JSON object, and then that object.
bool holds_weights(const fs::path& file) {
  std::array<char, 9> start{};
  std::ifstream(file, std::ios::binary).read(start.data(), start.size());
  const std::string_view bytes(start.data(), start.size());
  return bytes.starts_with("GGUF") || bytes.ends_with(std::string_view("\0\0\0\0{", 5));
}

bool describes_model(const fs::path& file) {
  std::error_code absent;
  return (file.extension() == ".json" || file.extension() == ".jinja") &&
         fs::exists(file.parent_path() / "config.json", absent);
}

}  // namespace

void require_not_a_model(std::string_view flag, const fs::path& output) {
  std::error_code absent;
  if (!fs::is_regular_file(output, absent)) return;
  const bool is_part =
      holds_weights(output) || describes_model(output) || describes_model(fs::canonical(output, absent));
  require(!is_part, "{} would overwrite {}, which is a model or a part of one", flag, output.string());
}

void require_not_input(std::string_view flag, const fs::path& output, const fs::path& input) {
  std::error_code absent;
  require(!fs::is_regular_file(output, absent) || !fs::equivalent(output, input, absent),
          "{} would overwrite the input {}", flag, input.string());
}

}  // namespace sluice
