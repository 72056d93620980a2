#include "cli/loading.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/os/process.h"
#include "checkpoint/hub/hub.h"
#include "cli/console.h"
#include "setup/fetching.h"

namespace sluice::cli {
namespace {

// At a terminal, one line a file, drawn over and over. In a log, a line now and then.
class ProgressBar {
 public:
  ~ProgressBar() {
    if (line_open_) write_aside("\n");
  }

  void show(const hub::Progress& progress) {
    const Clock::time_point now = Clock::now();
    if (progress.file != file_) {
      file_ = progress.file;
      begun_ = drawn_ = now;
      complete_ = false;
    }
    const bool ends = progress.done == progress.total;
    if (complete_ || (!ends && seconds_between(drawn_, now) < (redraws_ ? 0.1 : 10))) return;
    drawn_ = now;
    complete_ = ends;

    const double share =
        ends ? 1 : std::min(1.0, static_cast<double>(progress.done) / static_cast<double>(progress.total));
    const double speed = static_cast<double>(progress.done - std::min(progress.done, progress.resumed)) /
                         std::max(seconds_between(begun_, now), 1e-3);
    const std::string figures =
        fmt::format("{:3.0f}% of {}, {}/s", 100 * share, format_bytes(static_cast<int64_t>(progress.total)),
                    format_bytes(static_cast<int64_t>(speed)));
    if (!redraws_) return log::info("{}: {}", file_, figures);
    // Within 80 columns, since a line that wraps cannot be drawn over.
    const std::string filled(static_cast<size_t>(share * kBarWidth), '=');
    write_aside(fmt::format("\r{:28.28} [{:{}}] {}\x1b[K{}", file_, filled, kBarWidth, figures, ends ? "\n" : ""));
    line_open_ = !ends;
  }

 private:
  static constexpr int kBarWidth = 16;

  const bool redraws_ = os::is_terminal(stderr);
  std::string file_;
  Clock::time_point begun_;
  Clock::time_point drawn_;
  bool complete_ = false;
  bool line_open_ = false;
};

}  // namespace

std::filesystem::path locate(ModelSource source) {
  require(source.hub.file.empty() || !source.repository.empty(), "-hff needs the repository, from -hf");
  if (source.repository.empty()) return source.path;
  ProgressBar bar;
  source.hub.on_progress = [&](const hub::Progress& progress) { bar.show(progress); };
  return hub::pull(source.repository, source.hub).path;
}

ModelOptions fetch_with_bar(ModelSource source, ModelOptions options) {
  ProgressBar bar;
  source.hub.on_progress = [&](const hub::Progress& progress) { bar.show(progress); };
  return fetch_files(std::move(source), std::move(options));
}

std::unique_ptr<Model> open_model(ModelSource source, ModelOptions options) {
  return std::make_unique<Model>(fetch_with_bar(std::move(source), std::move(options)));
}

Update wait_for(Generation generation) {
  Update update = generation.take_all();
  require(update.finish != FinishReason::Failed, "{}", update.error);
  return update;
}

}  // namespace sluice::cli
