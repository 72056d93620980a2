#pragma once

// What the command line and the C API both ask of a model, as it was given. loading.h checks the ranges.

#include <cstdint>
#include <optional>
#include <string>

namespace sluice {

struct ModelSource {
  std::string path;
  std::string repository;
};

struct DraftArguments {
  std::string source;  // empty: the draft model if there is one, or else lookup
  std::string model;
  int min_tokens = 0;
  std::optional<int> max_tokens;
};

struct PlacementArguments {
  std::string gpu_layers;
  bool all_experts_in_host = false;
  std::optional<int> host_expert_layers;
  std::optional<double> resident_percent;
  std::string profile;
  std::string profile_to_write;
  bool adapts = false;
  std::string worker = "auto";
};

struct ModelArguments {
  ModelSource source;
  std::string device = "auto";
  int context = 0;
  std::optional<int> parallel;
  bool unified = true;
  std::optional<int> prompt_rows;
  int threads = 0;
  std::string key_format = "f16";
  std::string value_format = "f16";
  std::optional<int64_t> vram_mib;
  std::optional<int64_t> cache_ram_mib;
  PlacementArguments placement;
  std::string expert_stages = "4";
  bool texture_weights = false;
  std::string disable;
  DraftArguments draft;
};

// What is unset comes from the model.
struct SamplingArguments {
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repeat_penalty;
  std::optional<float> frequency_penalty;
  std::optional<float> presence_penalty;
  std::optional<int> penalty_window;
  std::optional<int64_t> seed;
  bool ignore_eos = false;
};

struct ChatArguments {
  std::string template_file;
  std::string template_kwargs;
  int reasoning_budget = -1;
};

}  // namespace sluice
