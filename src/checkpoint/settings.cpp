#include "checkpoint/settings.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "checkpoint/printable.h"

namespace sluice {
namespace {

using Entry = Settings::Entry;

// How an entry is read as a T.
template <class T>
struct As {
  static std::optional<T> from(const Entry& entry) {
    const T* value = std::get_if<T>(&entry);
    return value != nullptr ? std::optional(*value) : std::nullopt;
  }
};

template <class T>
constexpr std::string_view kDescription;
template <>
constexpr std::string_view kDescription<bool> = "true or false";
template <>
constexpr std::string_view kDescription<int> = "a 32-bit integer";
template <>
constexpr std::string_view kDescription<int64_t> = "an integer";
template <>
constexpr std::string_view kDescription<float> = "a finite number";
template <>
constexpr std::string_view kDescription<std::string> = "a string";
template <>
constexpr std::string_view kDescription<std::vector<int>> = "an array of 32-bit integers";
template <>
constexpr std::string_view kDescription<std::vector<int64_t>> = "an array of integers";
template <>
constexpr std::string_view kDescription<std::vector<float>> = "an array of numbers";
template <>
constexpr std::string_view kDescription<std::vector<std::string_view>> = "an array of strings";

template <>
struct As<int> {
  static std::optional<int> from(const Entry& entry) {
    // JSON writers give 4096.0 for 4096.
    if (const auto* real = std::get_if<double>(&entry)) {
      const bool whole = std::abs(*real) <= std::numeric_limits<int>::max() && *real == std::trunc(*real);
      return whole ? std::optional(static_cast<int>(*real)) : std::nullopt;
    }
    const auto* value = std::get_if<int64_t>(&entry);
    return value != nullptr && std::in_range<int>(*value) ? std::optional(static_cast<int>(*value)) : std::nullopt;
  }
};

template <>
struct As<float> {
  static std::optional<float> from(const Entry& entry) {
    if (const auto* integer = std::get_if<int64_t>(&entry)) return static_cast<float>(*integer);
    const auto* value = std::get_if<double>(&entry);
    const bool finite = value != nullptr && std::abs(*value) <= std::numeric_limits<float>::max();
    return finite ? std::optional(static_cast<float>(*value)) : std::nullopt;
  }
};

template <>
struct As<std::vector<int>> {
  static std::optional<std::vector<int>> from(const Entry& entry) {
    const auto* values = std::get_if<std::vector<int64_t>>(&entry);
    if (values == nullptr || !std::ranges::all_of(*values, std::in_range<int, int64_t>)) return std::nullopt;
    return std::vector<int>(values->begin(), values->end());
  }
};

// The lengths are checked again, since the file may have changed after it was parsed.
template <>
struct As<std::vector<std::string_view>> {
  static std::optional<std::vector<std::string_view>> from(const Entry& entry) {
    const auto* stored = std::get_if<StoredStrings>(&entry);
    if (stored == nullptr) return std::nullopt;
    std::vector<std::string_view> strings(stored->count);
    std::string_view rest = stored->bytes;
    for (std::string_view& string : strings) {
      uint64_t length = 0;
      if (rest.size() < sizeof length) return std::nullopt;
      std::memcpy(&length, rest.data(), sizeof length);
      rest.remove_prefix(sizeof length);
      if (rest.size() < length) return std::nullopt;
      string = rest.substr(0, length);
      rest.remove_prefix(length);
    }
    return strings;
  }
};

}  // namespace

template <class T>
std::optional<T> Settings::find(std::string_view key) const {
  const auto found = entries_.find(key);
  if (found == entries_.end() || std::holds_alternative<std::monostate>(found->second)) return std::nullopt;
  std::optional<T> value = As<T>::from(found->second);
  if (!value) fail("the model's setting {} is not {}", source_name(key), kDescription<T>);
  return value;
}

template std::optional<bool> Settings::find(std::string_view) const;
template std::optional<int> Settings::find(std::string_view) const;
template std::optional<int64_t> Settings::find(std::string_view) const;
template std::optional<float> Settings::find(std::string_view) const;
template std::optional<std::string> Settings::find(std::string_view) const;
template std::optional<std::vector<int>> Settings::find(std::string_view) const;
template std::optional<std::vector<int64_t>> Settings::find(std::string_view) const;
template std::optional<std::vector<float>> Settings::find(std::string_view) const;
template std::optional<std::vector<std::string_view>> Settings::find(std::string_view) const;

void Settings::set_source_name(std::string key, std::string name) {
  source_names_.insert_or_assign(std::move(key), std::move(name));
}

std::string Settings::source_name(std::string_view key) const {
  const auto found = source_names_.find(key);
  return printable(found == source_names_.end() ? key : found->second);
}

}  // namespace sluice
