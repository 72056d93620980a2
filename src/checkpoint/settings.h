#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/error.h"

namespace sluice {

// An array of strings where a GGUF file has it, so that a vocabulary takes no memory once the tokenizer is built.
struct StoredStrings {
  std::string_view bytes;  // each string after its 64-bit length
  size_t count = 0;

  size_t size() const { return count; }
  bool operator==(const StoredStrings&) const = default;
};

// A checkpoint's settings, under GGUF's keys.
class Settings {
 public:
  // The monostate is JSON's null, which lookups take as absent.
  using Entry = std::variant<std::monostate, bool, int64_t, double, std::string, std::vector<int64_t>,
                             std::vector<float>, StoredStrings>;
  using Entries = std::map<std::string, Entry, std::less<>>;

  // T is bool, int, int64_t, float, std::string, or a std::vector of int, int64_t, float or std::string_view.
  // A setting of another type, or outside T's range, is an Error that names the key.
  template <class T>
  std::optional<T> find(std::string_view key) const;

  template <class T>
  T get(std::string_view key) const {
    std::optional<T> value = find<T>(key);
    if (!value) fail("the model lacks the setting {}", source_name(key));
    return *std::move(value);
  }

  template <class T>
  T get(std::string_view key, T fallback) const {
    return find<T>(key).value_or(std::move(fallback));
  }

  bool contains(std::string_view key) const { return entries_.contains(key); }
  const Entries& entries() const { return entries_; }
  void set(std::string key, Entry entry) { entries_.insert_or_assign(std::move(key), std::move(entry)); }

  // Messages name a setting as the user's file does.
  void set_source_name(std::string key, std::string name);
  std::string source_name(std::string_view key) const;

 private:
  Entries entries_;
  std::map<std::string, std::string, std::less<>> source_names_;
};

}  // namespace sluice
