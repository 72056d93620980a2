#include "cli/console.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include <nlohmann/json.hpp>
#include "base/error.h"
#include "base/log.h"
#include "base/os/process.h"
#include "text/stream/utf8_repairer.h"

namespace sluice::cli {
namespace {

// Ctrl-C may cut a write short. It stops the reply, and is no failure.
bool write_all(std::FILE* stream, std::string_view text) {
  return (std::fwrite(text.data(), 1, text.size(), stream) == text.size() && std::fflush(stream) == 0) ||
         errno == EINTR;
}

}  // namespace

void write_result(std::string_view text) {
  if (!write_all(stdout, text)) fail("cannot write to standard output: {}", std::strerror(errno));
}

void write_aside(std::string_view text) {
  static const bool styled = os::is_terminal(stderr) && std::getenv("NO_COLOR") == nullptr;
  write_all(stderr, styled ? fmt::format("\x1b[2m{}\x1b[0m", text) : text);
}

std::string as_shown_on(std::FILE* stream, std::string_view text) {
  if (!os::is_terminal(stream)) return std::string(text);
  std::string shown;
  for (size_t at = 0; at < text.size(); ++at) {
    const auto byte = static_cast<unsigned char>(text[at]);
    if (byte == 0xc2 && at + 1 < text.size() && static_cast<unsigned char>(text[at + 1]) < 0xa0) {
      shown += fmt::format("M-^{:c}", static_cast<unsigned char>(text[++at]) - 0x40);  // as `cat -v` does
    } else if ((byte < ' ' && byte != '\n' && byte != '\t') || byte == 0x7f) {
      shown += fmt::format("^{:c}", byte ^ 0x40);
    } else {
      shown += text[at];
    }
  }
  return shown;
}

void print_error(std::string_view message) {
  std::string line = repair_utf8(message);
  std::ranges::replace_if(
      line, [](unsigned char byte) { return byte < ' '; }, ' ');
  write_all(stderr, "error: " + line + "\n");
  log::write_to_file("error: " + line);
}

void print_json(const nlohmann::ordered_json& value) {
  print("{}\n", value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
}

std::string json_string(std::string_view text) { return nlohmann::json(repair_utf8(text)).dump(); }

}  // namespace sluice::cli
