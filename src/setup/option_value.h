#pragma once

// From an option's text to the type of what it sets.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/strings.h"

namespace sluice {

// An option that does not exist, is missing, or has a value of the wrong type.
class UsageError : public Error {
 public:
  using Error::Error;
};

struct OptionValue {
  std::string name;  // as it was given, for messages
  std::string text;  // for a switch, any word for on or off

  template <class T>
  T as() const {
    T value{};
    store(value);
    return value;
  }

  // Nothing unless the text is on, true, yes, enabled or 1, or the opposite of one.
  std::optional<bool> truth() const;

  // Each throws UsageError if the text is not of that type.
  void store(bool& target) const;
  void store(int& target) const;
  void store(int64_t& target) const;
  void store(float& target) const;
  void store(double& target) const;
  void store(std::string& target) const { target = text; }
  void store(std::filesystem::path& target) const { target = text; }

  template <class T>
  void store(std::optional<T>& target) const {
    target = as<T>();
  }

  // Items are separated by commas. Those of a repeated option add up, and replace the default.
  template <class T>
  void store(std::vector<T>& target) const {
    if (!repeats) target.clear();
    for (std::string& item : split_list(text, ',')) target.push_back(OptionValue{name, std::move(item)}.as<T>());
  }

  bool repeats = false;  // the option has already had a value
};

using OptionReader = std::function<void(const OptionValue&)>;

// The index of the value among `words`, in any case. Fails, listing them, if it is none of them.
size_t index_among(const OptionValue& value, const std::vector<std::string>& words);

// Reads one of several words as the value that it stands for.
template <class T>
OptionReader one_of(T& target, std::vector<std::pair<std::string, T>> choices) {
  return [&target, choices = std::move(choices)](const OptionValue& value) {
    std::vector<std::string> words;
    for (const auto& choice : choices) words.push_back(choice.first);
    target = choices[index_among(value, words)].second;
  };
}

// The bytes of a value in MiB, which is at least `least`. Where that is -1, -1 stands for no limit.
int64_t mebibytes(const OptionValue& value, int64_t least);

}  // namespace sluice
