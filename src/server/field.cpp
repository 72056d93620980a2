#include "server/field.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>

#include "base/saved_text.h"
#include "server/api_error.h"
#include "server/json.h"

namespace sluice::server {

// The library's own tree either loses the order of members, which a prompt shows, or takes quadratic time to keep it.
struct Field::Node {
  enum class Kind : uint8_t { Null, Boolean, Number, String, Array, Object };

  Kind kind = Kind::Null;
  std::string key;
  std::string text;  // a string's value, or another scalar's spelling
  std::vector<Node> children;
};

namespace {

using Node = Field::Node;
using Kind = Node::Kind;

class TreeBuilder final : public nlohmann::json_sax<nlohmann::json> {
 public:
  explicit TreeBuilder(Node& root) : root_(root) {}

  bool null() override { return add(Kind::Null, "null"); }
  bool boolean(bool value) override { return add(Kind::Boolean, value ? "true" : "false"); }
  bool number_integer(int64_t value) override { return add(Kind::Number, std::to_string(value)); }
  bool number_unsigned(uint64_t value) override { return add(Kind::Number, std::to_string(value)); }
  bool number_float(double /*value*/, const std::string& spelling) override { return add(Kind::Number, spelling); }
  bool string(std::string& value) override { return add(Kind::String, value); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return add(Kind::Object, {}); }
  bool start_array(size_t /*size*/) override { return add(Kind::Array, {}); }
  bool end_object() override { return end_array(); }

  bool end_array() override {
    open_.pop_back();
    return true;
  }

  bool key(std::string& name) override {
    require(open_.back()->children.size() < Field::kMaxMembers, "an object in the body has more than {} members",
            Field::kMaxMembers);
    key_ = name;
    return true;
  }

  bool parse_error(size_t position, const std::string& /*token*/, const nlohmann::json::exception& error) override {
    std::string_view reason = error.what();
    reason = reason.substr(0, reason.find("; last read"));  // which may quote all of the body
    if (const size_t dash = reason.find(" - "); dash != std::string_view::npos) reason.remove_prefix(dash + 3);
    fail("the body is not valid JSON at byte {}: {}", position, reason);
  }

 private:
  bool add(Kind kind, std::string text) {
    require(++values_ <= Field::kMaxValues, "the body has more than {} JSON values", Field::kMaxValues);
    Node& node = open_.empty() ? root_ : open_.back()->children.emplace_back();
    node = {kind, std::exchange(key_, {}), std::move(text)};
    if (kind == Kind::Array || kind == Kind::Object) open_.push_back(&node);
    require(open_.size() <= Field::kMaxDepth, "the body is nested more than {} deep", Field::kMaxDepth);
    return true;
  }

