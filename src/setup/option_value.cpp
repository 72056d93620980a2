#include "setup/option_value.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <string_view>

namespace sluice {
namespace {

template <class Number>
void store_number(const OptionValue& value, Number& target, std::string_view kind) {
  std::string_view text = trim_spaces(value.text);
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), target);
  if (error == std::errc::result_out_of_range) {
    throw UsageError(fmt::format("{} is out of range: {}", value.name, value.text));
  }
  if (error != std::errc{} || end != text.data() + text.size() || std::isnan(static_cast<double>(target))) {
    throw UsageError(fmt::format("{} takes {}, not '{}'", value.name, kind, value.text));
  }
}

}  // namespace

std::optional<bool> OptionValue::truth() const {
  const std::string word = to_lower_ascii(trim_spaces(text));
  if (word == "on" || word == "true" || word == "yes" || word == "enabled" || word == "1") return true;
  if (word == "off" || word == "false" || word == "no" || word == "disabled" || word == "0") return false;
  return std::nullopt;
}

void OptionValue::store(bool& target) const {
  const std::optional<bool> on = truth();
  if (!on) throw UsageError(fmt::format("{} takes on or off, not '{}'", name, text));
  target = *on;
}

void OptionValue::store(int& target) const { store_number(*this, target, "a whole number"); }
void OptionValue::store(int64_t& target) const { store_number(*this, target, "a whole number"); }
void OptionValue::store(float& target) const { store_number(*this, target, "a number"); }
void OptionValue::store(double& target) const { store_number(*this, target, "a number"); }

size_t index_among(const OptionValue& value, const std::vector<std::string>& words) {
  const auto found = std::ranges::find(words, to_lower_ascii(value.text));
  if (found != words.end()) return found - words.begin();
  std::string list = words.front();
  for (size_t index = 1; index < words.size(); ++index)
    list += (index + 1 < words.size() ? ", " : " or ") + words[index];
  fail("{} takes {}, not '{}'", value.name, list, value.text);
}

int64_t mebibytes(const OptionValue& value, int64_t least) {
  constexpr int64_t kNoLimit = int64_t{1} << 40;
  const auto count = value.as<int64_t>();
  require(count >= least, "{} must be {} or more MiB{}, not {}", value.name, std::max<int64_t>(least, 0),
          least == -1 ? ", or -1 for no limit" : "", count);
  return (count == -1 ? kNoLimit : std::min(count, kNoLimit)) << 20;
}

}  // namespace sluice
