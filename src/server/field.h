#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::server {

// A value in a request's JSON, or the absence of one; null counts as absent. Reading it as the wrong type is a 400
// that names its place, such as messages[2].content.
class Field {
 public:
  static constexpr size_t kMaxDepth = 128;
  static constexpr size_t kMaxMembers = 4096;  // of one object
  static constexpr size_t kMaxValues = 1 << 20;

  // `text` must be a JSON object. Takes time linear in its size.
  static Field parse(std::string text);

  Field(const Field& other);
  Field& operator=(const Field& other);
  ~Field();

  explicit operator bool() const;
  bool is_boolean() const;
  bool is_number() const;
  bool is_string() const;
  bool is_array() const;
  bool is_object() const;

  // The members of what is absent are absent, and it has no items.
  Field operator[](std::string_view key) const;
  std::vector<Field> items() const;
  std::vector<Field> members() const;
  const std::string& key() const;  // of a member
  const std::string& path() const { return path_; }

  // This one if it is present.
  Field otherwise(const Field& other) const { return *this ? *this : other; }

  std::string string() const;  // required
  std::string string_or(std::string_view fallback) const;
  std::optional<bool> boolean() const;
  std::optional<float> number() const;
  std::optional<int> integer() const;         // saturates
  std::optional<uint64_t> bits() const;       // a signed or unsigned 64-bit integer
  int integer_in(int least, int most) const;  // required

  // As it was sent, in the same order.
  nlohmann::ordered_json json() const;
  std::string json_text() const;
  // The text of an object, or nothing if it is absent.
  std::string object_text() const;

  // Throws the 400 "`path` COMPLAINT".
  [[noreturn]] void refuse(std::string_view complaint) const;

  struct Node;

 private:
  Field(std::shared_ptr<const Node> node, std::string path);
  Field member(const Node* node, std::string_view key) const;

  std::shared_ptr<const Node> node_;  // shares ownership of the whole document
  std::string path_;
};

}  // namespace sluice::server
