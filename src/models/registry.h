#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "checkpoint/checkpoint.h"
#include "models/embedding.h"
#include "plan/plan.h"

namespace sluice {

class Tower;

struct ModelInfo {
  std::string family;  // such as llama or qwen3moe
  std::string name;
  int layers = 0;
  int width = 0;
  int trained_context = 0;
  int64_t parameters = 0;
  std::optional<EmbeddingInfo> embedding;  // none if it generates text
};

// How the model's publisher says to sample it. A field is empty where the model does not say.
struct GenerationDefaults {
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repeat_penalty;
  std::optional<int> penalty_window;
  // A folder's eos_token_id, from generation_config.json and config.json. A GGUF file's are in its vocabulary.
  std::vector<Token> end_tokens;
  std::vector<Token> suppressed_tokens;  // never to be drawn
};

// Fails, listing those that sluice runs, unless this is a known GGUF architecture or a folder's known model_type.
void require_known_family(std::string_view name);

// Fails if the family is unknown.
ModelInfo describe(const Checkpoint& checkpoint, const EmbeddingOptions& embedding = {});

GenerationDefaults generation_defaults(const Checkpoint& checkpoint);

// Whether a checkpoint has a drafting head that sluice runs.
enum class HeadPresence { None, WithModel, Alone };
HeadPresence drafting_head_in(const Checkpoint& checkpoint);
// That head's name in --spec-type.
std::string_view drafting_head_type(const Checkpoint& checkpoint);

// The model's forward pass, with keys and values cached in the given formats. It reads only norms, biases and the few
// matrices that it must transpose.
// Fails, naming it, on anything in the checkpoint that would change the result and that the plan does not use.
// With a `head`, which may be the checkpoint itself, the plan has a Draft pass. With a `tower`, it has an Image pass.
Plan build_plan(const Checkpoint& checkpoint, Format key_format = Format::F16, Format value_format = Format::F16,
                const EmbeddingOptions& embedding = {}, const Checkpoint* head = nullptr, const Tower* tower = nullptr);

}  // namespace sluice
