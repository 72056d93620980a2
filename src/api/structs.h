#pragma once

// Reading and writing the caller's memory, whose structs may come from an earlier or a later header than ours.

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "sluice/sluice.h"

namespace sluice::api {

template <class T>
T& pointee(T* pointer, const char* name) {
  require(pointer != nullptr, "{} is null", name);
  return *pointer;
}

template <class T>
std::span<T> span_of(T* items, size_t count, const char* name) {
  require(items != nullptr || count == 0, "{} is null", name);
  return {items, count};
}

inline std::string string_or(const char* text, const std::string& fallback = {}) { return text ? text : fallback; }

template <class T>
std::optional<T> optional_at(const T* value) {
  return value ? std::optional(*value) : std::nullopt;
}

// The size that each struct had when it was first released, given by its last field then. These never change.
// A struct must not end in padding, where a new field would leave its size the same.
template <class T>
struct FirstSize;

#define SLUICE_FIRST_SIZE(T, last_field)                                                        \
  template <>                                                                                   \
  struct FirstSize<T> {                                                                         \
    static constexpr size_t kBytes = offsetof(T, last_field) + sizeof(decltype(T::last_field)); \
  }
SLUICE_FIRST_SIZE(sluice_model_options, disable);
SLUICE_FIRST_SIZE(sluice_model_info, context);
SLUICE_FIRST_SIZE(sluice_reply_options, stop_count);
SLUICE_FIRST_SIZE(sluice_tool, parameters);
SLUICE_FIRST_SIZE(sluice_tool_call, arguments);
SLUICE_FIRST_SIZE(sluice_image, offset);
SLUICE_FIRST_SIZE(sluice_message, tool_call_id);
SLUICE_FIRST_SIZE(sluice_conversation, reasoning_budget);
SLUICE_FIRST_SIZE(sluice_event, length);
SLUICE_FIRST_SIZE(sluice_reply_info, seed);
SLUICE_FIRST_SIZE(sluice_gqa_args, stream);
#undef SLUICE_FIRST_SIZE

template <class T>
void check_size(size_t size, const char* name) {
  constexpr size_t kMostBytes = 4096;  // beyond which `size` was surely never set
  require(size >= FirstSize<T>::kBytes && size <= kMostBytes && size % alignof(T) == 0,
          "the size of {} is {}; set it to the struct's sizeof", name, size);
}

// Fields that the caller does not know keep the values of `result`. Fields that we do not know must be unused.
template <class T>
T read_struct(const T* given, const char* name, T result = {}) {
  const size_t size = pointee(given, name).size;
  check_size<T>(size, name);
  const size_t known = std::min(size, sizeof(T));
  const auto* bytes = reinterpret_cast<const char*>(given);
  require(std::all_of(bytes + known, bytes + size, [](char byte) { return byte == 0; }),
          "{} sets a field that this version of libsluice does not have", name);
  std::memcpy(&result, given, known);
  return result;
}

// The items lie as far apart as the caller's struct is long.
template <class T>
std::vector<T> read_structs(const T* given, size_t count, const char* name) {
  std::vector<T> items;
  for (size_t index = 0; index < count; ++index) {
    const size_t stride = pointee(given, name).size;
    const auto* item = reinterpret_cast<const T*>(reinterpret_cast<const char*>(given) + index * stride);
    items.push_back(read_struct(item, fmt::format("{}[{}]", name, index).c_str()));
  }
  return items;
}

// Fields that we do not know become 0.
template <class T>
void write_struct(T value, T* target, const char* name) {
  value.size = pointee(target, name).size;
  check_size<T>(value.size, name);
  std::memset(target, 0, value.size);
  std::memcpy(target, &value, std::min(value.size, sizeof(T)));
}

}  // namespace sluice::api
