#include "server/job_log.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "base/log.h"
#include "checkpoint/printable.h"

namespace sluice::server {
namespace {

constexpr double kProgressSeconds = 3;
constexpr size_t kMaxLoggedWarnings = 64;

std::string why_no_more(const Usage& usage, const Request& request) {
  if (!request.reuse_cache) return "cache_prompt is false, by the request or by --no-cache-prompt";
  if (request.on_logits) return "a prompt that is scored must be computed";
  const int known = std::max(usage.matched_tokens, usage.cached_tokens);
  if (usage.cached_tokens >= usage.prompt_tokens - 1) return "the last is always computed";
  if (known == 0) {
    return fmt::format("no prompt that is still cached{} begins as this one does",
                       request.owner.empty() ? "" : " for its key and cache_salt");
  }

  // Each boundary is where the text of a message begins.
  const auto begun = std::ranges::upper_bound(request.boundaries, known) - request.boundaries.begin();
  std::string place;
  if (!request.boundaries.empty())
    place = begun == 0 ? ", before the first message" : fmt::format(", in message {}", begun);
  std::string why = known >= usage.prompt_tokens - 1
                        ? "all of it was known"
                        : fmt::format("it parts from every cached prompt after {} tokens{}", known, place);
  if (known > usage.cached_tokens) why += ", but the model's window or state was not kept that far";
  return why;
}

}  // namespace

void log_once(const Warnings& warnings) {
  static std::mutex mutex;
  static std::set<std::string> logged;
  for (const std::string& warning : warnings.list()) {
    const std::lock_guard lock(mutex);
    if (logged.size() < kMaxLoggedWarnings && logged.insert(warning).second) log::warn("{}", printable(warning, 300));
  }
}

void ProgressLog::note(std::string_view path, const Usage& usage) {
  const int computed = usage.prompt_done - usage.cached_tokens;
  const int left = usage.prompt_tokens - usage.prompt_done;
  const Clock::time_point now = Clock::now();
  if (computed <= 0 || left <= 0 || seconds_between(std::max(logged_, usage.started), now) < kProgressSeconds) return;
  logged_ = now;
  const double speed = computed / seconds_between(usage.started, now);
  log::info("{}: read {} of {} tokens ({} cached) at {:.0f} a second, about {:.0f} s to go", path, usage.prompt_done,
            usage.prompt_tokens, usage.cached_tokens, speed, left / speed);
}

std::string explain_cache(const Usage& usage, const Request& request) {
  const bool from_tiers = usage.ram_tokens > 0 || usage.disk_tokens > 0;
  return fmt::format("{} of {} tokens were cached{}: {}", usage.cached_tokens, usage.prompt_tokens,
                     from_tiers ? fmt::format(" ({} in RAM, {} on disk)", usage.ram_tokens, usage.disk_tokens) : "",
                     why_no_more(usage, request));
}

}  // namespace sluice::server
