#include "checkpoint/hub/family.h"

#include <array>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

namespace sluice::hub {
namespace {

constexpr uint32_t kString = 8;
// Of GGUF's types of value, by number. A string's and an array's vary.
constexpr std::array<size_t, 13> kValueBytes = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

std::optional<std::string_view> take(std::string_view& bytes, uint64_t count) {
  if (count > bytes.size()) return std::nullopt;
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

template <class T>
std::optional<T> take_number(std::string_view& bytes) {
  const auto taken = take(bytes, sizeof(T));
  if (!taken) return std::nullopt;
  T number;
  std::memcpy(&number, taken->data(), sizeof(T));
  return number;
}

std::optional<std::string_view> take_string(std::string_view& bytes) {
  const auto size = take_number<uint64_t>(bytes);
  return size ? take(bytes, *size) : std::nullopt;
}

}  // namespace

std::optional<std::string> gguf_architecture(std::string_view start) {
  constexpr size_t kHeaderBytes = 24;  // the magic, the version, and the counts of tensors and settings
  if (!start.starts_with("GGUF") || !take(start, kHeaderBytes)) return std::nullopt;
  while (const auto key = take_string(start)) {
    const auto type = take_number<uint32_t>(start);
    if (!type || *type >= kValueBytes.size() || (*type != kString && kValueBytes[*type] == 0)) break;
    const auto value = *type == kString ? take_string(start) : take(start, kValueBytes[*type]);
    if (!value) break;
    if (*key == "general.architecture" && *type == kString) return std::string(*value);
  }
  return std::nullopt;
}

std::optional<std::string> model_type(const std::filesystem::path& config) {
  const auto document = nlohmann::json::parse(std::ifstream(config), nullptr, /*allow_exceptions=*/false);
  const auto type = document.find("model_type");
  if (type == document.end() || !type->is_string()) return std::nullopt;
  return type->get<std::string>();
}

}  // namespace sluice::hub
