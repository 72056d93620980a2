#pragma once

// Writers of small GGUF and safetensors files, valid or not.

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "base/arithmetic.h"
#include "base/error.h"
#include "checkpoint/checkpoint.h"

namespace sluice::testing {

// Matches a callable that fails with one line that contains `part`.
inline auto fails_with(const std::string& part) {
  using ::testing::HasSubstr;
  return ::testing::ThrowsMessage<Error>(::testing::AllOf(HasSubstr(part), ::testing::Not(HasSubstr("\n"))));
}

inline Weight weight_of(const Checkpoint& checkpoint, const std::string& name) {
  return as_weight(checkpoint.tensors().at(name));
}

class TempFolder {
 public:
  TempFolder() {
    std::string name = std::filesystem::temp_directory_path() / "sluice test XXXXXX";
    require(::mkdtemp(name.data()) != nullptr, "cannot make {}", name);
    path_ = name;
  }
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder() { std::filesystem::remove_all(path_); }

  const std::filesystem::path& path() const { return path_; }

  std::filesystem::path write(const std::string& name, std::string_view bytes) const {
    std::filesystem::remove(path_ / name);  // an earlier file of that name may still be mapped
    std::ofstream(path_ / name, std::ios::binary) << bytes;
    return path_ / name;
  }

 private:
  std::filesystem::path path_;
};

template <class... Values>
std::string pack(Values... values) {
  return (std::string(reinterpret_cast<const char*>(&values), sizeof values) + ...);
}

inline std::string pack_text(std::string_view text) { return pack(uint64_t{text.size()}).append(text); }

// GGUF values, each with its type before it.
inline std::string gguf_int(int32_t value) { return pack(uint32_t{5}, value); }
inline std::string gguf_float(float value) { return pack(uint32_t{6}, value); }
inline std::string gguf_bool(bool value) { return pack(uint32_t{7}, value); }
inline std::string gguf_text(std::string_view text) { return pack(uint32_t{8}) + pack_text(text); }
inline std::string gguf_array(uint32_t type, uint64_t count, const std::string& elements) {
  return pack(uint32_t{9}, type, count) + elements;
}

struct TestTensor {
  std::vector<uint64_t> shape;  // outermost first
  std::string bytes;
  uint32_t gguf_type = 0;
  std::string dtype = "F32";
};
using TestTensors = std::map<std::string, TestTensor>;

inline TestTensor filled(std::vector<uint64_t> shape, float value = 1) {
  uint64_t count = 1;
  for (const uint64_t size : shape) count *= size;
  std::string bytes;
  for (uint64_t i = 0; i < count; ++i) bytes += pack(value);
  return {std::move(shape), bytes};
}

struct GgufFile {
  std::map<std::string, std::string> settings;
  TestTensors tensors;
  size_t alignment = 32;

  std::string header() const {
    std::string text = "GGUF" + pack(uint32_t{3}, uint64_t{tensors.size()}, uint64_t{settings.size()});
    for (const auto& [key, value] : settings) text += pack_text(key) + value;
    uint64_t offset = 0;
    for (const auto& [name, tensor] : tensors) {
      text += pack_text(name) + pack(static_cast<uint32_t>(tensor.shape.size()));
      for (size_t i = tensor.shape.size(); i-- > 0;) text += pack(tensor.shape[i]);
      text += pack(tensor.gguf_type, offset);
      offset += round_up(tensor.bytes.size(), alignment);
    }
    return text;
  }

  std::string bytes() const {
    std::string text = header();
    for (const auto& [name, tensor] : tensors) {
      text.resize(round_up(text.size(), alignment));
      text += tensor.bytes;
    }
    return text;
  }
};

inline std::string safetensors_file(const TestTensors& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    std::string shape;
    for (const uint64_t size : tensor.shape) shape += fmt::format("{}{}", shape.empty() ? "" : ",", size);
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name, tensor.dtype, shape,
                          data.size(), data.size() + tensor.bytes.size());
    data += tensor.bytes;
  }
  return pack_text(header + "}") + data;
}

}  // namespace sluice::testing
