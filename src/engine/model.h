#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "engine/drafting/draft_files.h"
#include "engine/engine.h"
#include "engine/images.h"
#include "engine/memory_plan.h"
#include "models/registry.h"
#include "models/vision/tower.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice {

struct ModelOptions {
  std::filesystem::path path;
  std::filesystem::path draft_path;  // a draft model, or a drafting head
  std::filesystem::path head_path;   // a head that came with the model, for when none is named
  SettingOverrides overrides;
  std::string device = "auto";
  BackendOptions backend;
  Format key_format = Format::F16;
  Format value_format = Format::F16;
  Sizing sizing;
  EngineOptions engine;
  EmbeddingOptions embedding;
  VisionOptions vision;
  OnTimeline on_timeline;
  bool with_tokenizer = true;  // false for work on token ids alone
};

// The one loader. Constructing it reads headers and plans memory, so that bad input fails quickly; start reads weights.
class Model {
 public:
  // A given back end takes the place of options.device.
  explicit Model(ModelOptions options, std::unique_ptr<Backend> backend = nullptr);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  // Fails if the model cannot run or does not fit. The model must outlive the engine. `kept` is from the
  // Engine::stop of an earlier one.
  std::unique_ptr<Engine> start(KeptConversations&& kept = {}) const;
  // Throws if a file of the weights has been written to since it was opened.
  void check_files() const;

  // Fails, saying what it is for, if the model gives vectors or scores.
  void require_generation() const;

  // With the model's own sampling and stop tokens, and a random seed.
  Request new_request(std::vector<Token> prompt = {}) const;

  const ModelOptions& options() const { return options_; }
  const Checkpoint& checkpoint() const { return checkpoint_; }
  const ModelInfo& info() const { return info_; }
  const Plan& plan() const { return plan_; }
  const Tokenizer& tokenizer() const;
  // Both are null if the model takes no images, and the second also without a tokenizer.
  const Tower* tower() const { return tower_.get(); }
  const ImageProcessor* image_processor() const { return image_processor_ ? &*image_processor_ : nullptr; }
  Backend& backend() const { return *backend_; }
  const MemoryPlan& memory() const { return memory_; }

 private:
  void plan_draft_model();
  void add_head();
  void add_tower();
  MemoryPlan memory_with_cards_for(const Plan& larger);
  bool is_displaced_by(const MemoryPlan& larger) const;
  void adopt(Plan plan, MemoryPlan memory);
  void fit_to_device();
  MemoryPlan memory_for(const Plan& plan) const;
  bool is_cramped(const MemoryPlan& memory) const;
  bool take_another_card();
  void size_for_texts();
  int default_context() const;

  ModelOptions options_;
  Checkpoint checkpoint_;
  ModelInfo info_;
  Plan plan_;
  GenerationDefaults defaults_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<DraftFiles> draft_files_;
  std::optional<Plan> draft_plan_;
  std::optional<Checkpoint> mmproj_;
  std::unique_ptr<Tower> tower_;
  std::optional<ImageProcessor> image_processor_;
  std::unique_ptr<Backend> backend_;
  bool may_take_cards_ = false;
  MemoryPlan memory_;
};

}  // namespace sluice
