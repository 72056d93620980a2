#include "server/line_limits.h"

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/request.h"

namespace sluice::server {
namespace {

class LineLimiter final : public ReplyReader {
 public:
  LineLimiter(std::unique_ptr<ReplyReader> reader, const LineLimits& limits)
      : reader_(std::move(reader)), limits_(limits) {}

  std::vector<ReplyEvent> read(Token token) override {
    if (!begun_) begun_ = Clock::now();
    return pass(reader_->read(token));
  }
  std::vector<ReplyEvent> finish() override { return pass(reader_->finish()); }
  const Reply& reply() const override { return reply_; }
  int reasoning_tokens() const override { return 0; }

 private:
  std::vector<ReplyEvent> pass(const std::vector<ReplyEvent>& events) {
    const size_t before = reply_.content.size();
    for (const ReplyEvent& event : events) {
      for (const char byte : event.text) {
        if (!stopped()) add(byte);
      }
    }
    if (!stopped()) reply_.stop_string = reader_->reply().stop_string;
    if (reply_.content.size() == before) return {};
    return {{ReplyEvent::Kind::Text, reply_.content.substr(before)}};
  }

  void add(char byte) {
    if (indent_ && (byte == ' ' || byte == '\t')) {
      ++*indent_;
    } else if (indent_ && *indent_ < limits_.least_indent) {
      reply_.stop_string = "";
      return;
    } else {
      indent_ = byte == '\n' ? std::optional(0) : std::nullopt;
    }
    reply_.content += byte;
    if (byte == '\n' && limits_.time.count() > 0 && Clock::now() - *begun_ > limits_.time) reply_.stop_string = "";
  }

  const std::unique_ptr<ReplyReader> reader_;
  const LineLimits limits_;
  Reply reply_;
  std::optional<int> indent_;  // while a new line has nothing else
  std::optional<Clock::time_point> begun_;
};

}  // namespace

std::unique_ptr<ReplyReader> limit_lines(std::unique_ptr<ReplyReader> reader, const LineLimits& limits) {
  if (limits.least_indent <= 0 && limits.time.count() <= 0) return reader;
  return std::make_unique<LineLimiter>(std::move(reader), limits);
}

}  // namespace sluice::server
