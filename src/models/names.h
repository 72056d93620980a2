#pragma once

// Brings a checkpoint's weights and settings under the names that llama.cpp's converter gives them.

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "checkpoint/checkpoint.h"
#include "models/family.h"

namespace sluice::models {

// The text model alone: encoders of images and sound are left out.
struct NamedContents {
  Settings settings;
  Tensors tensors;

  // Fails if the name is taken.
  void add(std::string name, const Tensor& tensor);
};

// Layers that draft further tokens follow the others, and count in block_count and nextn_predict_layers.
NamedContents name_folder(const Checkpoint& checkpoint, const FolderLayout& layout, std::string_view architecture);
NamedContents name_gguf(const Checkpoint& checkpoint, const GgufAliases& aliases);

// blk.3.attn_q.bias is model.layers.3.self_attn.q_proj.bias. An unknown name stays as it is.
std::string folder_weight_name(std::string_view name, const FolderLayout& layout);

// Ollama's own converter writes names and keys that llama.cpp's does not, and leaves out others.
bool is_from_ollama(const Checkpoint& checkpoint);

// What the table's first fitting entry makes of a weight's name.
std::optional<std::string> renamed(std::string_view name, std::span<const Rename> table);

}  // namespace sluice::models
