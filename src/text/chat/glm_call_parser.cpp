// NAME<arg_key>a</arg_key><arg_value>VALUE</arg_value>. Only the schema says whether VALUE is a string.

#include <optional>
#include <utility>

#include "text/chat/call_parser.h"
#include "text/chat/characters.h"
#include "text/chat/unquoted_value.h"

namespace sluice {
namespace {

constexpr std::string_view kKeyOpen = "<arg_key>";
constexpr std::string_view kKeyClose = "</arg_key>";
constexpr std::string_view kValueOpen = "<arg_value>";
constexpr std::string_view kValueClose = "</arg_value>";
constexpr size_t kMaxLabelBytes = 512;

class GlmCallParser : public CallParser {
 public:
  explicit GlmCallParser(const ReplyRules& rules) : rules_(rules) {}

  Status push(char c) override {
    held_ += c;
    if (name.empty()) return read_name();
    return value_ ? read_value() : read_key();
  }

  Status finish() override {
    if (name.empty()) return Status::Rejected;
    if (value_) value_->finish(arguments);
    arguments += '}';
    return Status::Done;
  }

 private:
  Status read_name() {
    if (held_.back() != '<') return held_.size() > kMaxLabelBytes ? Status::Rejected : Status::Reading;
    held_.pop_back();
    if (!is_tool_name(trim(held_), rules_)) return Status::Rejected;
    name = trim(held_);
    arguments = "{";
    held_ = "<";
    return Status::Reading;
  }

  Status read_key() {
    const std::string_view text = trim(held_);
    if (!kKeyOpen.starts_with(text.substr(0, kKeyOpen.size())) || held_.size() > kMaxLabelBytes) {
      unused = held_;
      return finish();
    }
    if (!text.ends_with(kValueOpen)) return Status::Reading;
    const std::string_view rest = text.substr(kKeyOpen.size(), text.size() - kKeyOpen.size() - kValueOpen.size());
    const std::string_view key = trim(rest.substr(0, rest.find(kKeyClose)));
    arguments += std::exchange(separator_, ",") + json_string(key) + ":";
    value_.emplace(types_of(key), arguments);
    held_.clear();
    return Status::Reading;
  }

  Status read_value() {
    const auto may_close = [&] {
      return kValueClose.starts_with(held_) && !(rules_.grammar && value_->in_json_string());
    };
    for (; !held_.empty() && !may_close(); held_.erase(0, 1)) value_->add(held_.substr(0, 1), arguments);
    if (held_ != kValueClose) return Status::Reading;
    value_->finish(arguments);
    value_.reset();
    held_.clear();
    return Status::Reading;
  }

  std::vector<std::string> types_of(std::string_view key) const {
    const auto tool = rules_.tools.find(name);
    if (tool == rules_.tools.end() || !tool->second.contains(key)) return {};
    return tool->second.find(key)->second;
  }

  const ReplyRules& rules_;
  std::string held_;
  std::string separator_;
  std::optional<UnquotedValue> value_;
};

}  // namespace

std::unique_ptr<CallParser> make_glm_call_parser(const ReplyRules& rules) {
  return std::make_unique<GlmCallParser>(rules);
}

}  // namespace sluice
