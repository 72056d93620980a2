#include "cli/input.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>

#include "base/error.h"
#include "base/saved_text.h"
#include "base/utf8.h"
#include "image/decode.h"

namespace sluice::cli {
namespace {

std::string read_all(std::FILE* stream, std::string_view name) {
  std::string text;
  std::array<char, 1 << 16> buffer{};
  while (const size_t count = std::fread(buffer.data(), 1, buffer.size(), stream)) text.append(buffer.data(), count);
  if (stream == stdin && std::ferror(stream) != 0 && errno == EBADF)
    return text;  // it is closed, as nohup and some daemons leave it
  if (std::ferror(stream) != 0) fail("cannot read {}: {}", name, std::strerror(errno));
  return text;
}

}  // namespace

std::string read_file(const std::string& path) { return decode_saved_text(read_bytes({.file = path}), path); }

std::string read_bytes(const TextSource& source) {
  if (source.text) return *source.text;
  if (!source.file) return read_all(stdin, "standard input");
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(source.file->c_str(), "rb"), &std::fclose);
  if (!file) fail("cannot open {}: {}", *source.file, std::strerror(errno));
  return read_all(file.get(), *source.file);
}

std::string read_text(const TextSource& source) {
  const std::string name = source.text ? "the prompt" : source.file.value_or("standard input");
  std::string text = source.text ? *source.text : decode_saved_text(read_bytes(source), name);
  // Another encoding would reach the model garbled. The last character may be cut, as by `head -c`.
  const std::string_view rest = std::string_view(text).substr(valid_utf8_prefix(text));
  const bool is_utf8 = rest.empty() || (first_utf8_unit(rest).kind == Utf8Unit::Kind::Unfinished);
  require(is_utf8, "{} is not UTF-8 at byte {}; save it as UTF-8", name, text.size() - rest.size());
  return text;
}

ChatImage read_image(const std::string& path) {
  const auto file = std::make_shared<const ImageFile>(ImageFile{path, read_bytes({.file = path})});
  count_pixels(file->bytes, file->name);
  return {.file = file};
}

}  // namespace sluice::cli
