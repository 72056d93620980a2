#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>

#include "base/os/process.h"
#include "base/os/signals.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "cli/loading.h"
#include "image/decode.h"
#include "setup/outputs.h"

namespace sluice::cli {
namespace {

std::vector<Token> read_tokens(const std::string& path) {
  constexpr std::string_view kSeparators = " \t\r\n,[]";  // so that it reads what `sluice tokenize` prints
  const std::string text = read_file(path);
  std::vector<Token> tokens;
  for (size_t begin = text.find_first_not_of(kSeparators); begin != std::string::npos;) {
    const size_t end = std::min(text.size(), text.find_first_of(kSeparators, begin));
    const auto [stop, error] = std::from_chars(text.data() + begin, text.data() + end, tokens.emplace_back());
    if (error != std::errc{} || stop != text.data() + end) {
      fail("{} holds '{}', which is not a token id", path, text.substr(begin, std::min<size_t>(end - begin, 20)));
    }
    begin = text.find_first_not_of(kSeparators, end);
  }
  require(!tokens.empty(), "{} holds no token ids", path);
  return tokens;
}

// A matrix of floats in NumPy's format, written a row at a time. A file takes its name only when it is complete.
class NpyWriter {
 public:
  NpyWriter(const std::string& path, size_t rows, int columns)
      : path_(path),
        draft_path_(replaceable(path) ? fmt::format("{}.{}.partial", path, os::thread_id()) : path),
        file_(std::fopen(draft_path_.c_str(), "wb")) {
    check(file_ != nullptr);
    if (draft_path_ != path_) os::delete_if_stopped(draft_path_);
    constexpr size_t kHeaderBytes = 118;  // with the 10 before it, a multiple of 64
    const std::string fields =
        fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {})}}", rows, columns);
    const std::string header =
        fmt::format("\x93NUMPY\1{:c}{:c}{:c}{:{}}\n", 0, kHeaderBytes, 0, fields, kHeaderBytes - 1);
    std::fwrite(header.data(), 1, header.size(), file_);
  }
  NpyWriter(const NpyWriter&) = delete;
  NpyWriter& operator=(const NpyWriter&) = delete;

  ~NpyWriter() {
    std::fclose(file_);
    if (draft_path_ != path_) std::remove(draft_path_.c_str());
  }

  void write(std::span<const float> row) {
    check(std::fwrite(row.data(), sizeof(float), row.size(), file_) == row.size());
  }

  void finish() {
    check(std::fflush(file_) == 0 && std::ferror(file_) == 0);
    check(draft_path_ == path_ || std::rename(draft_path_.c_str(), path_.c_str()) == 0);
  }

 private:
  // Not so a pipe, a device or a link.
  static bool replaceable(const std::string& path) {
    const auto status = std::filesystem::symlink_status(path);
    return !exists(status) || is_regular_file(status);
  }

  void check(bool succeeded) const {
    if (!succeeded) fail("cannot write {}: {}", path_, std::strerror(errno));
  }

  std::string path_;
  std::string draft_path_;
  std::FILE* file_;
};

}  // namespace

void execute(const LogitsArguments& arguments) {
  require(arguments.decode_from.value_or(0) >= 0, "--decode-from must be 0 or more");
  require_not_a_model("-o", arguments.output);
  require_not_input("-o", arguments.output, arguments.tokens_file);
  for (const std::string& path : arguments.images) require_not_input("-o", arguments.output, path);
  Request request{.prompt = read_tokens(arguments.tokens_file),
                  .max_tokens = 0,
                  .generated_from = arguments.decode_from.value_or(kUnlimited)};
  ModelOptions options = model_options(arguments.model);
  require(arguments.images.empty() || options.vision.enabled, "--image needs the encoder that --no-mmproj leaves out");
  options.with_tokenizer = options.vision.enabled = !arguments.images.empty();
  options.engine = {};
  options.sizing.scores_prompts = true;
  if (options.sizing.context == 0) {
    options.sizing.context =
        static_cast<int>(request.prompt.size()) * (options.sizing.unified ? 1 : options.sizing.parallel);
  }
  const auto model = open_model(arguments.model.source, options);
  model->require_generation();
  int position = 0;
  for (const std::string& path : arguments.images) {
    require(model->image_processor() != nullptr, "{} cannot be shown to this model: {}", path,
            model->memory().note.empty() ? "it has no image encoder (--mmproj gives one)" : model->memory().note);
    place_media(model->image_processor()->prepare(decode_image(read_bytes({.file = path}), path)), position, request);
  }
  prepare(request, model->plan().vocabulary(), model->memory().model.limits.positions);

  NpyWriter output(arguments.output, request.prompt.size(), model->plan().vocabulary());
  request.on_logits = [&](int /*position*/, std::span<const float> logits) { output.write(logits); };
  const auto engine = model->start();
  wait_for(engine->submit(std::move(request)));
  output.finish();
}

}  // namespace sluice::cli
