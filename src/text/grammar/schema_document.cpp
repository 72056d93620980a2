#include "text/grammar/schema_document.h"

#include <fmt/core.h>

#include <charconv>
#include <cstdint>

namespace sluice::grammar {
namespace {

constexpr size_t kMaxSchemaBytes = 1 << 20;
constexpr int kMaxNesting = 200;
constexpr size_t kMaxPrinted = 200;

std::string percent_decoded(std::string_view text) {
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = text[i];
    if (byte == '%' && i + 2 < text.size())
      i = std::from_chars(&text[i + 1], &text[i + 2] + 1, byte, 16).ptr - text.data() - 1;
    result += static_cast<char>(byte);
  }
  return result;
}

std::string_view text_at(const Json& schema, const char* keyword) {
  const auto found = schema.find(keyword);
  return found != schema.end() && found->is_string() ? found->get_ref<const std::string&>() : std::string_view();
}

std::string_view before_fragment(std::string_view uri) { return uri.substr(0, uri.find('#')); }

Location inside(const Location& outer, const Json& json, std::string_view step) {
  const bool is_resource = !before_fragment(text_at(json, "$id")).empty();
  return {&json, is_resource ? &json : outer.resource,
          outer.place.size() > kMaxPrinted ? outer.place : outer.place + printable(step)};
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  for (const char c : text) {
    if (result.size() > kMaxPrinted) return result + "...";
    result += c > ' ' && c <= '~' && c != '"' ? std::string(1, c) : fmt::format("%{:02X}", static_cast<uint8_t>(c));
  }
  return result;
}

Location Location::at(const std::string& key) const {
  return inside(*this, json->at(key), (Json::json_pointer() / key).to_string());
}

Location Location::at(size_t index) const { return inside(*this, json->at(index), fmt::format("/{}", index)); }

SchemaDocument::SchemaDocument(std::string_view text) : too_large_(text.size() > kMaxSchemaBytes) {
  if (too_large_) return;
  json_ = Json::parse(text, nullptr, false);
  index(root(), 1);
}

void SchemaDocument::index(const Location& location, int depth) {
  const Json& json = *location.json;
  if (!json.is_structured()) return;
  too_large_ = too_large_ || depth > kMaxNesting;
  if (too_large_) return;
  // Before draft 2019-09 an anchor was an $id that begins with '#'.
  const std::string_view id = text_at(json, "$id");
  if (!before_fragment(id).empty()) resources_.emplace(before_fragment(id), &json);
  const std::string_view anchor = id.starts_with('#') ? id.substr(1) : text_at(json, "$anchor");
  if (!anchor.empty()) anchors_.emplace(std::pair(location.resource, std::string(anchor)), location);
  size_t position = 0;
  for (auto item = json.begin(); item != json.end(); ++item, ++position) {
    if (item->is_structured()) index(json.is_array() ? location.at(position) : location.at(item.key()), depth + 1);
  }
}

bool SchemaDocument::is_foreign(std::string_view reference) const {
  return !before_fragment(reference).empty() && !resources_.contains(before_fragment(reference));
}

std::optional<Location> SchemaDocument::resolve(std::string_view reference, const Json* resource) const {
  const std::string_view id = before_fragment(reference);
  if (!id.empty()) resource = resources_.find(id)->second;
  const std::string fragment = percent_decoded(reference.substr(std::min(id.size() + 1, reference.size())));
  if (const auto found = anchors_.find({resource, fragment}); found != anchors_.end()) return found->second;
  try {
    return inside({resource, resource, ""}, resource->at(Json::json_pointer(fragment)), reference);
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

}  // namespace sluice::grammar
