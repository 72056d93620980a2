#pragma once

// Which of a repository's files make up the model that a user asked for.

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/hub/reference.h"

namespace sluice::hub {

constexpr std::string_view kShardIndex = "model.safetensors.index.json";

using FileSizes = std::map<std::string, uint64_t>;  // by name

struct Selection {
  std::vector<std::string> files;  // in the order to fetch them, so a model whose last file is there is whole
  std::string gguf;                // the file to open; empty for a folder
  bool sharded = false;            // the files that kShardIndex names are needed too
  std::string head;                // the drafting head that fits it best, if there is one; it is not among the files
  std::string block_drafter;       // likewise, of the DFlash drafters
  std::string mmproj;              // the same for an image encoder
};

// Fails, saying what there is instead, if the files hold no such model.
Selection select_files(const Reference& reference, const FileSizes& files);

// Among files that may be several models', the image encoder that is named after this one, or has no other to belong
// to.
std::string find_own_mmproj(const std::string& model, const FileSizes& files);

// Whether a GGUF file's name says that it lies beside a model: an image encoder, an importance matrix or a drafter.
bool is_companion(std::string_view name);

// The GGUF files that are models, each split one by its first part.
std::vector<std::string> gguf_models(const FileSizes& files);

// In any case. Q4_K is not in Q4_K_M, nor F16 in BF16.
bool has_quant(std::string_view name, std::string_view quant);

// Whether it has a word such as Q4, BF16 or 4bit.
bool names_format(std::string_view text);

// What a GGUF file's name ends in, such as Q4_K_M.
std::string quant_of(std::string_view name);

}  // namespace sluice::hub
