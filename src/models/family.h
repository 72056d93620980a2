#pragma once

// All that sluice knows of a family of models. Each file in families/ defines one, in a function of the file's name.

#include <string_view>
#include <vector>

#include "checkpoint/settings.h"
#include "plan/builder.h"

namespace sluice::models {

class Reader;

// A file's name for a weight or a setting, and the one that the forward pass reads, which is llama.cpp's.
// A weight's entry names a module, whose .weight and .bias follow it, or a whole tensor. # is an expert's number.
struct Rename {
  std::string_view stored;
  std::string_view read;
};
using Renames = std::vector<Rename>;

// transformers' value for a key that a config.json leaves out.
struct Default {
  std::string_view key;
  Settings::Entry value;
  std::string_view model_type;  // empty: for all of the family's
};

// How a family's Hugging Face folders differ from Llama's, whose names folder_names.cpp has.
struct FolderLayout {
  std::string_view wrapper;                   // may begin any tensor's name, as "model." may
  std::string_view layers = "model.layers.";  // what comes before a layer's number
  std::string_view layer_list;  // a list in config.json whose length stands in for an absent num_hidden_layers
  Renames weights;
  Renames layer_weights;
  std::vector<std::string_view> unread;  // the beginnings of tensors outside the text model
  Renames settings;
  std::vector<Default> defaults;
  bool stores_norms_less_one = false;
  std::string_view quantization;  // a quant_method whose tensors the forward pass unpacks
};

// The other names that some of a family's GGUF files use. A layer's weights leave out "blk.N.".
struct GgufAliases {
  Renames weights;
  Renames settings;
};

struct Architecture {
  std::string_view name;                      // a GGUF file's general.architecture
  std::vector<std::string_view> model_types;  // the same in a config.json
  bool is_head = false;                       // its files are drafting heads for the family's models
};

struct Family {
  std::vector<Architecture> architectures;
  // Appends the forward pass to the plan, and returns the logits, or with Reader::embedding the vectors or scores.
  Value (*forward)(PlanBuilder& plan, Reader& model) = nullptr;
  bool may_have_experts = false;
  bool runs_drafting_head = false;  // given Reader::head, `forward` adds a Draft pass and returns its logits
  bool may_embed = false;
  FolderLayout folder;
  GgufAliases gguf;
};

const std::vector<Family>& all_families();

}  // namespace sluice::models