  Node& root_;
  std::vector<Node*> open_;
  std::string key_;
  size_t values_ = 0;
};

// JavaScript clients that cut a tool's output in the middle of a character send half a surrogate pair, and would then
// send it again in every later turn.
void replace_lone_surrogates(std::string& text) {
  const auto half_at = [&](size_t at) {
    unsigned unit = 0;
    if (at + 6 > text.size() || text.compare(at, 2, "\\u") != 0) return unit;
    std::from_chars(&text[at + 2], &text[at + 6], unit, 16);
    return unit & 0xfc00;
  };
  for (size_t at = text.find('\\'); at != std::string::npos; at = text.find('\\', at + 2)) {
    const unsigned half = half_at(at);
    if (half == 0xd800 && half_at(at + 6) == 0xdc00) {
      at += 6;
    } else if (half == 0xd800 || half == 0xdc00) {
      text.replace(at + 2, 4, "fffd");
    }
  }
}

Json to_json(const Node& node) {
  if (node.kind == Kind::String) return node.text;
  if (node.kind == Kind::Array) return array_of(node.children, to_json);
  if (node.kind != Kind::Object) return Json::parse(node.text);
  Json result = Json::object();
  for (const Node& child : node.children) append_member(result, child.key, to_json(child));
  return result;
}

template <class T>
std::optional<T> read_whole(const std::string& text) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc{} && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

}  // namespace

Field Field::parse(std::string text) {
  text = decode_saved_text(text, "the body");  // as from `curl -d @file`
  replace_lone_surrogates(text);
  const auto root = std::make_shared<Node>();
  TreeBuilder builder(*root);
  nlohmann::json::sax_parse(text, &builder);
  require(root->kind == Kind::Object, "the body must be a JSON object");
  return {root, ""};
}

Field::Field(std::shared_ptr<const Node> node, std::string path) : node_(std::move(node)), path_(std::move(path)) {}
Field::Field(const Field& other) = default;
Field& Field::operator=(const Field& other) = default;
Field::~Field() = default;

Field::operator bool() const { return node_ && node_->kind != Kind::Null; }
bool Field::is_boolean() const { return node_ && node_->kind == Kind::Boolean; }
bool Field::is_number() const { return node_ && node_->kind == Kind::Number; }
bool Field::is_string() const { return node_ && node_->kind == Kind::String; }
bool Field::is_array() const { return node_ && node_->kind == Kind::Array; }
bool Field::is_object() const { return node_ && node_->kind == Kind::Object; }

Field Field::member(const Node* node, std::string_view key) const {
  return {{node_, node}, fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", key)};
}

Field Field::operator[](std::string_view key) const {
  if (!*this) return member(nullptr, key);
  if (!is_object()) refuse("must be an object");
  const auto last = std::ranges::find(node_->children.rbegin(), node_->children.rend(), key, &Node::key);
  return member(last == node_->children.rend() ? nullptr : &*last, key);
}

std::vector<Field> Field::items() const {
  if (!*this) return {};
  if (!is_array()) refuse("must be an array");
  std::vector<Field> items;
  items.reserve(node_->children.size());
  for (const Node& child : node_->children)
    items.push_back({{node_, &child}, fmt::format("{}[{}]", path_, items.size())});
  return items;
}

std::vector<Field> Field::members() const {
  if (!*this) return {};
  if (!is_object()) refuse("must be an object");
  std::vector<Field> members;
  for (const Node& child : node_->children) members.push_back(member(&child, child.key));
  return members;
}

const std::string& Field::key() const { return node_->key; }

std::string Field::string() const {
  if (!is_string()) refuse(*this ? "must be a string" : "is required");
  return node_->text;
}

std::string Field::string_or(std::string_view fallback) const { return *this ? string() : std::string(fallback); }

std::optional<bool> Field::boolean() const {
  if (!*this) return std::nullopt;
  if (!is_boolean()) refuse("must be true or false");
  return node_->text == "true";
}

std::optional<float> Field::number() const {
  if (!*this) return std::nullopt;
  if (!is_number()) refuse("must be a number");
  constexpr double kLargest = std::numeric_limits<float>::max();
  return static_cast<float>(std::clamp(read_whole<double>(node_->text).value_or(0), -kLargest, kLargest));
}

std::optional<int> Field::integer() const {
  if (!*this) return std::nullopt;
  const double value = is_number() ? read_whole<double>(node_->text).value_or(NAN) : NAN;
  if (value != std::floor(value)) refuse("must be an integer");
  return static_cast<int>(std::clamp<double>(value, std::numeric_limits<int>::min(), std::numeric_limits<int>::max()));
}

std::optional<uint64_t> Field::bits() const {
  if (!is_number()) return integer();
  if (const auto value = read_whole<uint64_t>(node_->text)) return value;
  if (const auto value = read_whole<int64_t>(node_->text)) return value;
  return integer();
}

int Field::integer_in(int least, int most) const {
  const std::optional<int> value = integer();
  if (!value || *value < least || *value > most) refuse(fmt::format("must be an integer from {} to {}", least, most));
  return *value;
}

Json Field::json() const { return node_ ? to_json(*node_) : Json(); }

std::string Field::json_text() const { return to_text(json()); }

std::string Field::object_text() const {
  if (!*this) return {};
  if (!is_object()) refuse("must be an object");
  return json_text();
}

void Field::refuse(std::string_view complaint) const {
  throw ApiError(400, fmt::format("`{}` {}", path_, complaint), {}, path_);
}

}  // namespace sluice::server
