#pragma once

// Quantized folders keep codes and scales in separate tensors. Opening one joins them, in memory, in a GGUF format.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/os/file.h"
#include "checkpoint/contents.h"

namespace sluice {

// Whether the folder's quantization_config, if it has one, is of a kind that opening converts or refuses.
bool is_converted(const Settings& settings);

// Replaces the folder's W4A16, FP8 and NVFP4 matrices. Any other tensor stays as it is.
void convert_weights(const Settings& settings, Contents& stored);

// Collects new tensors in a file in memory, so that they are held as the others are.
class ConvertedTensors {
 public:
  // The tensor's rows are to be appended next.
  void begin(std::string name, Tensor tensor);
  void append(std::span<const std::byte> bytes);
  void move_into(Contents& contents) &&;

 private:
  std::optional<os::File> file_;
  uint64_t size_ = 0;
  std::vector<std::pair<std::string, Tensor>> tensors_;
};

// Symmetric 4-bit integers become Q4_0, which has the same codes and repeats each scale. Other integers are refused.
void convert_int4(const Settings& settings, Tensors& stored, ConvertedTensors& out);
// These become NVFP4 blocks, and a MODULE.scale for the whole matrix.
void convert_nvfp4(Tensors& stored, ConvertedTensors& out);
// These become F16, with their scales multiplied in.
void convert_fp8(const Settings& settings, Tensors& stored, ConvertedTensors& out);

}  // namespace sluice
