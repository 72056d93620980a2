#include "engine/model.h"

#include <algorithm>
#include <utility>

#include "backend/devices.h"
#include "base/log.h"
#include "cache/page_folder.h"
#include "engine/tiers/identity.h"

namespace sluice {
namespace {

// For a model that says nothing of sampling. They are llama.cpp's defaults, which its users expect.
constexpr SamplerSettings kUsualSampler{.temperature = 0.8F, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F};

// A flag that cannot be followed is an error, and one that changes nothing gets a notice.
void check(const Placement& placement, const DeviceInfo& device, const Plan& plan, int layers) {
  const bool has_experts =
      std::ranges::any_of(plan.ops, [](const Op& op) { return std::holds_alternative<Experts>(op); });
  require(placement.profile_to_write.empty() || (has_experts && device.offloads),
          "--save-expert-profile needs a model with experts, on a discrete GPU");
  const auto given = [&](bool is_given, const char* flag, bool is_for_experts = true) {
    if (!is_given) return;
    if (device.name == "cpu") return log::info("{} has no effect: the model runs on the CPU", flag);
    if (is_for_experts && !has_experts) return log::info("{} has no effect: the model has no experts", flag);
    require(device.offloads, "{} is not supported on {}, which holds the whole model", flag, device.name);
  };
  const int gpu_layers = placement.gpu_layers.value_or(-1);
  given(device.name == "cpu" ? gpu_layers > 0 : gpu_layers >= 0 && gpu_layers < layers, "-ngl", false);
  given(placement.host_expert_layers > 0, placement.host_expert_layers >= layers ? "--cpu-moe" : "-ncmoe");
  given(!placement.named_expert_layers.empty(), "-ot");
  given(placement.resident_percent.value_or(100) < 100, "--resident-experts");
  given(!placement.profile.empty(), "--expert-profile");
  given(placement.encoder_in_host, "--no-mmproj-offload", false);
  given(placement.adapts.value_or(false), "--adapt-experts");
  given(placement.worker != Offload::Worker::Faster, "--host-experts", false);
}

// Ids that one of them leaves unused, such as padding, may differ.
void require_same_vocabulary(const Tokenizer& target, const Tokenizer& draft) {
  for (Token token = 0; token < std::max(target.size(), draft.size()); ++token) {
    const bool spare = (target.kind(token) == TokenKind::Unused && draft.kind(token) != TokenKind::Normal) ||
                       (draft.kind(token) == TokenKind::Unused && target.kind(token) != TokenKind::Normal);
    require(spare || target.bytes(token) == draft.bytes(token),
            "the draft model has another vocabulary than the model (they differ at token {}); use one of its family",
            token);
  }
}

}  // namespace

Model::Model(ModelOptions options, std::unique_ptr<Backend> backend)
    : options_(std::move(options)),
      checkpoint_(Checkpoint::open(options_.path, options_.overrides)),
      info_(describe(checkpoint_, options_.embedding)),
      plan_(build_plan(checkpoint_, options_.key_format, options_.value_format, options_.embedding)),
      defaults_(generation_defaults(checkpoint_)),
      backend_(std::move(backend)) {
  if (options_.engine.cache_dir.empty() && options_.engine.cache_disk != EngineOptions().cache_disk) {
    log::info("--cache-disk has no effect without --cache-dir");
  }
  require(defaults_.suppressed_tokens.size() <= kMaxLogitBiases, "the model has {} suppress_tokens; the limit is {}",
          defaults_.suppressed_tokens.size(), kMaxLogitBiases);
  if (info_.embedding) size_for_texts();
  if (options_.with_tokenizer) tokenizer_.emplace(checkpoint_);
  draft_files_.emplace(checkpoint_, options_.engine.draft, options_.draft_path, options_.head_path);
  if (draft_files_->source() == DraftOptions::Source::Model) plan_draft_model();
  may_take_cards_ = !backend_;
  if (!backend_) backend_ = open_backend(first_cards(options_.device, options_.sizing.cards), options_.backend);
  fit_to_device();
  // Only an integrated GPU keeps no weights in the host's memory, of which its heaps may be a small part.
  const DeviceInfo& device = backend_->device();
  if (may_take_cards_ && options_.device == "auto" && device.name != "cpu" && !device.offloads && !memory_.fits()) {
    log::warn("running on the CPU, because the model does not fit {}", device.name);
    backend_ = open_backend("cpu", options_.backend);
    fit_to_device();
  }
  while (is_cramped(memory_) && take_another_card()) memory_ = memory_for(plan_);
  if (draft_files_->source() == DraftOptions::Source::Head) add_head();
  options_.engine.draft.source = draft_files_->source();
  memory_.model.limits.on_timeline = options_.on_timeline;
  if (options_.vision.enabled) add_tower();
  if (options_.vision.enabled && !tower_ && (options_.vision.min_tokens > 0 || options_.vision.max_tokens > 0))
    log::info("--image-min-tokens and --image-max-tokens have no effect: no image encoder is loaded");
  if (options_.embedding.normalize && (!info_.embedding || info_.embedding->reranks()))
    log::info("--embd-normalize has no effect: the model gives no vectors");
}

void Model::fit_to_device() {
  const bool on_host = backend_->device().name == "cpu";
  if (on_host) options_.engine.launch_ahead = false;
  options_.sizing.ram_keeps_states = !on_host && options_.engine.cache_ram != 0;
  options_.sizing.placement.encoder_in_host = !options_.vision.offload;
  check(options_.sizing.placement, backend_->device(), plan_, info_.layers);
  memory_ = memory_for(plan_);
}

MemoryPlan Model::memory_for(const Plan& plan) const {
  return plan_memory(*backend_, plan, default_context(), options_.sizing, options_.engine.draft.most_tokens(),
                     draft_plan_ ? &*draft_plan_ : nullptr);
}

bool Model::is_cramped(const MemoryPlan& memory) const {
  const bool is_short = options_.sizing.context == 0 && memory.context < std::min(default_context(), kAgentContext);
  return !memory.fits_its_cards() || (memory.offloads_products() && !memory.placed_by_flags) || is_short;
}

bool Model::take_another_card() {
  if (!may_take_cards_) return false;
  const auto cards = with_another_card(options_.device, options_.sizing.cards, backend_->device().name);
  if (!cards) return may_take_cards_ = false;
  try {
    backend_ = open_backend(*cards, options_.backend);
  } catch (const Error& error) {
    log::warn("running on {} alone, because another card did not open: {}", backend_->device().name, error.what());
    return may_take_cards_ = false;
  }
  log::info("device: {} ({}), for more memory; -sm none keeps to one", *cards, backend_->device().description);
  return true;
}

// Takes further cards while the larger plan is cramped.
MemoryPlan Model::memory_with_cards_for(const Plan& larger) {
  MemoryPlan memory = memory_for(larger);
  while (is_cramped(memory) && take_another_card()) {
    std::string note = std::move(memory_.note);
    memory_ = memory_for(plan_);
    memory_.note = std::move(note);
    memory = memory_for(larger);
  }
  return memory;
}

bool Model::is_displaced_by(const MemoryPlan& larger) const {
  return memory_.fits() && (!larger.fits() || (larger.offloads_products() && !memory_.offloads_products()));
}

void Model::adopt(Plan plan, MemoryPlan memory) {
  plan_ = std::move(plan);
  memory.note = std::move(memory_.note);
  memory_ = std::move(memory);
  memory_.model.plan = &plan_;
}

// A head that nobody asked for must not cost the model its place on the device, or keep it from loading.
void Model::add_head() {
  std::string obstacle;
  try {
    Plan with_head =
        build_plan(checkpoint_, options_.key_format, options_.value_format, {}, draft_files_->checkpoint());
    MemoryPlan memory = memory_with_cards_for(with_head);
    if (!draft_files_->is_optional() || !is_displaced_by(memory)) return adopt(std::move(with_head), std::move(memory));
    obstacle = "it does not fit beside the model";
  } catch (const Error& error) {
    if (!draft_files_->is_optional()) throw;
    obstacle = error.what();
  }
  memory_.note = "the drafting head is left out: " + obstacle;
  draft_files_->leave_out();
}

// Nor must an image encoder that nobody asked for.
void Model::add_tower() {
  const VisionOptions& vision = options_.vision;
  const bool is_optional = vision.mmproj.empty() || vision.is_optional;
  if ((vision.mmproj.empty() && !checkpoint_.is_folder()) || (is_optional && info_.embedding)) return;
  check_image_tokens({vision.min_tokens, vision.max_tokens});
  std::string obstacle;
  try {
    if (!vision.mmproj.empty()) mmproj_.emplace(Checkpoint::open(vision.mmproj));
    tower_ = Tower::open(mmproj_ ? *mmproj_ : checkpoint_, {vision.min_tokens, vision.max_tokens}, checkpoint_);
    if (!tower_ && !mmproj_) return;
    require(tower_ != nullptr, "{} has no image encoder that sluice runs", vision.mmproj.string());
    const Checkpoint* head =
        draft_files_->source() == DraftOptions::Source::Head ? draft_files_->checkpoint() : nullptr;
    Plan with_tower =
        build_plan(checkpoint_, options_.key_format, options_.value_format, options_.embedding, head, tower_.get());
    if (tokenizer_) image_processor_.emplace(*tower_, *tokenizer_);
    MemoryPlan memory = memory_with_cards_for(with_tower);
    if (!is_optional || !is_displaced_by(memory)) return adopt(std::move(with_tower), std::move(memory));
    const std::vector<std::string>& refusals = memory.assessment.refusals;
    obstacle =
        refusals.empty() ? "it does not fit beside the model; --image-max-tokens makes it smaller" : refusals.front();
  } catch (const Error& error) {
    if (!is_optional) throw;
    obstacle = error.what();
  }
  memory_.note += fmt::format("{}the image encoder is left out: {}", memory_.note.empty() ? "" : "; ", obstacle);
  image_processor_.reset();
  tower_.reset();
}

void Model::size_for_texts() {
  if (!options_.draft_path.empty()) log::info("-md has no effect: the model generates no text");
  options_.engine.draft = {};
  options_.engine.cache_ram = 0;
  if (!std::exchange(options_.engine.cache_dir, {}).empty())
    log::info("--cache-dir has no effect: the model generates no text");
  Sizing& sizing = options_.sizing;
  sizing.parallel = options_.embedding.parallel;
  if (sizing.context <= info_.trained_context) return;
  log::info("context: {} tokens a text, which is all that the model has positions for", info_.trained_context);
  sizing.context = info_.trained_context;
}

int Model::default_context() const {
  const std::optional<int> intended = info_.embedding ? info_.embedding->max_tokens : std::nullopt;
  return std::min(info_.trained_context, intended.value_or(info_.trained_context));
}

void Model::require_generation() const {
  if (!info_.embedding) return;
  const bool reranks = info_.embedding->reranks();
  fail("{} is {}, and cannot generate text; `sluice serve` offers it at /v1/{}", info_.name,
       reranks ? "a reranker" : "an embedding model", reranks ? "rerank" : "embeddings");
}

void Model::plan_draft_model() {
  const Checkpoint& draft = *draft_files_->checkpoint();
  draft_plan_ = build_plan(draft, options_.key_format, options_.value_format);
  require(draft_plan_->generates(), "the draft model {} does not generate text", draft.path().string());
  require_same_vocabulary(tokenizer_ ? *tokenizer_ : Tokenizer(checkpoint_), Tokenizer(draft));
}

const Tokenizer& Model::tokenizer() const {
  if (!tokenizer_) fail("the model was opened without its tokenizer");
  return *tokenizer_;
}

void Model::check_files() const {
  for (const MappedFile* file : plan_.files) file->require_unchanged();
}

std::unique_ptr<Engine> Model::start(KeptConversations&& kept) const {
  memory_.require_runnable();
  const int positions = memory_.model.limits.positions;
  log::info("memory: {}", memory_.summary());
  if (options_.sizing.context == 0 && positions < default_context()) {
    log::info("context: {} of the model's {} tokens, to save memory; -c sets another", positions, default_context());
  } else if (positions > info_.trained_context) {
    log::warn("a sequence may reach {} tokens, but the model was trained on {}", positions, info_.trained_context);
  }
  const Clock::time_point begun = Clock::now();
  EngineOptions options = options_.engine;
  options.check_files = [this] { check_files(); };
  if (options.caches_on_disk() && !kept) {
    // Here, so that a folder which cannot be used fails before the weights are read.
    const PageFolder folder(options.cache_dir, options.cache_disk);
    log::info("conversations: kept on disk in {}", folder.path().string());
    options.cache_identity = cache_identity(checkpoint_, memory_.model, *backend_, options_.backend);
  }
  auto engine = std::make_unique<Engine>(*backend_, memory_.model, options, memory_.draft_model, std::move(kept));
  check_files();
  if (const int64_t limit = engine->metrics().cache_ram_limit; limit > 0) {
    log::info("conversations: up to {} of RAM; --cache-ram sets another", format_bytes(limit));
  }
  log::info("loaded {} in {:.2f} s", info_.name, seconds_between(begun, Clock::now()));
  return engine;
}

Request Model::new_request(std::vector<Token> prompt) const {
  // A publisher who names some settings means the others to be off.
  const bool has_own = defaults_.temperature || defaults_.top_k || defaults_.top_p || defaults_.min_p;
  const SamplerSettings base = has_own ? SamplerSettings{} : kUsualSampler;
  Request request{.prompt = std::move(prompt),
                  .stop_tokens = defaults_.end_tokens,
                  .sampler = {.temperature = defaults_.temperature.value_or(base.temperature),
                              .top_k = std::max(0, defaults_.top_k.value_or(base.top_k)),
                              .top_p = defaults_.top_p.value_or(base.top_p),
                              .min_p = defaults_.min_p.value_or(base.min_p),
                              .repeat_penalty = defaults_.repeat_penalty.value_or(1),
                              .seed = random_seed()}};
  if (const auto window = defaults_.penalty_window) {
    request.penalty_window = std::max(*window, -1);
  }
  if (tokenizer_) {
    std::ranges::copy(tokenizer_->end_tokens(), std::back_inserter(request.stop_tokens));
    request.dry.spell = [tokenizer = *tokenizer_](Token token) { return tokenizer.bytes(token); };
  }
  const auto has_logit = [&](Token token) { return token < plan_.vocabulary(); };
  std::ranges::copy_if(defaults_.suppressed_tokens, std::back_inserter(request.suppressed), has_logit);
  return request;
}

}  // namespace sluice
